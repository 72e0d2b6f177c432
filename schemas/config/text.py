"""Defines the settings for turning captions into embeddings, for a whole run or for one stage."""

import operator
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from schemas.config.fields import Count, KeyProblem, RecordedPath, Section, Share, Size
from schemas.errors import UsageError, some

# These keys of `text` describe the run's encoder. The others apply to the stages' own encoders too.
ENCODER_KEYS = {"encoder", "revision", "dim", "max_tokens", "lowercase"}
MAX_CLASSES = 100_000


def _numbered(classes: Any) -> Any:
    return list(map(str, range(classes))) if type(classes) is int and 0 < classes <= MAX_CLASSES else classes


def class_number(classes: Sequence[str], prompt: str) -> int:
    """Returns the class that a prompt names, by its name in any case or else by its number."""
    for names, wanted in ((classes, prompt), ([name.casefold() for name in classes], prompt.strip().casefold())):
        if wanted in names:
            return names.index(wanted)
    if prompt.isdecimal() and int(prompt) < len(classes):
        return int(prompt)
    remedy = f"Give a number from 0 to {len(classes) - 1}" + ("" if classes[0] == "0" else f", or {some(classes, 10)}")
    raise UsageError(f"The run is conditioned on classes, and has no class {prompt!r}. {remedy}.")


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
    classes: Annotated[list[str] | None, BeforeValidator(_numbered)] = Field(default=None, exclude_if=operator.not_)
    """The names of the classes of a `dataset` with integer labels, or their number. They take an encoder's place."""
    max_tokens: Count = 77
    lowercase: bool = True
    max_unknown: Share = 0.04
    embeddings: Literal["auto", "cached", "computed"] = "auto"
    """`auto` caches the embeddings if they fit `budget`. A run keeps what it has chosen."""
    budget: Size = 32 * 10**9

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.classes:
            if self.dim or (self.encoder and "encoder" in self.model_fields_set):
                raise KeyProblem("classes", "take the place of `encoder` and `dim`. Remove one or the other.")
            self.encoder = None
        elif self.encoder is None and self.dim is None:
            raise KeyProblem("encoder", "is null, which needs `text.dim`. For no captions, write `text: null`.")
        if self.encoder and self.dim:
            raise KeyProblem("dim", "is for `encoder: null`; an encoder knows its width. Remove one of them.")
        return self
