"""The registry of model kinds and diffusion objectives, with the sections of the kinds that are not built in.

Classes of `workers` are named by their paths, so that reading a config imports no torch.
"""

import operator
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, Union, get_args

from pydantic import BeforeValidator, Discriminator, Field, SerializeAsAny, Tag, model_validator

from schemas.config.code import Options, Plugin, Target, as_plugin, is_instance
from schemas.config.fields import KeyProblem, Section
from schemas.config.model_base import BackboneConfig, ExampleSpec, ModelConfig
from schemas.config.pretrained import Pipeline, PretrainedConfig
from schemas.config.transformer import TransformerConfig
from schemas.config.unet import UNetConfig
from schemas.errors import suggest

if TYPE_CHECKING:
    from schemas.config.stage import StageConfig

# A `model` section that names no kind is a UNet. A stage without that section gets the transformer.
DEFAULT_KIND = "unet"

# These arguments of the other libraries follow from our own keys.
_DERIVED_ARGUMENTS = {
    "unets": "each stage's `model.unet`",
    "image_size": "the stage's `image_size`",
    "image_sizes": "each stage's `image_size`",
    "channels": "`data.channels`",
    "channels_out": "`data.channels`",
    "text_encoder_name": "`text.encoder`",
    "text_embed_dim": "`text.encoder`",
    "condition_on_text": "`text`",
    "cond_on_text": "`text`",
    "lowres_cond": "the stage's `upsamples`",
    "random_crop_sizes": "each stage's `crop_size`",
    "only_train_unet_number": "--stage",
}


class AdapterModel(ModelConfig):
    """A model of another trainer, given by the arguments of that library's own constructors."""

    variant: str
    unet_class: str
    unet: Options = {}
    """The arguments of `unet_class`."""
    options: Options = {}
    """The arguments of `variant`."""
    target: Target | None = Field(default=None, exclude_if=lambda target: target is None)
    """It is set if the library's object was given in Python, and then stands in place of those arguments."""

    @classmethod
    def variants(cls) -> tuple[str, ...]:
        return get_args(cls.model_fields["variant"].annotation)

    @property
    def plugin(self) -> Plugin | None:
        return Plugin(target=self.target) if self.target else None

    @property
    def loss_identity(self) -> object:
        return [self.variant, {key: value for key, value in self.options.items() if "sampl" not in key}]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.target and not is_instance(self.target):
            raise KeyProblem("target", "is for `kind: custom`. Remove one of them.")
        for section, arguments in (("unet", self.unet), ("options", self.options)):
            for name in arguments:
                if source := _DERIVED_ARGUMENTS.get(name):
                    raise KeyProblem(f"{section}.{name}", f"follows from {source}. Set it there, and remove it here.")
        return self

    def resolved(self, stage: "StageConfig") -> Self:
        if not isinstance(stage.image_size, int):
            raise KeyProblem("image_size", f"must be one number, as {self.library} draws only squares.")
        if stage.scale:
            raise KeyProblem("scale", f"is not possible, as {self.library} needs the stage before. Add that one.")
        return super().resolved(stage)

    def warnings(self, stage: "StageConfig") -> list[str]:
        keys = [f"diffusion.{key}" for key in stage.diffusion.model_dump(exclude_defaults=True)]
        keys += [f"sampling.{key}" for key in stage.sampling.model_dump(exclude_defaults=True) if key != "guidance"]
        if stage.gradient_checkpointing:
            keys.append("gradient_checkpointing")
        if not keys:
            return []
        return [f"Stage '{stage.name}' ignores {', '.join(keys)}: {self.library} follows its `model.options`."]

    def fixed_keys(self) -> list[str]:
        prediction = ("objective", "pred_objectives", "beta_schedule", "noise_schedules")
        return [*super().fixed_keys(), "model.variant", "model.unet_class", *(f"model.options.{o}" for o in prediction)]


class ImagenModel(AdapterModel):
    stage_factory = "workers.stages.adapters.imagen:ImagenStage"
    family = library = "imagen-pytorch"

    kind: Literal["imagen-pytorch"] = "imagen-pytorch"
    variant: Literal["Imagen", "ElucidatedImagen"] = "Imagen"
    unet_class: Literal["Unet", "BaseUnet64", "SRUnet256", "SRUnet1024"] = "Unet"


class DenoisingModel(AdapterModel):
    stage_factory = "workers.stages.adapters.denoising:DenoisingStage"
    library = "denoising-diffusion-pytorch"
    reads_text = False

    kind: Literal["denoising-diffusion-pytorch"] = "denoising-diffusion-pytorch"
    variant: Literal[
        "GaussianDiffusion",
        "LearnedGaussianDiffusion",
        "WeightedObjectiveGaussianDiffusion",
        "ContinuousTimeGaussianDiffusion",
        "VParamContinuousTimeGaussianDiffusion",
        "ElucidatedDiffusion",
    ] = "GaussianDiffusion"
    unet_class: Literal["Unet", "KarrasUnet"] = "Unet"

    def resolved(self, stage: "StageConfig") -> Self:
        if stage.upsamples:
            raise KeyProblem("upsamples", "is not possible, as these models take no image to enlarge. Remove it.")
        return super().resolved(stage)


