"""Identifies a text encoder from its config file alone, so that a wrong name fails within a second."""

import hashlib
import json
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HFValidationError

from schemas.config.run import TextConfig
from schemas.errors import UsageError
from schemas.records.run import Encoder

T5_CLASSES = {"t5": "T5EncoderModel", "mt5": "MT5EncoderModel", "umt5": "UMT5EncoderModel"}

_REMEDY = "Give a T5 model: a name on the Hugging Face Hub, such as google-t5/t5-small, or a folder."
_SAMPLED_BYTES = 2**20


def resolve_encoder(text: TextConfig, known: Encoder | None = None) -> Encoder:
    """Returns the encoder's record. `known`, the run's encoder so far, keeps its revision when the Hub's changes."""
    if text.encoder is None:
        return Encoder(source="", revision=f"own-{text.dim}", dim=text.dim or 0, max_tokens=text.max_tokens)
    folder = Path(text.encoder)
    settings = text.model_dump(include={"max_tokens", "lowercase"})
    if known and known.source == text.encoder and not folder.is_dir():
        return known.model_copy(update=settings)
    config_file = folder / "config.json" if folder.is_dir() else _download_config(text.encoder)
    try:
        config = json.loads(config_file.read_bytes())
        model_type = config["model_type"]
    except (OSError, ValueError, KeyError, TypeError):
        raise UsageError(f"text.encoder: {text.encoder} has no readable config.json. {_REMEDY}") from None
    if model_type not in T5_CLASSES:
        raise UsageError(f"text.encoder: {text.encoder} is a '{model_type}' model. {_REMEDY}")
    # The Hub's cache names a snapshot's folder after its commit.
    revision = folder_digest(folder) if folder.is_dir() else config_file.parent.name
    return Encoder(source=text.encoder, revision=revision, dim=config["d_model"], **settings)


def _download_config(name: str) -> Path:
    try:
        return Path(hf_hub_download(name, "config.json"))
    except HFValidationError:
        raise UsageError(f"text.encoder: '{name}' is neither a folder nor a Hub name. {_REMEDY}") from None
    except Exception as error:  # its HTTP client's errors share no base with the Hub's own
        raise UsageError(
            f"text.encoder: '{name}' is not a folder, and the Hugging Face Hub did not provide it "
            f"({type(error).__name__}). Check the spelling, the network, and `hf auth login` for a private model."
        ) from None


def folder_digest(folder: Path) -> str:
    """Returns a digest that identifies a model wherever it is moved, without reading all of its gigabytes."""
    digest = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        if path.suffix in (".safetensors", ".bin", ".model") or path.name in ("config.json", "tokenizer.json"):
            with path.open("rb") as file:
                digest.update(file.read(_SAMPLED_BYTES))
                file.seek(max(path.stat().st_size - _SAMPLED_BYTES, 0))
                digest.update(file.read())
    return digest.hexdigest()[:32]
