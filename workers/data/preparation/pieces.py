"""Runs the task that turns one unit of a source into pieces: shards of pixels and embeddings, and their index."""

import contextlib
import functools
import json
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa
from PIL import Image

from schemas.config.shapes import Framing
from schemas.errors import UsageError
from schemas.jobs import WorkerConfig
from schemas.records.prepared import CellShard, Piece, Pieces, Skipped
from schemas.records.run import Encoder, digest
from workers.data.images import content_hash, framed, read_image
from workers.data.limits import UnusableExample
from workers.data.pixels import as_pixels, encode_pixels
from workers.data.precomputed_embeddings import fit_embeddings
from workers.data.preparation.executor import TaskContext
from workers.data.preparation.keys import READING, describe_sizes, describe_source, describe_unit
from workers.data.preparation.text import embedding_bytes
from workers.data.shards import CellWriter, ShardReader, write_table
from workers.data.sources.entries import Unit
from workers.data.sources.examples import Example, ReadOptions, UnitReader
from workers.data.sources.reader import Reader
from workers.io.credentials import adopt_credentials
from workers.io.source_fs import Volume
from workers.runtime.keyed_random import uniform
from workers.store.prepared import DamagedData, PreparedStore

_MAX_ROWS = 2048


@dataclass(frozen=True)
class Recipe:
    """The settings with which every unit of a source is prepared."""

    worker_config: WorkerConfig
    rules: ReadOptions
    sizes: dict[Framing, int]
    channels: int
    encoder: Encoder | None
    lone_archive: str = ""  # the path of a source that is a single archive, which its members' names leave out

    @functools.cached_property
    def pixels_key(self) -> str:
        source = self.rules.source
        # Names, sizes and times alone could be the same in two folders.
        place = [self.rules.root, source.images, source.image_column, self.lone_archive]
        return digest([READING, place, self.channels, source.background, source.value_range])[:12]

    def key(self, unit: Unit) -> str:
        rules = self.rules
        source = describe_source(rules.source)
        source = {key: value for key, value in source.items() if key not in ("path", "max_unusable", "split_by")}
        reading: list[Any] = [source, rules.captioned, rules.splits, rules.train_classes]
        if rules.only_test:
            reading.append("only test")
        own = rules.source.embeddings and self.encoder
        shape = own and [bool(own.source), own.dim, own.max_tokens]
        return digest([self.pixels_key, reading, describe_sizes(self.sizes), shape, describe_unit(unit)])

    def cells(self, image: Image.Image) -> dict[str, bytes]:
        """Returns the image as it is stored in each framing."""
        cells = dict.fromkeys((framing.name for framing in self.sizes), b"")
        for framing, min_side in self.sizes.items():
            if min(image.size) >= min_side:
                cells[framing.name] = encode_pixels(as_pixels(framed(image, framing, self.rules.source.background)))
        return cells


class PieceTask(NamedTuple):
    """The arguments of `prepare_unit`. `previous` lists earlier pieces that may hold some of the unit's images."""

    recipe: Recipe
    unit: Unit
    previous: Sequence[Piece]


class DecodedExample(NamedTuple):
    """An example with its decoded image and that image's hash, unless the caller did not want the image."""

    example: Example
    embeddings: Sequence[Any]
    truncated: bool
    image: Image.Image | None = None
    content: int = -1


class InTestSplit(NamedTuple):
    """A test image's hash, which keeps its copies out of training. It is -1 if the image was not decoded."""

    content: int


@functools.lru_cache(1)
def _shared_volumes(fingerprint: str, settings: str) -> dict[str, Volume]:
    """Rows of parquet may name loose files. Looking those up lists their folder, which is done once in a process."""
    return {}


def decode_unit(
    recipe: Recipe, unit: Unit, task_context: TaskContext, wants_image: Callable[[str], bool] = lambda _: True
) -> Generator[DecodedExample | Skipped | InTestSplit]:
    adopt_credentials(recipe.worker_config.credentials)
    volumes = _shared_volumes(unit.beside, repr(recipe.worker_config.model_dump())) if unit.beside else None
    try:
        with Reader(recipe.worker_config, unit.carried, volumes) as reader:
            for found in UnitReader(recipe.rules, reader, wants_image).examples(unit):
                task_context.check()
                yield found if isinstance(found, Skipped) else _decoded(found, recipe, wanted=wants_image(found.stamp))
    except FileNotFoundError as error:
        raise UsageError(
            f"data.path: {error.filename or error} was listed, and is now not found. Leave the data as they are while "
            "they are prepared, and mount them on every node. The same command continues."
        ) from None


def _decoded(example: Example, recipe: Recipe, *, wanted: bool) -> DecodedExample | Skipped | InTestSplit:
    if example.split == "test":
        with contextlib.suppress(UnusableExample):
            if example.image and not recipe.rules.only_test:
                return InTestSplit(content_hash(example.image))
        return InTestSplit(-1)
    embeddings: Any = ()
    truncated = False
    try:
        if example.embeddings is not None and recipe.encoder:
            embeddings, truncated = fit_embeddings(example.embeddings, recipe.encoder, example.source)
        if not wanted:
            return DecodedExample(example, embeddings, truncated)
        image, content = read_image(example.image or b"", recipe.channels, recipe.rules.source, example.source)
    except UnusableExample as error:
        return Skipped(source=example.source, reason=str(error))
    return DecodedExample(example, embeddings, truncated, image, content)


def prepare_unit(task: PieceTask, task_context: TaskContext) -> Pieces:
    recipe = task.recipe
    adopt_credentials(recipe.worker_config.credentials)
    store = PreparedStore.of(recipe.worker_config)
    with contextlib.suppress(DamagedData):
        return _prepare(task, store, _ReusablePixels(task.previous, recipe, store), task_context)
    return _prepare(task, store, _ReusablePixels((), recipe, store), task_context)


