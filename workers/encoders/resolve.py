"""Identifies a text encoder or an autoencoder without loading it, so that a wrong name fails at once."""

import posixpath
from pathlib import Path
from typing import Any, NamedTuple

from schemas.config.pretrained import AutoencoderConfig, Latents
from schemas.config.text import StageText, TextConfig
from schemas.errors import UsageError
from schemas.records.run import Encoder
from workers.encoders.classes import class_encoder
from workers.encoders.hub import PIPELINE_INDEX, ModelFiles, format_1_digest


class TextModel(NamedTuple):
    """A family of text encoders."""

    class_name: str
    """The class of transformers that holds only the text encoder."""
    is_masked: bool = True
    """Whether it is told which tokens are padding. CLIP in Stable Diffusion and SigLIP never were."""
    width: int = 512
    max_tokens: int | None = None
    """This and `width` are the defaults of its config, which the files may leave out."""


_CLIP = TextModel("CLIPTextModel", is_masked=False, max_tokens=77)
_SIGLIP = TextModel("SiglipTextModel", is_masked=False, width=768, max_tokens=64)
TEXT_MODELS = {
    "t5": TextModel("T5EncoderModel"),
    "mt5": TextModel("MT5EncoderModel"),
    "umt5": TextModel("UMT5EncoderModel"),
    "clip": _CLIP,
    "clip_text_model": _CLIP,
    "siglip": _SIGLIP,
    "siglip_text_model": _SIGLIP,
}

_REMEDY = "Give a T5, CLIP or SigLIP model: a name on the Hugging Face Hub, such as google-t5/t5-small, or a folder."


def resolve_encoder(text: TextConfig | StageText, known: Encoder | None = None, key: str = "text") -> Encoder:
    """Returns the encoder's record. `known`, the run's encoder so far, keeps its revision when the Hub's changes."""
    if text.encoder is None:
        assert isinstance(text, TextConfig)
        if text.classes:
            return class_encoder(text.classes)
        return Encoder(source="", revision=f"own-{text.dim}", dim=text.dim or 0, max_tokens=text.max_tokens)
    is_known = known and known.source == text.encoder and not Path(text.encoder).is_absolute()
    if known and is_known and text.revision in (None, known.revision) and text.max_tokens <= known.max_tokens:
        return known.model_copy(update=text.model_dump(include={"max_tokens", "lowercase"}))

    revision = text.revision or (known.revision if known and is_known else None)
    files = ModelFiles(text.encoder, revision, f"{key}.encoder")
    pipeline_folder = text.pipeline_folder if isinstance(text, StageText) else None
    folder = "" if pipeline_folder is None else posixpath.join(pipeline_folder, "text_encoder")
    config = files.read_json(folder, "config.json")
    if not config or "model_type" not in config:
        raise UsageError(f"{files.key}: {text.encoder} has no readable config.json. {_REMEDY}")
    if (model := TEXT_MODELS.get(config["model_type"])) is None:
        raise UsageError(f"{files.key}: {text.encoder} is a '{config['model_type']}' model. {_REMEDY}")
    config = config.get("text_config") or config
    if known and files.is_folder and known.revision == format_1_digest(Path(text.encoder, folder)):
        revision = known.revision
    else:
        revision = files.revision_of(folder)
    return Encoder(
        source=text.encoder,
        revision=revision,
        dim=config.get("d_model") or config.get("hidden_size", model.width),
        max_tokens=min(text.max_tokens, config.get("max_position_embeddings", model.max_tokens) or text.max_tokens),
        lowercase=text.lowercase,
        pipeline_folder=pipeline_folder,
    )


def resolve_autoencoder(autoencoder: AutoencoderConfig, revision: str | None, key: str) -> Latents:
    """Returns the facts of a VAE, which stands alone or is part of a pipeline."""
    files = ModelFiles(autoencoder.pretrained, revision, key)
    folder = autoencoder.subfolder or ""
    if files.read_json(folder, PIPELINE_INDEX):
        folder = posixpath.join(folder, "vae")
    config: dict[str, Any] = files.read_json(folder, "config.json") or {}
    if (name := config.get("_class_name")) != "AutoencoderKL":
        found = f"has the class {name}" if name else "holds no VAE of diffusers"
        remedy = "Give an AutoencoderKL, such as stabilityai/sd-vae-ft-mse."
        raise UsageError(f"{key}: {autoencoder.pretrained} {found}. {remedy}")
    return Latents(
        revision=files.revision_of(folder),
        folder=folder,
        channels=config.get("latent_channels", 4),
        factor=2 ** (len(config["block_out_channels"]) - 1),
    )
