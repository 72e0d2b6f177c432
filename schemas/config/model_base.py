"""The questions that the `model` section of every kind answers, so that no other code asks for a model's kind.

These answers need no torch, because commands such as `status` check a config without building its models.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

from schemas.config.code import Plugin
from schemas.config.fields import KeyProblem, Section

if TYPE_CHECKING:
    from schemas.config.diffusion import DiffusionConfig
    from schemas.config.pretrained import Pipeline, PretrainedConfig
    from schemas.config.stage import StageConfig


@dataclass(frozen=True)
class ExampleSpec:
    """The shape of one example of a stage. With aspect buckets, it is that of a square one."""

    channels: int
    height: int
    width: int
    low_resolution: tuple[int, int] | None
    """The height and width of an upsampler's input."""
    text: tuple[int, int] | None
    """The number of tokens in a caption's embedding, and their width."""
    latents: tuple[int, int] | None = None
    """The number of channels in the stage's latents, and how many times as wide as those an image is."""

    @property
    def denoised(self) -> "ExampleSpec":
        """The shape of what the network denoises: the latents, or else the image itself."""
        if self.latents is None:
            return self
        channels, factor = self.latents
        return replace(self, channels=channels, height=self.height // factor, width=self.width // factor, latents=None)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width

    @property
    def text_dim(self) -> int | None:
        return self.text[1] if self.text else None


class ModelConfig(Section):
    """The base class of a stage's `model` section."""

    kind: str

    stage_factory: ClassVar[str]
    """What creates its `Stage`, as `module:name`. It is called with this section and the section's config key."""
    family: ClassVar[str | None] = None
    """By default, a stage upsamples the last earlier stage of the same family."""
    reads_text: ClassVar[bool] = True
    runs_user_code: ClassVar[bool] = False
    """Such code may read any column of the data, define scores, use other stages and keep references to tensors."""
    library: ClassVar[str | None] = None
    """The other trainer whose model this is. It trains and samples by `model.options`, and not by our keys."""

    @property
    def plugin(self) -> Plugin | None:
        """What names the user's code or object, if the model is one."""
        return None

    @property
    def loss_identity(self) -> object:
        """Two models' losses can be compared only if this is equal, and so are their `diffusion` keys."""
        return None

    @property
    def backbone(self) -> "BackboneConfig | None":
        """The network's settings, if the stage is a `DiffusionStage` and so follows `diffusion` and `sampling`."""
        return None

    @property
    def pretrained_model(self) -> "PretrainedConfig | None":
        """The section that names the pretrained pipeline from which the network starts, if there is one."""
        return None

    @property
    def stock_pipeline(self) -> "Pipeline | None":
        """The pipeline of diffusers' own by whose conventions the stage trains and samples, if there is one."""
        return None

    @property
    def size_multiple(self) -> int | None:
        """The height and width of the network's input must be multiples of this. It is None if that is not known."""
        return None

    @property
    def takes_images(self) -> bool:
        """Whether the items of a user's dataset are images with captions, from which we make the batches."""
        return True

    @property
    def loss_may_rise(self) -> bool:
        """Whether a rising loss may be by design, and so is no evidence of divergence."""
        return False

    def resolved(self, stage: "StageConfig") -> Self:
        """Returns the section with its presets filled in. Raises `KeyProblem` if it does not suit the stage."""
        if stage.crop_size and not stage.is_upsampler:
            raise KeyProblem(
                "crop_size", "is for upsamplers; a base stage must see whole images. Remove it, or set `upsamples`."
            )
        return self

    def check_without_text(self, key: str) -> None:
        """Raises `KeyProblem` if the model, whose config key is `key`, cannot train with `text: null`."""

    def warnings(self, stage: "StageConfig") -> list[str]:
        """Returns what is worth knowing before training about settings that are valid."""
        return []

    def fixed_keys(self) -> list[str]:
        """Returns the keys that cannot change once the stage is trained. Only `data.channels` is not a stage's key."""
        return ["data.channels", "image_size"]

    def network_arguments(self, example: ExampleSpec) -> dict[str, Any]:
        """Returns the arguments of the network's class, if they are known. Exports list them beside the weights."""
        return {}


class BackboneConfig(ModelConfig):
    """The settings of a network that `DiffusionStage` trains."""

    backbone_class: ClassVar[str]
    """Its `Backbone`, as `module:Class`."""
    stage_factory = "workers.stages.diffusion:diffusion_stage"
    family = "diffusion"
    masks_text: ClassVar[bool] = False
    """Whether the network is told which tokens of a text are padding."""
    default_objective: ClassVar[str] = "flow"
    flow_prediction: ClassVar[str] = "v"
    """The default of `diffusion.prediction` under flow matching."""
    default_optimizer: ClassVar[str] = "adamw"

    @property
    def backbone(self) -> "BackboneConfig":
        return self

    def default_lr(self, optimizer: str) -> float | None:
        """Returns the learning rate that suits this network under a kind of optimizer, if one is known."""
        return None

    def suits_if_pipeline(self, diffusion: "DiffusionConfig") -> bool:
        """Tells whether diffusers' IF pipelines can run the stage. It then trains and samples by their conventions."""
        return False
