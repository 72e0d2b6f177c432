"""The task that turns one unit of a source into pieces."""

import contextlib
import functools
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from schemas.errors import UsageError
from schemas.jobs import WorkerConfig
from schemas.records.prepared import CellShard, Piece, Pieces, Skipped
from schemas.records.run import Encoder, digest
from workers.data.images import content_of, read_image, square
from workers.data.limits import Unusable
from workers.data.pixels import encode_pixels
from workers.data.precomputed_embeddings import fitted_embeddings
from workers.data.preparation.executor import TaskContext
from workers.data.preparation.index import ImageFacts, IndexWriter, skipped_table
from workers.data.preparation.keys import READING, describe_source, describe_unit
from workers.data.shards import CellWriter, ShardReader, write_table
from workers.data.sources.entries import Unit
from workers.data.sources.examples import Example, Rules, UnitReader
from workers.data.sources.reader import Reader
from workers.io.credentials import adopt_credentials
from workers.store.prepared import DamagedData, PreparedStore

_MAX_ROWS = 2048


@dataclass(frozen=True)
class Recipe:
    """How every unit of a source is prepared."""

    worker_config: WorkerConfig
    rules: Rules
    sizes: dict[int, int]
    channels: int
    encoder: Encoder | None
    lone_archive: str = ""
    """The path of an archive whose name the names of its members leave out."""

    @functools.cached_property
    def pixels_key(self) -> str:
        source = self.rules.source
        # Names, sizes and times alone could be the same in two folders.
        place = [self.rules.root, source.images, source.image_column, self.lone_archive]
        return digest([READING, place, self.channels, source.background, source.value_range])[:12]

    def key(self, unit: Unit) -> str:
        rules, own = self.rules, self.rules.source.embeddings and self.encoder
        source = describe_source(rules.source)
        source = {key: value for key, value in source.items() if key not in ("path", "max_unusable", "split_by")}
        reading: list[Any] = [source, rules.captioned, rules.splits, rules.train_classes]
        reading += ["only test"] * rules.only_test
        shape = own and [bool(own.source), own.dim, own.max_tokens]
        return digest([self.pixels_key, reading, sorted(self.sizes.items()), shape, describe_unit(unit)])


class PieceTask(NamedTuple):
    recipe: Recipe
    unit: Unit
    donors: Sequence[Piece]
    """Earlier pieces that may hold some of its images."""


class Decoded(NamedTuple):
    example: Example
    image: Image.Image | None
    facts: ImageFacts | None
    """Both are None if the image was not wanted."""
    embeddings: Sequence[Any]
    truncated: bool


class InTestSplit(NamedTuple):
    """An image that is only decoded so that no copy of it is trained on."""

    content: int
    """Negative if it was not decoded."""


def decode_unit(
    recipe: Recipe, unit: Unit, task_context: TaskContext, wants_image: Callable[[str], bool] = lambda _: True
) -> Generator[Decoded | Skipped | InTestSplit]:
    adopt_credentials(recipe.worker_config.credentials)
    try:
        with Reader(recipe.worker_config, unit.carried) as reader:
            for found in UnitReader(recipe.rules, reader, wants_image).examples(unit):
                task_context.check()
                yield found if isinstance(found, Skipped) else _decoded(found, recipe, wanted=wants_image(found.stamp))
    except FileNotFoundError as error:
        raise UsageError(
            f"data.path: {error.filename or error} was listed, and is now not found. Leave the data as they are while "
            "they are prepared, and mount them on every node. The same command continues."
        ) from None


def _decoded(example: Example, recipe: Recipe, *, wanted: bool) -> Decoded | Skipped | InTestSplit:
    if example.split == "test":
        with contextlib.suppress(Unusable):
            if example.image and not recipe.rules.only_test:
                return InTestSplit(content_of(example.image))
        return InTestSplit(-1)
    embeddings: Any = ()
    truncated = False
    try:
        if example.embeddings is not None and recipe.encoder:
            embeddings, truncated = fitted_embeddings(example.embeddings, recipe.encoder, example.source)
        if not wanted:
            return Decoded(example, None, None, embeddings, truncated)
        picture = read_image(example.image or b"", recipe.channels, recipe.rules.source, example.source)
    except Unusable as error:
        return Skipped(source=example.source, reason=str(error))
    return Decoded(example, picture.image, ImageFacts.of(picture), embeddings, truncated)


