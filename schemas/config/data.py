"""Defines the config's `data` sections, and resolves them to the sources of each stage."""

import contextlib
import os
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    FiniteFloat,
    SerializerFunctionWrapHandler,
    Tag,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from schemas.config.fields import (
    Byte,
    Count,
    KeyProblem,
    Positive,
    RecordedPath,
    Section,
    Share,
    ShareBelowOne,
    Size,
    one_or_many,
)
from schemas.config.shapes import Fit
from schemas.text_files import codec_of

Layout = Literal["auto", "images", "sidecar", "imagefolder", "table", "kohya", "coco", "parquet", "webdataset"]
CaptionLines = Literal["alternatives", "whole", "first"]
ValueRange = tuple[FiniteFloat, FiniteFloat] | Literal["per_image"]
Name = Annotated[str, Field(min_length=1)]

VALIDATION = "validation"
# These keys differ between the machines that work on one run, or are secret, so the run does not record them.
UNRECORDED_KEYS = {"cache", "cache_size", "storage_options"}
_NOT_INHERITED = {"path", "images", "weight"}


class Source(Section):
    """Says where examples come from, and how they are read."""

    path: RecordedPath | None = None
    layout: Layout = "auto"
    images: RecordedPath | None = None
    image_column: Name | None = None
    caption_column: Annotated[list[Name], one_or_many] | None = None
    """Several columns give alternative captions."""
    embeddings: Name | None = None
    captions: Literal["auto", "folders", "filenames"] = "auto"
    caption_lines: Literal["ask", CaptionLines] = "ask"
    """What a caption file of several lines means. `ask` refuses such a file."""
    encoding: str = "utf-8"
    keep_uncaptioned: bool = False
    allow_outside: bool = False
    background: tuple[Byte, Byte, Byte] = (255, 255, 255)
    value_range: ValueRange | None = None
    split_by: Literal["content", "path"] = "content"
    max_unusable: Share = 0.5
    min_size: Count | None = None
    flip: bool = False
    weight: Positive | None = None

    @field_validator("encoding")
    @classmethod
    def _is_known(cls, label: str) -> str:
        try:
            "".encode(codec_of(label)[0].codec_info.name)  # `base64` is a codec too, but not of text
        except (LookupError, ValueError):
            raise ValueError("is not a known encoding. Give one such as gbk, shift_jis or windows-1252.") from None
        return label

    @field_validator("value_range", mode="wrap")
    @classmethod
    def _rises(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        with contextlib.suppress(ValidationError):
            checked = validate(value)
            if not isinstance(checked, tuple) or checked[0] < checked[1]:
                return checked
        raise ValueError("should be the values of black and of white, such as [0, 4095], or `per_image`.")

    def under(self, outer: "Source") -> "Source":
        """Returns a copy that takes the keys that it leaves out from the enclosing section, `outer`."""
        inherited = Source.model_fields.keys() - (_NOT_INHERITED if self.path else set())
        own = self.model_fields_set & Source.model_fields.keys() - (set() if self.path else {"path"})
        return Source(**{key: getattr(outer, key) for key in inherited} | {key: getattr(self, key) for key in own})


class _Partial(Source):
    """Dumps only the keys that were given, since the others are inherited."""

    @model_validator(mode="before")
    @classmethod
    def _path_alone(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str | os.PathLike) else value

    @model_serializer(mode="wrap")
    def _given_keys(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in dump(self).items() if key in self.model_fields_set}


class ListedSource(_Partial):
    """An entry of `sources` or `validation`, which needs its own `path`."""

    @model_validator(mode="after")
    def _has_path(self) -> Self:
        if self.path is None:
            raise KeyProblem("path", "is missing. Add it.")
        return self


def _named_sets(value: Any) -> Any:
    """Gives a single validation source the default name."""
    is_path = isinstance(value, os.PathLike) or (isinstance(value, str) and value.strip("0123456789.,% ") != "")
    return {VALIDATION: value} if is_path or (isinstance(value, dict) and "path" in value) else value


Validation = Annotated[
    Annotated[ShareBelowOne, Tag("(share)")] | Annotated[dict[str, ListedSource], Tag("(named)")],
    Discriminator(lambda value: "(named)" if isinstance(value, dict) else "(share)"),
    BeforeValidator(_named_sets),
]


class _Mixture(Source):
    sources: list[ListedSource] = []
    """An alternative to `path`. Each entry takes the keys that it leaves out from this section."""
    validation: Validation = 0.02
    """The share of images held out of training, or a separate source, or several by name."""

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        if self.path and self.sources:
            raise KeyProblem("sources", "cannot be combined with `path`. Move the path into the list.")
        if self.images and self.sources:
            raise KeyProblem("images", "is for one source. Move it into the entries of `sources`.")
        if self.weight:
            raise KeyProblem("weight", "is for the entries of `sources`. Move it there, or remove it.")
        if len({source.weight is None for source in self.sources}) > 1:
            raise KeyProblem("sources", "only some have a `weight`. Give each one, or none to mix them by size.")
        return self

    def inner_sources(self) -> list[Source]:
        return [*self.sources, *(self.validation.values() if isinstance(self.validation, dict) else ())]


class StageData(_Mixture, _Partial):
    """Narrows the run's data for one stage, or with a `path` or `sources` replaces them."""


class DataConfig(_Mixture):
    channels: Literal[1, 3] = 3
    fit: Fit = "crop"
    prepared: RecordedPath | None = None
    cache: str | None = None
    cache_size: Size | Literal["auto"] = "auto"
    storage_options: dict[str, Any] = Field(default={}, repr=False)
    """The options for the data's URLs, if the store's options do not suit them."""

    @field_validator("cache")
    @classmethod
    def _is_local(cls, folder: str | None) -> str | None:
        if folder and "://" in folder:
            raise ValueError("is a URL. Give a folder on each node's own disk.")
        return folder


@dataclass(frozen=True)
class StageSources:
    """The data of one stage, with every key filled in. `share` of the training sources is held out."""

    training: list[Source]
    share: float
    validation: dict[str, Source]


def stage_sources(run: DataConfig, stage: StageData | None) -> StageSources:
    stage = stage or StageData()
    if stage.path or stage.sources:
        around = stage.under(run)
        training = [source.under(around) for source in stage.sources] or [around]
    else:
        training = [stage.under(source) for source in [s.under(run) for s in run.sources] or [run]]
    validation = (stage if "validation" in stage.model_fields_set else run).validation
    if not isinstance(validation, dict):
        return StageSources(training, validation, {})
    outer = stage.under(run)
    if "validation" not in stage.model_fields_set:  # the run's sets take only `min_size` from the stage
        outer = Source(min_size=outer.min_size).under(run)
    return StageSources(training, 0, {name: source.under(outer) for name, source in validation.items()})
