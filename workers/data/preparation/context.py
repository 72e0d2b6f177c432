"""Holds what the steps of a preparation share, and finds the results of earlier preparations to reuse."""

import bisect
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from schemas.jobs import WorkerConfig
from schemas.records.prepared import LatentShards, Piece, Pieces, TextTable
from schemas.records.run import digest
from workers.data.preparation.executor import ExecutorFactory, ProgressCallback
from workers.data.prepared_data import pieces_of
from workers.data.shards import ShardReader
from workers.store.prepared import DamagedData, PreparedStore

Result = TypeVar("Result", Pieces, TextTable, LatentShards)


@dataclass(frozen=True)
class PreparationContext:
    """The shared state of one preparation. With `repair`, stored results are verified before they are reused."""

    worker_config: WorkerConfig
    store: PreparedStore
    executors: ExecutorFactory
    report: ProgressCallback
    repair: bool

    def result(self, key: str, kind: type[Result]) -> Result | None:
        """Returns the stored result of an earlier task, or None if the task must be run."""
        found = self.store.result(key, kind)
        if found and self.repair:
            try:
                for shard in found.shards():
                    self.store.read_shard(shard)
            except DamagedData:
                return None
        return found


def source_key(path: str | None) -> str:
    return digest(["source", path])


class PreviousPreparation:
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
