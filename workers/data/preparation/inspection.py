"""The task behind `cascade data`: reads a unit as preparation would, and stores nothing."""

import itertools
import posixpath
import re
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
from PIL import Image

from schemas.records.prepared import Skipped
from workers.data.images import square
from workers.data.preparation.executor import TaskContext
from workers.data.preparation.index import IndexWriter
from workers.data.preparation.pieces import Decoded, InTestSplit, Recipe, decode_unit
from workers.data.sources.entries import Unit
from workers.runtime.keyed_random import uniform

THUMBNAIL = 160


class Dump(NamedTuple):
    folder: Path
    prefix: str
    size: int
    min_size: int


class InspectionTask(NamedTuple):
    recipe: Recipe
    unit: Unit
    thumbnails: int
    dump: Dump | None
    limit: int | None


class Thumbnail(NamedTuple):
    draw: float
    """The lowest are shown, which makes a fair sample."""
    source: str
    captions: list[str]
    image: Image.Image


class Inspected(NamedTuple):
    index: pa.Table
    skipped: list[Skipped]
    test_contents: list[int]
    thumbnails: list[Thumbnail]
    dumped: dict[int, str]
    """File names by row."""


def inspect_unit(task: InspectionTask, task_context: TaskContext) -> Inspected:
    index, skipped, test, thumbnails, dumped = IndexWriter(), [], [], list[Thumbnail](), {}
    for found in itertools.islice(decode_unit(task.recipe, task.unit, task_context), task.limit):
        if not isinstance(found, Decoded) or found.image is None or found.facts is None:
            skipped += [found] if isinstance(found, Skipped) else []
            test += [found.content] if isinstance(found, InTestSplit) else []
            continue
        example, image, dump = found.example, found.image, task.dump
        if dump and min(image.size) >= dump.min_size:
            stem = posixpath.splitext(posixpath.basename(example.source))[0]
            dumped[len(index)] = name = (
                f"{dump.prefix}-{len(index):04d}-{re.sub(r'[^A-Za-z0-9_]+', '-', stem)[:48]}.png"
            )
            _bare(square(image, dump.size)).save(dump.folder / name, compress_level=1)
        draw = uniform("sheet", example.source)
        if len(thumbnails) < task.thumbnails or draw < thumbnails[-1].draw:
            thumbnail = Thumbnail(draw, example.source, list(example.captions), _bare(square(image, THUMBNAIL)))
            thumbnails = sorted([*thumbnails, thumbnail], key=lambda item: item.draw)[: task.thumbnails]
        index.add(example, found.facts, len(found.embeddings), truncated=found.truncated)
    return Inspected(index.table(), skipped, test, thumbnails, dumped)


def _bare(image: Image.Image) -> Image.Image:
    """A colour profile would make a viewer show something else than the model sees."""
    image.info.clear()
    return image