def _prepare(task: PieceTask, store: PreparedStore, previous: "_ReusablePixels", task_context: TaskContext) -> Pieces:
    recipe = task.recipe
    pieces = []
    decoded = 0
    writer = _PieceWriter(store, recipe)
    for found in decode_unit(recipe, task.unit, task_context, previous.lacks):
        if isinstance(found, Skipped):
            writer.skipped.append(found.model_dump())
        elif isinstance(found, InTestSplit):
            writer.test_contents.append(found.content)
        else:
            if len(writer.index) == _MAX_ROWS:
                pieces.append(writer.finish(task.unit))
                writer = _PieceWriter(store, recipe)
            if found.image is None:
                writer.add(found, *previous.take(found.example.stamp))
            else:
                writer.add(found, found.content, found.image.size, recipe.cells(found.image))
                decoded += 1
    return Pieces(pieces=[*pieces, writer.finish(task.unit)], decoded=decoded)


class _PieceWriter:
    def __init__(self, store: PreparedStore, recipe: Recipe) -> None:
        self._store = store
        self._recipe = recipe
        self.index = IndexWriter()
        self._images = {framing.name: CellWriter(store, framing.pixels * recipe.channels) for framing in recipe.sizes}
        self._embeddings = CellWriter(store, embedding_bytes(recipe.encoder) if recipe.encoder else 1)
        self.skipped: list[dict[str, str]] = []
        self.test_contents: list[int] = []

    def add(self, found: DecodedExample, content: int, original_size: tuple[int, int], cells: dict[str, bytes]) -> None:
        self.index.add(found, content, original_size, f"{self._recipe.pixels_key}:{found.example.stamp}")
        for size, cell in cells.items():
            self._images[size].add(cell)
        for embedding in found.embeddings:
            self._embeddings.add(embedding.tobytes())

    def finish(self, unit: Unit) -> Piece:
        return Piece(
            first=unit.first,
            last=unit.last,
            index=write_table(self._store, self.index.table()),
            images={size: writer.finish() for size, writer in self._images.items()},
            wanted_from={framing.name: min_side for framing, min_side in self._recipe.sizes.items()},
            own_embeddings=self._embeddings.finish(),
            skipped=write_table(self._store, pa.Table.from_pylist(self.skipped)) if self.skipped else None,
            test_contents=self.test_contents,
        )


class _ReusablePixels:
    """Finds unchanged images in earlier pieces, so that their pixels are copied instead of decoded again."""

    def __init__(self, pieces: Sequence[Piece], recipe: Recipe, store: PreparedStore) -> None:
        reader = ShardReader(store)
        prefix = f"{recipe.pixels_key}:"
        self._sizes = {framing.name: min_side for framing, min_side in recipe.sizes.items()}
        self._cells: Callable[[CellShard], list[bytes]] = functools.lru_cache(2 * len(recipe.sizes))(reader.cells)
        self._places: dict[str, tuple[Piece, int, int, tuple[int, int]]] = {}
        for piece in (piece for piece in pieces if piece.images.keys() >= self._sizes.keys()):
            for row, line in enumerate(reader.table(piece.index).drop_columns(["captions", "columns"]).to_pylist()):
                if not line["stamp"].startswith(prefix):
                    break
                side = min(original_size := (line["width"], line["height"]))
                if all(piece.wanted_from[size] <= side or min_side > side for size, min_side in self._sizes.items()):
                    self._places[line["stamp"].removeprefix(prefix)] = (piece, row, line["content"], original_size)

    def lacks(self, stamp: str) -> bool:
        return stamp not in self._places

    def take(self, stamp: str) -> tuple[int, tuple[int, int], dict[str, bytes]]:
        """Returns an image's hash, its original width and height, and its cell at each size."""
        piece, row, content, original_size = self._places[stamp]
        cells = {}
        for size, min_side in self._sizes.items():
            number, offset = divmod(row, piece.images[size][0].rows)
            cells[size] = self._cells(piece.images[size][number])[offset] if min(original_size) >= min_side else b""
        return content, original_size, cells


_INDEX_COLUMNS = {
    "source": pa.string(),
    "captions": pa.list_(pa.string()),
    "columns": pa.string(),  # the source's other columns, as JSON
    "split": pa.string(),
    "draw": pa.float64(),  # with `split_by: path`, held out if this is below `data.validation`
    "content": pa.int64(),  # a hash of its pixels
    "width": pa.int32(),
    "height": pa.int32(),
    "first_embedding": pa.int32(),
    "embeddings": pa.int32(),
    "truncated": pa.bool_(),
    "stamp": pa.string(),
}


class IndexWriter:
    """Builds the index of a piece, which has a row for each example with everything but its pixels."""

    def __init__(self) -> None:
        self._lines: list[tuple[Any, ...]] = []
        self._embeddings = 0

    def __len__(self) -> int:
        return len(self._lines)

    def add(self, found: DecodedExample, content: int, size: tuple[int, int], stamp: str = "") -> None:
        example = found.example
        columns = json.dumps(example.columns) if example.columns else ""
        about = (example.source, example.captions, columns, example.split, uniform("validation", example.identity))
        self._lines.append((*about, content, *size, self._embeddings, len(found.embeddings), found.truncated, stamp))
        self._embeddings += len(found.embeddings)

    def table(self) -> pa.Table:
        columns = list(zip(*self._lines, strict=True)) or [()] * len(_INDEX_COLUMNS)
        return pa.Table.from_arrays(columns, schema=pa.schema(_INDEX_COLUMNS))
