"""A stage's `model`: one section for each kind."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Discriminator, Tag

from schemas.config.adapters import DenoisingModel, ImagenModel
from schemas.config.code import CustomModel, target_alone
from schemas.config.fields import KeyProblem, Section
from schemas.config.unet import UNetConfig
from schemas.errors import suggest

MODELS: dict[str, type[Section]] = {
    section.model_fields["kind"].default: section for section in (UNetConfig, CustomModel, ImagenModel, DenoisingModel)
}


def kind_of(model: Any, default: str = "unet") -> str:
    """Of a section as the user wrote it."""
    if isinstance(model, dict):
        return str(model.get("kind", "custom" if "target" in model else default))
    if isinstance(model, Section):
        return str(getattr(model, "kind", default))
    return "custom" if callable(model) or (isinstance(model, str) and ":" in model) else default


def _known_kind(model: Any) -> Any:
    if (kind := kind_of(model)) not in MODELS:
        raise KeyProblem("kind", f"there is no '{kind}'. {suggest(kind, MODELS)}")
    return model


Model = Annotated[
    Annotated[UNetConfig, Tag("(unet)")]
    | Annotated[CustomModel, target_alone, Tag("(custom)")]
    | Annotated[ImagenModel, Tag("(imagen-pytorch)")]
    | Annotated[DenoisingModel, Tag("(denoising-diffusion-pytorch)")],
    Discriminator(lambda model: f"({kind_of(model)})"),
    BeforeValidator(_known_kind),
]
