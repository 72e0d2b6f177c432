"""Gives random access to the examples of a prepared dataset, local or remote, and verifies its shards."""

import contextlib
import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from schemas.config.shapes import Framing, Shape
from schemas.errors import RunError
from schemas.jobs import WorkerConfig
from schemas.records.prepared import CellShard, Dataset, Part, Piece, Selection, Shard
from schemas.records.run import NO_DATASET
from workers.data.pixels import WHOLE, Pixels, Window, decode_pixels
from workers.data.preparation.executor import ordered_map
from workers.data.shards import ShardReader, floor_power_of_two
from workers.io.page_cache import PageCache
from workers.store.prepared import DamagedData, PreparedStore
from workers.store.verification import Verification

_MAX_CACHED_PIECES = 1024
_MAX_CACHED_EMBEDDINGS = 128
_EMBEDDING_PAGE_BYTES = 2**20
_FACTS = ["columns", "width", "height", "captions"]
_TEXT_COLUMNS = ["captions", "first_embedding", "embeddings"]


def pieces_of(part: Part, reader: ShardReader) -> list[Piece]:
    return [Piece.model_validate_json(record) for record in reader.table(part.pieces)["record"].to_pylist()]


def _embedding(reader: ShardReader, shards: Sequence[CellShard], row: int, *, alone: bool = False) -> bytes:
    """Reads one embedding. Unless `alone` is set, its neighbours are fetched into the cache too."""
    page_rows = 1 if alone else floor_power_of_two(_EMBEDDING_PAGE_BYTES / (shards[0].cell_size or 1))
    return bytes(reader.cell(shards, row, page_rows))


def _columns(line: dict[str, Any]) -> dict[str, Any]:
    """Returns the source's own columns, plus the width, height and caption length that every example has."""
    words = max((len(caption.split()) for caption in line["captions"]), default=0)
    known = {"width": line["width"], "height": line["height"], "caption_words": words}
    return known | dict(json.loads(line["columns"] or "{}"))


class PreparedPart:
    """Reads the examples of one prepared source. Rows are numbered consecutively across its pieces."""

    def __init__(self, part: Part, reader: ShardReader) -> None:
        self._reader = reader
        table = reader.table(part.pieces)
        self._records = table["record"]
        self._counts = np.array(table["rows"].to_pylist(), np.int64)
        self._ends = np.cumsum(self._counts)
        cached = functools.lru_cache(_MAX_CACHED_PIECES)
        self._piece = cached(lambda number: Piece.model_validate_json(self._records[number].as_py()))
        self._text = cached(lambda number: reader.table(self._piece(number).index).select(_TEXT_COLUMNS))
        self._encoded = cached(self._encoded_captions)
        self._facts = cached(lambda number: reader.table(self._piece(number).index).select(_FACTS))
        self._buckets = functools.cache(lambda name: reader.table(part.buckets[name])["numbers"][0].as_py())
        self.count = int(self._counts.sum())

    def _locate(self, row: int) -> tuple[int, int]:
        number = int(self._ends.searchsorted(row, "right"))
        return number, row - int(self._ends[number] - self._counts[number])

    def rows(self, selection: Selection) -> NDArray[np.intp]:
        bits = np.frombuffer(self._reader.table(selection.mask)["bits"][0].as_py(), np.uint8)
        return np.flatnonzero(np.unpackbits(bits))

    def block_sizes(self, rows: NDArray[np.intp], block_rows: int) -> NDArray[np.int64]:
        """Returns how many of these rows each block holds. No block spans two pieces."""
        starts = [np.arange(end - count, end, block_rows) for end, count in zip(self._ends, self._counts, strict=True)]
        return np.diff(rows.searchsorted(np.concatenate(starts)), append=len(rows))

    def example(self, row: int) -> dict[str, Any]:
        """Returns the example's row of the index, with the source's other columns under `columns`."""
        number, offset = self._locate(row)
        (line,) = self._reader.table(self._piece(number).index).slice(offset, 1).to_pylist()
        return dict(line, columns=json.loads(line["columns"] or "{}"))

    def columns(self, row: int) -> dict[str, Any]:
        number, offset = self._locate(row)
        return _columns(self._facts(number).slice(offset, 1).to_pylist()[0])

    def all_columns(self) -> Iterator[dict[str, Any]]:
        for number in range(len(self._counts)):
            yield from map(_columns, self._facts(number).to_pylist())

    def bucket(self, row: int, framing: Framing) -> int:
        return int(self._buckets(framing.name)[row]) if len(framing.shapes) > 1 else 0

    def shape(self, row: int, framing: Framing) -> Shape:
        return framing.shapes[self.bucket(row, framing)]

    def pixels(self, row: int, framing: Framing, channels: int, page_rows: int, window: Window = WHOLE) -> Pixels:
        number, offset = self._locate(row)
        cell = self._reader.cell(self._piece(number).images[framing.name], offset, page_rows)
        return decode_pixels(cell, self.shape(row, framing), channels, window)

    def latents(self, row: int, name: str, page_rows: int) -> NDArray[np.float16]:
        """Returns the means and the standard deviations, flattened."""
        number, offset = self._locate(row)
        return np.frombuffer(self._reader.cell(self._piece(number).latents[name], offset, page_rows), np.float16)

    def captions(self, row: int) -> list[str]:
        number, offset = self._locate(row)
        return list(self._text(number)["captions"][offset].as_py())

    def own_embedding(self, row: int, draw: int, *, alone: bool) -> bytes | None:
        number, offset = self._locate(row)
        first, count = (self._text(number)[name][offset].as_py() for name in ("first_embedding", "embeddings"))
        shards = self._piece(number).own_embeddings
        return _embedding(self._reader, shards, first + draw % count, alone=alone) if count else None

    def _encoded_captions(self, number: int, encoder: str) -> tuple[pa.ChunkedArray, list[CellShard]]:
        text = next((table for table in self._piece(number).text_tables if table.encoder == encoder), None)
        if text is None or text.captions is None:
            raise RunError("its captions have no embeddings. `cascade prepare CONFIG --repair` makes them.")
        return self._reader.table(text.captions)["caption"], text.embeddings

    def embedding(self, row: int, prompt: str, encoder: str, *, alone: bool) -> bytes:
        """Returns the embedding of one of this row's captions, which must not be in `Dataset.common_text`."""
        captions, shards = self._encoded(self._locate(row)[0], encoder)
        return _embedding(self._reader, shards, captions.index(prompt).as_py(), alone=alone)


