"""Defines the sections that name pretrained networks, and the settings of LoRA.

Loading a config reads no model. `train` does, fills in `pipeline` and `latents`, and the run records them.
"""

import os
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from schemas.config.fields import Count, Positive, RecordedPath, Section, one_or_many
from schemas.config.model_base import BackboneConfig
from schemas.config.transformer import TransformerConfig
from schemas.config.unet import UNetConfig

if TYPE_CHECKING:
    from schemas.config.stage import StageConfig

Family = Literal["unconditional", "if", "if-upscaler", "stable-diffusion", "x4-upscaler", "export"]
BuiltIn = Annotated[TransformerConfig | UNetConfig, Field(discriminator="kind")]

LORA_LR = 1e-4
SMALL_MODEL_LORA_LR = 2e-3
# Small pixel models take a larger step than the billion weights of the others.
_FULL_RATES: dict[Family, float] = {"unconditional": 2e-5, "if": 1e-6, "if-upscaler": 5e-6}
_USUAL_FULL_RATE = 1e-5


class Pipeline(Section):
    """What a pretrained pipeline's files say, at the revision to which the run is pinned."""

    family: Family
    source: str
    revision: str
    """A commit on the Hub, or a digest of the network's files in a folder."""
    folder: str
    network_folder: str
    """This and `folder`, which is the pipeline's, are relative to `source`."""
    size_multiple: int = 1
    scheduler: dict[str, Any] = {}
    noising_scheduler: dict[str, Any] = {}
    """The config of the scheduler that noises an upscaler's input."""
    built_in: BuiltIn | None = None
    """The `model` section of the stage that one of our own exports came from."""


class PretrainedConfig(BackboneConfig):
    """The `model` section of a stage that fine-tunes the network of a diffusers pipeline."""

    backbone_class = "workers.models.pretrained:StockUNet"
    default_objective = "ddpm"

    kind: Literal["pretrained"] = "pretrained"
    pretrained: RecordedPath
    subfolder: str | None = None
    revision: str | None = None
    pipeline: Pipeline | None = Field(default=None, exclude_if=lambda pipeline: pipeline is None)

    @property
    def backbone(self) -> BackboneConfig:
        return (self.pipeline and self.pipeline.built_in) or self

    @property
    def pretrained_model(self) -> "PretrainedConfig":
        return self

    @property
    def stock_pipeline(self) -> Pipeline | None:
        return self.pipeline if self.backbone is self else None

    @property
    def size_multiple(self) -> int:
        return self.pipeline.size_multiple if self.pipeline else 1

    def resolved(self, stage: "StageConfig") -> Self:
        if self.pipeline is None:
            return self
        if self.pipeline.built_in:
            self.pipeline.built_in.resolved(stage)
        else:
            stage.check_size_is_multiple(self.size_multiple, f"the network of {self.pretrained} needs")
        return super().resolved(stage)

    def default_lr(self, optimizer: str) -> float:
        return _FULL_RATES.get(self.pipeline.family, _USUAL_FULL_RATE) if self.pipeline else _USUAL_FULL_RATE

    def network_arguments(self, example: Any) -> dict[str, Any]:
        return {} if self.backbone is self else self.backbone.network_arguments(example)


class Latents(Section):
    """What an autoencoder's files say, at the revision to which the run is pinned."""

    revision: str
    folder: str
    channels: int
    factor: int
    """An image is this many times as wide as its latents."""


class AutoencoderConfig(Section):
    """The frozen VAE in whose latents a stage trains."""

    pretrained: RecordedPath
    subfolder: str | None = None
    revision: str | None = None
    latents: Latents | None = Field(default=None, exclude_if=lambda latents: latents is None)

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, value: Any) -> Any:
        return {"pretrained": value} if isinstance(value, str | os.PathLike) else value


class LoraConfig(Section):
    """Freezes a stage's network, and trains low-rank additions to some of its layers (Hu et al. 2022)."""

    rank: Count = 8
    alpha: Positive | None = None
    """The additions count `alpha / rank` times. The default is the rank."""
    targets: Annotated[list[str], one_or_many] = []
    """The ends of the layers' names. The default is the attention layers."""


Lora = Annotated[LoraConfig | None, BeforeValidator(lambda value: {"rank": value} if type(value) is int else value)]
