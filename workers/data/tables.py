"""Tables kept as Arrow shards in the store, and the encoding of pixels in them."""

import bisect
import io
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import Image

from schemas.records import Shard
from workers.store.prepared import PreparedStore

_SHARD_BYTES = 64 * 2**20
_LARGEST_RAW_SIZE = 128

INDEX = pa.schema(
    [
        ("source", pa.string()),
        ("captions", pa.list_(pa.string())),
        ("embedding_rows", pa.list_(pa.int64())),
        ("held_out", pa.bool_()),
        ("width", pa.int32()),
        ("height", pa.int32()),
    ]
)
BYTES = pa.schema([("data", pa.large_binary())])


def encode_pixels(image: Image.Image) -> bytes:
    """Small images stay raw, for speed; large ones are compressed without loss."""
    if image.width <= _LARGEST_RAW_SIZE:
        return image.tobytes()
    buffer = io.BytesIO()
    Image.fromarray(np.asarray(image)).save(buffer, "PNG", compress_level=1)  # the copy drops metadata
    return buffer.getvalue()


def decode_pixels(data: bytes, size: int) -> NDArray[np.uint8]:
    """Height, width, channels."""
    if size <= _LARGEST_RAW_SIZE:
        return np.frombuffer(data, np.uint8).reshape(size, size, -1)
    return np.asarray(Image.open(io.BytesIO(data), formats=["PNG"])).reshape(size, size, -1)


class TableWriter:
    def __init__(self, store: PreparedStore, schema: pa.Schema) -> None:
        self._store = store
        self._schema = schema
        self._rows: list[dict[str, Any]] = []
        self._bytes = 0
        self._shards: list[Shard] = []

    def add(self, **row: Any) -> None:
        self._rows.append(row)
        self._bytes += len(row.get("data", b"")) + 256
        if self._bytes >= _SHARD_BYTES:
            self._flush()

    def finish(self) -> list[Shard]:
        if self._rows:
            self._flush()
        return self._shards

    def _flush(self) -> None:
        sink = io.BytesIO()
        with pa.ipc.new_file(sink, self._schema) as writer:
            writer.write_table(pa.Table.from_pylist(self._rows, self._schema))
        self._shards.append(self._store.add_shard(sink.getvalue(), len(self._rows)))
        self._rows, self._bytes = [], 0


class TableReader:
    """Random access to rows. A shard is fetched and memory-mapped when it is first needed."""

    def __init__(self, store: PreparedStore, shards: Sequence[Shard], scratch: Path) -> None:
        self._store = store
        self._shards = shards
        self._scratch = scratch
        self._starts = [0, *itertools.accumulate(shard.rows for shard in shards)]
        self._opened: dict[int, pa.Table] = {}

    def _shard(self, number: int) -> pa.Table:
        if number not in self._opened:
            path = self._store.fetch_shard(self._shards[number], self._scratch)
            with pa.memory_map(str(path)) as mapped:  # the table keeps the mapping, without a descriptor
                self._opened[number] = pa.ipc.open_file(mapped).read_all()
        return self._opened[number]

    def cell(self, row: int, column: str = "data") -> Any:
        number = bisect.bisect_right(self._starts, row) - 1
        return self._shard(number)[column][row - self._starts[number]].as_py()

    def column(self, name: str) -> NDArray[Any]:
        return np.concatenate([self._shard(n)[name].to_numpy() for n in range(len(self._shards))])
