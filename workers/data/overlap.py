"""Detects whether two prepared datasets share images, whatever their paths and file names."""

import hashlib
from collections.abc import Iterator

from schemas.records.prepared import Dataset
from workers.data.prepared_data import pieces_of
from workers.data.shards import ShardReader
from workers.runtime.keyed_random import permutation
from workers.store.prepared import PreparedStore

_MAX_COMPARED = 20_000
# Unrelated sets can share a few images, such as a blank one.
_MIN_SHARE = 0.05


class StageImages:
    """The images of the sources that a stage trains on."""

    def __init__(self, store: PreparedStore, dataset: Dataset, stage: str) -> None:
        self._reader = ShardReader(store)
        parts = dict.fromkeys(chosen.part for chosen in dataset.training[stage])
        self._pieces = [piece for part in parts for piece in pieces_of(dataset.parts[part], self._reader)]
        self._count = sum(piece.index.rows for piece in self._pieces)
        self._sizes = set.intersection(*(set(piece.images) for piece in self._pieces))

    def overlap(self, other: "StageImages") -> bool:
        """Returns whether a substantial share of the smaller set is also in the larger one."""
        if not (sizes := self._sizes & other._sizes):
            return True  # without a common size, nothing can be compared or refused
        size = min(sizes, key=lambda name: (len(name), name))
        if self._shards(size) & other._shards(size):  # a shard is named by its contents
            return True
        ours = list(self._fingerprints(size))
        theirs = list(other._fingerprints(size))
        known = {mark for marks in ours for mark in marks}
        shared = sum(not known.isdisjoint(marks) for marks in theirs)
        if_contained = len(ours) * len(theirs) / max(self._count, other._count)
        return shared >= _MIN_SHARE * if_contained

    def _shards(self, size: str) -> set[str]:
        return {shard.sha256 for piece in self._pieces for shard in piece.images[size] if shard.rows > 1}

    def _fingerprints(self, size: str) -> Iterator[tuple[str, str]]:
        """Yields each image's pixel hash, which survives a move, and file stamp, which survives a new background."""
        count = 0
        for number in permutation(len(self._pieces), "overlap", self._count):
            piece = self._pieces[number]
            stamps = self._reader.table(piece.index)["stamp"].to_pylist()
            cells = (cell for shard in piece.images[size] for cell in self._reader.cells(shard))
            for stamp, cell in zip(stamps, cells, strict=True):
                yield hashlib.sha256(cell).hexdigest() if cell else stamp, stamp.partition(":")[2]
            if (count := count + piece.index.rows) >= _MAX_COMPARED:
                return
