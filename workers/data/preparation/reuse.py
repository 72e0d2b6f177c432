"""What an earlier preparation made, from which unchanged images and captions are copied."""

import bisect
import contextlib
from collections.abc import Sequence

from schemas.records.prepared import Piece, TextTable
from schemas.records.run import digest
from workers.data.prepared_data import pieces_of
from workers.data.shards import ShardReader
from workers.store.prepared import DamagedData, PreparedStore


def source_key(path: str | None) -> str:
    return digest(["source", path])


class Earlier:
    """The latest preparation of a source, from which unchanged images and captions are copied."""

    def __init__(self, store: PreparedStore, path: str | None) -> None:
        dataset = store.latest(source_key(path))
        self.common_text: Sequence[TextTable] = dataset.common_text if dataset else []
        self._pieces: list[Piece] = []
        if dataset and (part := next((part for part in dataset.parts if part.path == path), None)):
            with contextlib.suppress(DamagedData):
                pieces = (piece for piece in pieces_of(part, ShardReader(store)) if piece.index.rows)
                self._pieces = sorted(pieces, key=lambda piece: piece.last)

    def between(self, first: str, last: str) -> list[Piece]:
        start = bisect.bisect_left(self._pieces, first, key=lambda piece: piece.last)
        end = bisect.bisect_right(self._pieces, last, key=lambda piece: piece.first)
        return self._pieces[start:end]
