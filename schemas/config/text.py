"""Defines the settings for turning captions into embeddings, for a whole run or for one stage."""

from typing import Literal, Self

from pydantic import model_validator

from schemas.config.fields import Count, KeyProblem, RecordedPath, Section, Share, Size

# These keys of `text` describe the run's encoder. The others apply to the stages' own encoders too.
ENCODER_KEYS = {"encoder", "revision", "dim", "max_tokens", "lowercase"}


class StageText(Section):
    """A stage's own text encoder."""

    encoder: RecordedPath
    """A model's name on the Hugging Face Hub, or its folder."""
    revision: str | None = None
    max_tokens: Count = 77
    lowercase: bool = True
    pipeline_folder: str | None = None
    """If `encoder` names a diffusers pipeline, this is the pipeline's folder in it. `train` sets it."""


class TextConfig(Section):
    """The run's text encoder, and the settings that all encoders share."""

    encoder: RecordedPath | None = "google-t5/t5-small"
    """A model's name on the Hugging Face Hub, or its folder. It is `null` if the data bring embeddings."""
    revision: str | None = None
    dim: Count | None = None
    max_tokens: Count = 77
    lowercase: bool = True
    max_unknown: Share = 0.04
    embeddings: Literal["auto", "cached", "computed"] = "auto"
    """`auto` caches the embeddings if they fit `budget`. A run keeps what it has chosen."""
    budget: Size = 32 * 10**9

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.encoder is None and self.dim is None:
            raise KeyProblem("encoder", "is null, which needs `text.dim`. For no captions, write `text: null`.")
        if self.encoder and self.dim:
            raise KeyProblem("dim", "is for `encoder: null`; an encoder knows its width. Remove one of them.")
        return self
