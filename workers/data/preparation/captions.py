"""Decides which captions are stored with which piece, and has them encoded."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from schemas.records.prepared import Piece, TextTable
from schemas.records.run import EmbeddingMode, Encoder
from workers.data.preparation.context import PreparationContext
from workers.data.preparation.executor import in_order
from workers.data.preparation.reuse import Earlier
from workers.data.preparation.statistics import SourceStatistics, distinct_prompts
from workers.data.preparation.text import Texts, TextTask, embedding_bytes, encode_texts
from workers.data.shards import ShardReader

_MAX_COMMON = 65_536
_COMMON_IN_A_TABLE = 1024


@dataclass
class PartInWork:
    tally: SourceStatistics
    earlier: Earlier
    pieces: list[Piece]

    @property
    def needs_encoder(self) -> bool:
        return not self.tally.scan.rules.source.embeddings


class CaptionPlan:
    """A caption lies beside its images, where it is fetched with them. One that many pieces share is kept once."""

    def __init__(self, parts: Sequence[PartInWork], encoder: Encoder) -> None:
        self._parts, self._encoder = [part for part in parts if part.needs_encoder], encoder
        hashes = [array for part in self._parts for array in part.tally.caption_hashes]
        distinct, pieces = np.unique(np.concatenate([np.empty(0, np.int64), *hashes]), return_counts=True)
        is_common = pieces > (max(np.sort(pieces)[-_MAX_COMMON - 1], 1) if len(pieces) > _MAX_COMMON else 1)
        self._common = set(distinct[is_common].tolist())
        self.distinct = len(distinct)
        self._rows = len(self._common) + int(pieces[~is_common].sum())
        self.bytes = self._rows * embedding_bytes(encoder)

    def encode(self, mode: EmbeddingMode, shop: PreparationContext) -> list[TextTable]:
        """Gives each piece its table, and returns those of the common captions."""
        executor, per_call = shop.executors.for_text(self._rows)
        done, common = 0, {""}

        def tick() -> None:
            shop.report("captions", min(done, self._rows), self._rows)

        def tables_for(bundle: list[Texts]) -> list[tuple[int, TextTable | None]]:
            found = [
                shop.result(texts.key(self._encoder, mode), TextTable) if texts.captions else None for texts in bundle
            ]
            missing = [texts for texts, table in zip(bundle, found, strict=True) if texts.captions and not table]
            task = TextTask(shop.worker_config, self._encoder, mode, missing, shop.repair)
            made = iter(executor.call(encode_texts, task) if missing else ())
            return [
                (len(t.captions), table or (next(made) if t.captions else None))
                for t, table in zip(bundle, found, strict=True)
            ]

        def encoded(texts: Iterable[Texts]) -> Iterator[TextTable | None]:
            nonlocal done
            for count, table in itertools.chain.from_iterable(
                in_order(tables_for, _bundles(texts, per_call), executor.size, tick)
            ):
                done += count
                yield table

        with contextlib.closing(executor):
            own = iter(list(encoded(self._own_texts(common, shop))))
            for part in self._parts:
                part.pieces = [piece.model_copy(update={"text": next(own)}) for piece in part.pieces]
            ordered, donors = sorted(common), [table for part in self._parts[:1] for table in part.earlier.common_text]
            starts = range(0, len(ordered), _COMMON_IN_A_TABLE)
            return list(filter(None, encoded(Texts(ordered[i : i + _COMMON_IN_A_TABLE], donors) for i in starts)))

    def _own_texts(self, common: set[str], shop: PreparationContext) -> Iterator[Texts]:
        """Adds the common captions that it meets to `common`."""
        reader = ShardReader(shop.store)
        for part in self._parts:
            indexes = in_order(lambda piece: reader.table(piece.index), part.pieces, 1, lambda: None)
            for piece, index in zip(part.pieces, indexes, strict=True):
                prompts = distinct_prompts(index, self._encoder)
                common.update(prompt for prompt in prompts if hash(prompt) in self._common)
                donors = [old.text for old in part.earlier.between(piece.first, piece.last) if old.text]
                yield Texts([prompt for prompt in prompts if prompt not in common], donors)


def _bundles(texts: Iterable[Texts], least: int) -> Iterator[list[Texts]]:
    bundle: list[Texts] = []
    count = 0
    for item in texts:
        bundle.append(item)
        if (count := count + len(item.captions)) >= least:
            yield bundle
            bundle, count = [], 0
    if bundle:
        yield bundle