def backbone_config(keys: Any) -> BackboneConfig:
    """Returns the section for the keys of a `model` that `DiffusionStage` trains."""
    backbones = {kind: section for kind, section in MODELS.items() if issubclass(section, BackboneConfig)}
    if (kind := kind_of(keys)) not in backbones:
        raise KeyProblem("kind", f"there is no backbone '{kind}'. {suggest(kind, backbones)}")
    return backbones[kind].model_validate(keys)


class Inherited(Section):
    """What a subclass of `DiffusionStage` has in common with the built-in stage."""

    model: Annotated[SerializeAsAny[BackboneConfig], BeforeValidator(backbone_config)]
    same_network: bool
    same_loss: bool


class CustomModel(Plugin, ModelConfig):
    """A `Stage` of the user's own. For a subclass of `DiffusionStage`, defaults and checks are its backbone's."""

    runs_user_code = True

    kind: Literal["custom"] = "custom"
    image_batches: bool = Field(default=False, exclude_if=operator.not_)
    """Whether the items of its `dataset` are made into a `Batch`, as those of the built-in model are."""
    inherited: Inherited | None = Field(default=None, exclude_if=lambda inherited: inherited is None)
    """Set by `train`, once it has loaded the class."""

    @property
    def plugin(self) -> Plugin:
        return self

    @property
    def loss_identity(self) -> object:
        return None if self.inherited and self.inherited.same_loss else self.target_name

    @property
    def backbone(self) -> BackboneConfig | None:
        return self.inherited.model.backbone if self.inherited else None

    @property
    def pretrained_model(self) -> PretrainedConfig | None:
        return self.inherited.model.pretrained_model if self.inherited else None

    @property
    def stock_pipeline(self) -> Pipeline | None:
        return self.inherited.model.stock_pipeline if self.inherited else None

    @property
    def takes_images(self) -> bool:
        return self.image_batches or self.inherited is not None

    @property
    def loss_may_rise(self) -> bool:
        return not (self.inherited and self.inherited.same_loss)

    def resolved(self, stage: "StageConfig") -> Self:
        if self.inherited is None:
            return self
        return self.with_defaults(inherited=self.inherited.with_defaults(model=self.inherited.model.resolved(stage)))

    def check_without_text(self, key: str) -> None:
        if self.backbone:
            self.backbone.check_without_text(f"{key}.options")

    def warnings(self, stage: "StageConfig") -> list[str]:
        return self.backbone.warnings(stage) if self.backbone else []

    def fixed_keys(self) -> list[str]:
        """Any other change of shape shows only when the weights are loaded."""
        keys = ["model.kind", *self.backbone.fixed_keys()] if self.backbone else []
        return [key.replace("model.", "model.options.") for key in keys]

    def network_arguments(self, example: ExampleSpec) -> dict[str, Any]:
        if self.inherited and self.inherited.same_network:
            return self.inherited.model.network_arguments(example)
        return {}


# To add a backbone, list its `BackboneConfig` here.
_SECTIONS: list[type[ModelConfig]] = [
    TransformerConfig,
    UNetConfig,
    PretrainedConfig,
    CustomModel,
    ImagenModel,
    DenoisingModel,
]
MODELS = {section.model_fields["kind"].default: section for section in _SECTIONS}

# To add a value of `diffusion.objective`, name its `Objective` here.
OBJECTIVES = {"ddpm": "workers.diffusion.ddpm:DDPM", "flow": "workers.diffusion.flow:Flow"}


def kind_of(model: Any, default: str = DEFAULT_KIND) -> str:
    """Returns the kind of a `model` section in any form in which a user may write it."""
    if isinstance(model, dict):
        implied = "custom" if "target" in model else "pretrained" if "pretrained" in model else default
        return str(model.get("kind", implied))
    if isinstance(model, Section):
        return str(getattr(model, "kind", default))
    return "custom" if callable(model) or (isinstance(model, str) and ":" in model) else default


def family_of(model: Any) -> str | None:
    """Returns the `family` of a `model` section that has not been validated yet."""
    if isinstance(model, dict) and model.get("inherited"):
        return BackboneConfig.family
    return MODELS.get(kind_of(model), ModelConfig).family


def _known_kind(model: Any) -> Any:
    if (kind := kind_of(model)) not in MODELS:
        raise KeyProblem("kind", f"there is no '{kind}'. {suggest(kind, MODELS)}")
    return model


if TYPE_CHECKING:
    Model = ModelConfig
else:
    Model = Annotated[
        Union[tuple(Annotated[section, Tag(f"({kind})")] for kind, section in MODELS.items())],  # noqa: UP007
        Discriminator(lambda model: f"({kind_of(model)})"),
        BeforeValidator(lambda model: as_plugin(model) if kind_of(model) == "custom" else model),
        BeforeValidator(_known_kind),
    ]
