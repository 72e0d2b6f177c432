"""The config of a run's data, and what it comes to for each stage."""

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
from schemas.text_files import codec_of

Layout = Literal["auto", "images", "sidecar", "imagefolder", "table", "kohya", "coco", "parquet", "webdataset"]
CaptionLines = Literal["alternatives", "whole", "first"]
ValueRange = tuple[FiniteFloat, FiniteFloat] | Literal["per_image"]
Name = Annotated[str, Field(min_length=1)]

VALIDATION = "validation"
# They differ between the machines that work on one run, or are secret, so the run does not record them.
UNRECORDED_KEYS = {"cache", "cache_size", "storage_options"}
_NOT_INHERITED = {"path", "images", "weight"}


class Source(Section):
    """Where examples come from, and how they are read."""

    path: RecordedPath | None = None
    """A folder, an archive, a table or a glob, here or at an fsspec URL."""
    layout: Layout = "auto"
    images: RecordedPath | None = None
    """The folder or zip that a table's paths start at."""
    image_column: Name | None = None
    caption_column: Annotated[list[Name], one_or_many] | None = None
    """Several columns give alternative captions."""
    embeddings: Name | None = None
    """The column, or the ending of the file beside each image, that holds ready text embeddings."""
    captions: Literal["auto", "folders", "filenames"] = "auto"
    caption_lines: Literal["ask", CaptionLines] = "ask"
    """What a caption file of several lines means. `ask` refuses such a file."""
    encoding: str = "utf-8"
    """Of the caption files and tables that have no byte-order mark."""
    keep_uncaptioned: bool = False
    """Train on images that lack a caption, with the empty caption, instead of skipping them."""
    allow_outside: bool = False
    """Follow a table's paths out of the data's folder."""
    background: tuple[Byte, Byte, Byte] = (255, 255, 255)
    """The colour behind transparent pixels."""
    value_range: ValueRange | None = None
    """The values of black and white in images of more than 8 bits. `per_image` takes each one's lowest and highest."""
    split_by: Literal["content", "path"] = "content"
    """What decides whether an image falls into the share that is held out."""
    max_unusable: Share = 0.5
    """Training is refused when a greater share of the images is skipped."""
    min_size: Count | None = None
    """Leave out images whose shorter side is below this."""
    flip: bool = False
    """Mirror half of the images from left to right."""
    weight: Positive | None = None
    """In a list of sources, its part of the examples drawn."""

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
        """With the keys that it leaves out taken from the section around it."""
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
    @model_validator(mode="after")
    def _has_path(self) -> Self:
        if self.path is None:
            raise KeyProblem("path", "is missing. Add it.")
        return self


def _named_sets(value: Any) -> Any:
    """One source needs no name."""
    is_path = isinstance(value, os.PathLike) or (isinstance(value, str) and value.strip("0123456789.,% ") != "")
    return {VALIDATION: value} if is_path or (isinstance(value, dict) and "path" in value) else value


Validation = Annotated[
    Annotated[ShareBelowOne, Tag("(share)")] | Annotated[dict[str, ListedSource], Tag("(named)")],
    Discriminator(lambda value: "(named)" if isinstance(value, dict) else "(share)"),
    BeforeValidator(_named_sets),
]


class _Mixture(Source):
    sources: list[ListedSource] = []
    """Instead of `path`. Each takes the keys that it leaves out from here."""
    validation: Validation = 0.02
    """The share of images held out of training, or a source of its own, or several by name."""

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
    prepared: RecordedPath | None = None
    """A place for prepared data that several runs share. By default they go into the store."""
    cache: str | None = None
    """The folder in which each node keeps what it has fetched of remote prepared data."""
    cache_size: Size | Literal["auto"] = "auto"
    storage_options: dict[str, Any] = Field(default={}, repr=False)
    """For the data's URLs, where the store's do not suit."""

    @field_validator("cache")
    @classmethod
    def _is_local(cls, folder: str | None) -> str | None:
        if folder and "://" in folder:
            raise ValueError("is a URL. Give a folder on each node's own disk.")
        return folder


@dataclass(frozen=True)
class StageSources:
    """The data of one stage, with every key filled in."""

    training: list[Source]
    share: float
    """Held out of the training sources."""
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
    if "validation" not in stage.model_fields_set:  # the run's sets are not read as the stage's own source is
        outer = Source(min_size=outer.min_size).under(run)
    return StageSources(training, 0, {name: source.under(outer) for name, source in validation.items()})