class PreparedData:
    """An open prepared dataset. Reads from a remote store go through a cache on the local disk."""

    def __init__(
        self, store: PreparedStore, dataset: Dataset, worker_config: WorkerConfig, *, may_write: bool = False
    ) -> None:
        self.store = store
        self.dataset = dataset
        self.may_write = may_write
        self.cache = None if store.is_local else PageCache(worker_config.cache, worker_config.cache_size)
        self._reader = reader = ShardReader(store, self.cache)
        self.part = functools.cache(lambda number: PreparedPart(dataset.parts[number], reader))
        self.common_embedding = functools.lru_cache(_MAX_CACHED_EMBEDDINGS)(self._read_common)

    @functools.cached_property
    def _common(self) -> dict[tuple[str, str], tuple[list[CellShard], int]]:
        return {
            (caption, table.encoder): (table.embeddings, row)
            for table in self.dataset.common_text
            if table.captions
            for row, caption in enumerate(self._reader.table(table.captions)["caption"].to_pylist())
        }

    def _read_common(self, prompt: str, encoder: str) -> bytes | None:
        """`encoder` is an `encoder_key`."""
        place = self._common.get((prompt, encoder))
        return _embedding(self._reader, *place) if place else None


def verify_data(store: PreparedStore, dataset_id: str, result: Verification) -> None:
    if dataset_id == NO_DATASET:
        return
    dataset = store.dataset(dataset_id)
    if dataset is None:
        result.problems.append("the manifest of the prepared data is missing or damaged")
        return
    shards = {shard.sha256: shard for shard in dataset.own_shards()}
    for part in dataset.parts:
        with contextlib.suppress(DamagedData):  # reported below
            pieces = pieces_of(part, ShardReader(store))
            shards |= {shard.sha256: shard for piece in pieces for shard in piece.shards()}

    def problem(shard: Shard) -> str | None:
        try:
            store.read_shard(shard)
        except DamagedData as damage:
            return str(damage)
        return None

    problems = list(filter(None, ordered_map(problem, shards.values())))
    result.problems += problems
    result.files += len(shards) - len(problems)
