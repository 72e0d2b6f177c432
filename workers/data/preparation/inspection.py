"""Runs the task behind `cascade data`, which reads a unit as preparation would but stores nothing."""

import itertools
import posixpath
import re
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
from PIL import Image

from schemas.config.shapes import Framing, scaled
from schemas.records.prepared import Skipped
from workers.data.images import framed
from workers.data.preparation.executor import TaskContext
from workers.data.preparation.pieces import IndexWriter, InTestSplit, Recipe, decode_unit
from workers.data.sources.entries import Unit
from workers.runtime.keyed_random import uniform

THUMBNAIL = 160


class Dump(NamedTuple):
    """The folder to which `cascade data --dump` writes images."""

    folder: Path
    prefix: str
    min_size: int


class InspectionTask(NamedTuple):
    recipe: Recipe
    unit: Unit
    framing: Framing
    thumbnails: int
    dump: Dump | None
    limit: int | None


class Thumbnail(NamedTuple):
    """An image for the contact sheet. Those with the lowest random `draw` are shown, which makes a fair sample."""

    draw: float
    source: str
    captions: list[str]
    image: Image.Image


class InspectionResult(NamedTuple):
    """The result of inspecting one unit. `dumped` maps rows of the index to the names of their dumped files."""

    index: pa.Table
    skipped: list[Skipped]
    test_contents: list[int]
    thumbnails: list[Thumbnail]
    dumped: dict[int, str]


def inspect_unit(task: InspectionTask, task_context: TaskContext) -> InspectionResult:
    index = IndexWriter()
    skipped, test_contents = [], []
    thumbnails: list[Thumbnail] = []
    dumped = {}
    for found in itertools.islice(decode_unit(task.recipe, task.unit, task_context), task.limit):
        if isinstance(found, Skipped):
            skipped.append(found)
        elif isinstance(found, InTestSplit):
            test_contents.append(found.content)
        elif image := found.image:
            example = found.example
            if (dump := task.dump) and min(image.size) >= dump.min_size:
                stem = re.sub(r"[^A-Za-z0-9_]+", "-", posixpath.splitext(posixpath.basename(example.source))[0])
                dumped[len(index)] = name = f"{dump.prefix}-{len(index):04d}-{stem[:48]}.png"
                _bare(image, task.framing, task.recipe).save(dump.folder / name, compress_level=1)
            draw = uniform("sheet", example.source)
            if len(thumbnails) < task.thumbnails or draw < thumbnails[-1].draw:
                shape = task.framing.shape_of(*image.size)
                small = Framing((scaled(shape, Fraction(THUMBNAIL, max(shape))),), task.framing.pads)
                thumbnail = Thumbnail(draw, example.source, list(example.captions), _bare(image, small, task.recipe))
                thumbnails = sorted([*thumbnails, thumbnail], key=lambda item: item.draw)[: task.thumbnails]
            index.add(found, found.content, image.size)
    return InspectionResult(index.table(), skipped, test_contents, thumbnails, dumped)


def _bare(image: Image.Image, framing: Framing, recipe: Recipe) -> Image.Image:
    """Frames an image and drops its colour profile, with which a viewer would not show what the model sees."""
    image = framed(image, framing, recipe.rules.source.background)
    image.info.clear()
    return image
