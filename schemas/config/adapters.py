"""The models of other trainers, given by their own constructor arguments."""

from collections.abc import Mapping
from typing import Literal, Self

from pydantic import model_validator

from schemas.config.code import Options
from schemas.config.fields import KeyProblem, Section

# Arguments that follow from the rest of the config, and the keys that decide them.
_DECIDED = {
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


def _refuse_decided(section: str, arguments: Mapping[str, object]) -> None:
    for name in arguments:
        if name in _DECIDED:
            raise KeyProblem(f"{section}.{name}", f"follows from {_DECIDED[name]}. Set it there, and remove it here.")


class _Adapter(Section):
    unet: Options = {}
    """The arguments of its UNet."""
    options: Options = {}
    """The arguments of `variant`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        _refuse_decided("unet", self.unet)
        _refuse_decided("options", self.options)
        return self


class ImagenModel(_Adapter):
    kind: Literal["imagen-pytorch"] = "imagen-pytorch"
    variant: Literal["Imagen", "ElucidatedImagen"] = "Imagen"
    unet_class: Literal["Unet", "BaseUnet64", "SRUnet256", "SRUnet1024"] = "Unet"


class DenoisingModel(_Adapter):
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