def prepare_unit(task: PieceTask, task_context: TaskContext) -> Pieces:
    recipe = task.recipe
    adopt_credentials(recipe.worker_config.credentials)
    store = PreparedStore.of(recipe.worker_config)
    with contextlib.suppress(DamagedData):
        return _prepare(task, store, _Donors(task.donors, recipe, store), task_context)
    return _prepare(task, store, _Donors((), recipe, store), task_context)


def _prepare(task: PieceTask, store: PreparedStore, donors: "_Donors", task_context: TaskContext) -> Pieces:
    recipe, pieces, decoded = task.recipe, [], 0
    writer = _PieceWriter(store, recipe)
    for found in decode_unit(recipe, task.unit, task_context, donors.lack):
        if not isinstance(found, Decoded):
            writer.leave_out(found)
            continue
        if len(writer.index) == _MAX_ROWS:
            pieces.append(writer.finish(task.unit))
            writer = _PieceWriter(store, recipe)
        if found.image is None or found.facts is None:
            writer.add(found, *donors.take(found.example.stamp))
        else:
            cells = {size: cell_of(found.image, size, least) for size, least in recipe.sizes.items()}
            writer.add(found, found.facts, cells)
            decoded += 1
    return Pieces(pieces=[*pieces, writer.finish(task.unit)], decoded=decoded)


def cell_of(image: Image.Image, size: int, least: int) -> bytes:
    if min(image.size) < least:
        return b""
    return encode_pixels(np.frombuffer(square(image, size).tobytes(), np.uint8).reshape(size, size, -1))


class _PieceWriter:
    def __init__(self, store: PreparedStore, recipe: Recipe) -> None:
        self._store, self._recipe = store, recipe
        self.index = IndexWriter()
        self._images = {size: CellWriter(store, size * size * recipe.channels) for size in recipe.sizes}
        self._embeddings = CellWriter(
            store, 2 * recipe.encoder.dim * recipe.encoder.max_tokens if recipe.encoder else 1
        )
        self._skipped: list[Skipped] = []
        self._test: list[int] = []

    def leave_out(self, found: Skipped | InTestSplit) -> None:
        if isinstance(found, Skipped):
            self._skipped.append(found)
        else:
            self._test.append(found.content)

    def add(self, found: Decoded, facts: ImageFacts, cells: dict[int, bytes]) -> None:
        stamp = f"{self._recipe.pixels_key}:{found.example.stamp}"
        self.index.add(found.example, facts, len(found.embeddings), truncated=found.truncated, stamp=stamp)
        for side, cell in cells.items():
            self._images[side].add(cell)
        for embedding in found.embeddings:
            self._embeddings.add(embedding.tobytes())

    def finish(self, unit: Unit) -> Piece:
        return Piece(
            first=unit.first,
            last=unit.last,
            index=write_table(self._store, self.index.table()),
            images={size: writer.finish() for size, writer in self._images.items()},
            wanted_from=self._recipe.sizes,
            own_embeddings=self._embeddings.finish(),
            skipped=write_table(self._store, skipped_table(self._skipped)) if self._skipped else None,
            test_contents=self._test,
        )


class _Donors:
    """The pixels of unchanged images, which are copied instead of decoded again."""

    def __init__(self, pieces: Sequence[Piece], recipe: Recipe, store: PreparedStore) -> None:
        reader, self._sizes, prefix = ShardReader(store), recipe.sizes, f"{recipe.pixels_key}:"
        self._cells: Callable[[CellShard], list[bytes]] = functools.lru_cache(2 * len(recipe.sizes))(reader.cells)
        self._places: dict[str, tuple[Piece, int, ImageFacts]] = {}
        for piece in (piece for piece in pieces if piece.images.keys() >= recipe.sizes.keys()):
            for row, line in enumerate(reader.table(piece.index).drop_columns(["captions", "columns"]).to_pylist()):
                if not line["stamp"].startswith(prefix):
                    break
                facts = ImageFacts(line["content"], line["width"], line["height"])
                side = facts.shorter_side
                if all(piece.wanted_from[size] <= side or least > side for size, least in self._sizes.items()):
                    self._places[line["stamp"].removeprefix(prefix)] = (piece, row, facts)

    def lack(self, stamp: str) -> bool:
        return stamp not in self._places

    def take(self, stamp: str) -> tuple[ImageFacts, dict[int, bytes]]:
        piece, row, facts = self._places[stamp]
        cells = {}
        for side, least in self._sizes.items():
            number, offset = divmod(row, piece.images[side][0].rows)
            cells[side] = self._cells(piece.images[side][number])[offset] if facts.shorter_side >= least else b""
        return facts, cells
