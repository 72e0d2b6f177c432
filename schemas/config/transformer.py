"""Defines the settings of the built-in transformer, and the presets that fill them in."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, Self

from schemas.config.fields import Count, KeyProblem, ShareBelowOne
from schemas.config.model_base import BackboneConfig, ExampleSpec

if TYPE_CHECKING:
    from schemas.config.stage import StageConfig

_SHAPE_KEYS = ("width", "depth", "head_dim", "patch_size", "decoder_channels")
_MAX_PATCH_SIZE = 32
_MAX_TOKENS = 128**2
# These are the best rates at a width of 64, and each falls in proportion to the width.
_RATES_AT_WIDTH_64 = {"muon": 8e-3, "adamw": 3e-3, "adafactor": 3e-3}


@dataclass(frozen=True)
class _Preset:
    """A preset for any image size: it doubles the patches until at most `grid` of them lie along a side."""

    width: int
    depth: int
    head_dim: int
    decoder_channels: int
    grid: int = 16
    min_patch_size: int = 2


_PRESETS = {
    "tiny": _Preset(96, 3, head_dim=32, decoder_channels=16, grid=8, min_patch_size=4),
    "small": _Preset(384, 12, head_dim=64, decoder_channels=32),
    "medium": _Preset(768, 12, head_dim=64, decoder_channels=32),
    "large": _Preset(1024, 24, head_dim=64, decoder_channels=64),
    "xl": _Preset(2048, 24, head_dim=128, decoder_channels=64),
    "xxl": _Preset(3072, 32, head_dim=128, decoder_channels=64),
}
# A tiny upsampler learns sooner from more steps than from more weights.
_UPSAMPLER_PRESETS = _PRESETS | {"tiny": replace(_PRESETS["tiny"], width=64, depth=2)}


class TransformerConfig(BackboneConfig):
    """The `model` section of a stage that trains the built-in transformer."""

    backbone_class = "workers.models.transformer:Transformer"
    masks_text = True
    flow_prediction = "x"  # a predicted velocity leaves grain in flat areas
    default_optimizer = "muon"

    kind: Literal["transformer"] = "transformer"
    preset: Literal["tiny", "small", "medium", "large", "xl", "xxl"] = "small"
    width: Count = 384
    depth: Count = 12
    head_dim: Count = 64
    patch_size: Count = 2
    decoder_channels: Count = 32
    """The channels of the convolutions that follow the last block."""
    dropout: ShareBelowOne = 0.0

    def resolved(self, stage: "StageConfig") -> Self:
        """Fills in every key, so that a stored run never depends on what a preset means."""
        given = self.model_dump(include=set(_SHAPE_KEYS), exclude_unset=True)
        preset = (_UPSAMPLER_PRESETS if stage.is_upsampler else _PRESETS)[self.preset]
        patch_size = preset.min_patch_size
        side = (stage.crop_size or stage.side) // stage.latent_factor
        while patch_size < _MAX_PATCH_SIZE and patch_size * preset.grid < side:
            patch_size *= 2
        width = given.get("width", preset.width)
        values = {
            "width": width,
            "depth": preset.depth,
            "head_dim": next((size for size in range(preset.head_dim, 0, -4) if width % size == 0), 4),
            "patch_size": patch_size,
            "decoder_channels": preset.decoder_channels,
        }
        shape = super().resolved(stage).with_defaults(**values | given)
        shape._check()
        return shape

    def _check(self) -> None:
        if self.head_dim % 4:
            problem = f"{self.head_dim} cannot be turned in pairs by row and by column. Use a multiple of 4."
            raise KeyProblem("model.head_dim", problem)
        if self.width % self.head_dim:
            problem = f"{self.width} cannot be divided into heads of {self.head_dim}. Use a multiple of that."
            raise KeyProblem("model.width", problem)

    @property
    def size_multiple(self) -> int:
        return 1  # it pads its input to whole patches

    def default_lr(self, optimizer: str) -> float:
        return float(f"{_RATES_AT_WIDTH_64[optimizer] * min(64 / self.width, 1):.2g}")

    def warnings(self, stage: "StageConfig") -> list[str]:
        # A stage that trains on crops still samples whole images.
        if (tokens := (stage.side // stage.latent_factor // self.patch_size) ** 2) <= _MAX_TOKENS:
            return []
        return [f"Stage '{stage.name}' has {tokens:,} patches an image, which is very slow. Raise `model.patch_size`."]

    def fixed_keys(self) -> list[str]:
        return [*super().fixed_keys(), *(f"model.{key}" for key in _SHAPE_KEYS)]

    def network_arguments(self, example: ExampleSpec) -> dict[str, Any]:
        """Returns the arguments of `PixelTransformer`."""
        inputs = {"channels": example.channels, "upsamples": bool(example.low_resolution), "text_dim": example.text_dim}
        return self.model_dump(include=set(_SHAPE_KEYS)) | inputs
