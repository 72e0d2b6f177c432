"""Decides which captions are stored with which piece, and runs the tasks that encode them."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from schemas.jobs import WorkerConfig
from schemas.records.prepared import Piece, TextTable
from schemas.records.run import EmbeddingMode, Encoder, digest
from workers.data.preparation.context import PreparationContext, PreviousPreparation
from workers.data.preparation.executor import TaskContext, ordered_map
from workers.data.preparation.keys import encoder_key
from workers.data.preparation.statistics import SourceStatistics, distinct_prompts
from workers.data.shards import CellWriter, ShardReader, write_table
from workers.io.credentials import adopt_credentials
from workers.store.prepared import DamagedData, PreparedStore


def embedding_bytes(encoder: Encoder) -> int:
    return 2 * encoder.max_tokens * encoder.dim


class CaptionGroup(NamedTuple):
    """The captions of one text table. `previous` lists earlier tables that may hold some of their embeddings."""

    captions: list[str]
    previous: Sequence[TextTable]

    def key(self, encoder: Encoder, mode: EmbeddingMode) -> str:
        return digest([encoder_key(encoder), mode, self.captions])


class TextTask(NamedTuple):
    worker_config: WorkerConfig
    encoder: Encoder
    mode: EmbeddingMode
    texts: list[CaptionGroup]
    replace: bool


def encode_texts(task: TextTask, task_context: TaskContext) -> list[TextTable]:
    """Encodes captions and stores each table as soon as it is done, since a task may hold hours of work."""
    adopt_credentials(task.worker_config.credentials)
    store = PreparedStore.of(task.worker_config)
    tables = []
    for texts in task.texts:
        table = _table(texts, task, store, task_context)
        tables.append(store.add_result(texts.key(task.encoder, task.mode), table, replace=task.replace))
    return tables


def _table(texts: CaptionGroup, task: TextTask, store: PreparedStore, task_context: TaskContext) -> TextTable:
    import torch

    from workers.encoders import open_text_encoder
    from workers.encoders.base import TextEncoder

    key = encoder_key(task.encoder)
    if key not in task_context.kept:
        task_context.kept[key] = open_text_encoder(task.encoder, torch.device(task_context.device))
    model: TextEncoder = task_context.kept[key]
    truncated = sum(model.are_truncated(texts.captions))
    if task.mode == "computed":
        return TextTable(encoder=key, captions=None, embeddings=[], truncated=truncated)

    known = _reusable_embeddings(texts, key, ShardReader(store))
    new = [caption for caption in texts.captions if caption not in known]
    fresh = (row.tobytes() for batch in model.batches(new) for row in batch.half().numpy())
    writer = CellWriter(store, embedding_bytes(task.encoder))
    for caption in texts.captions:
        task_context.check()
        writer.add(known.get(caption) or next(fresh))
    captions = write_table(store, pa.table({"caption": pa.array(texts.captions, pa.string())}))
    return TextTable(encoder=key, captions=captions, embeddings=writer.finish(), truncated=truncated)


def _reusable_embeddings(texts: CaptionGroup, key: str, reader: ShardReader) -> dict[str, bytes]:
    wanted = set(texts.captions)
    known: dict[str, bytes] = {}
    for table in texts.previous:
        if table.encoder != key or not table.captions:
            continue
        with contextlib.suppress(DamagedData):
            captions = reader.table(table.captions)["caption"].to_pylist()
            if not wanted.isdisjoint(captions):
                cells = (cell for shard in table.embeddings for cell in reader.cells(shard))
                known |= {caption: cell for caption, cell in zip(captions, cells, strict=True) if caption in wanted}
    return known


_MAX_COMMON = 65_536
_COMMON_PER_TABLE = 1024


@dataclass
class PartState:
    stats: SourceStatistics
    previous: PreviousPreparation
    pieces: list[Piece] = field(default_factory=list)
    captions_digest: str = ""


class CaptionPlan:
    """Decides where captions are stored: with their piece's images, or only once if many pieces share them."""

    def __init__(self, parts: Sequence[PartState], encoder: Encoder) -> None:
        self._parts = [part for part in parts if not part.stats.scan.rules.source.embeddings]
        self._encoder = encoder
        hashes = [array for part in self._parts for array in part.stats.caption_hashes]
        distinct, pieces = np.unique(np.concatenate([np.empty(0, np.int64), *hashes]), return_counts=True)
        is_common = pieces > (max(np.sort(pieces)[-_MAX_COMMON - 1], 1) if len(pieces) > _MAX_COMMON else 1)
        self._common = set(distinct[is_common].tolist())
        self.distinct = len(distinct)
        self._rows = len(self._common) + int(pieces[~is_common].sum())
        self.bytes = self._rows * embedding_bytes(encoder)

    def encode(self, mode: EmbeddingMode, context: PreparationContext) -> list[TextTable]:
        """Adds a text table to each piece, and returns the tables of the common captions."""
        executor, per_call = context.executors.for_networks(self._rows)
        done = 0
        common = {""}

        def tick() -> None:
            context.report("captions", min(done, self._rows), self._rows)

        def tables_for(bundle: list[CaptionGroup]) -> list[tuple[CaptionGroup, TextTable | None]]:
            found = [context.result(t.key(self._encoder, mode), TextTable) if t.captions else None for t in bundle]
            if missing := [i for i, texts in enumerate(bundle) if texts.captions and not found[i]]:
                groups = [bundle[i] for i in missing]
                task = TextTask(context.worker_config, self._encoder, mode, groups, context.repair)
                for i, table in zip(missing, executor.call(encode_texts, task), strict=True):
                    found[i] = table
            return list(zip(bundle, found, strict=True))

        def encoded(groups: Iterable[CaptionGroup]) -> Iterator[TextTable | None]:
            nonlocal done
            for results in ordered_map(tables_for, _bundles(groups, per_call), executor.size, tick):
                for texts, table in results:
                    done += len(texts.captions)
                    yield table

        with contextlib.closing(executor):
            own = iter(list(encoded(self._own_texts(common, context))))
            for part in self._parts:
                part.pieces = [_with_table(piece, next(own)) for piece in part.pieces]
            ordered = sorted(common)
            previous = self._parts[0].previous.common_text if self._parts else []
            starts = range(0, len(ordered), _COMMON_PER_TABLE)
            tables = encoded(CaptionGroup(ordered[i : i + _COMMON_PER_TABLE], previous) for i in starts)
            return list(filter(None, tables))

    def _own_texts(self, common: set[str], context: PreparationContext) -> Iterator[CaptionGroup]:
        """Yields each piece's own captions, and adds the common ones to `common`."""
        reader = ShardReader(context.store)
        for part in self._parts:
            indexes = ordered_map(lambda piece: reader.table(piece.index), part.pieces)
            for piece, index in zip(part.pieces, indexes, strict=True):
                prompts = distinct_prompts(index, self._encoder)
                common.update(prompt for prompt in prompts if hash(prompt) in self._common)
                previous = [t for old in part.previous.between(piece.first, piece.last) for t in old.text_tables]
                yield CaptionGroup([prompt for prompt in prompts if prompt not in common], previous)


def _with_table(piece: Piece, table: TextTable | None) -> Piece:
    if table is None:
        return piece
    return piece.model_copy(update={"more_text": [*piece.more_text, table]} if piece.text else {"text": table})


def _bundles(texts: Iterable[CaptionGroup], min_captions: int) -> Iterator[list[CaptionGroup]]:
    bundle: list[CaptionGroup] = []
    count = 0
    for item in texts:
        bundle.append(item)
        if (count := count + len(item.captions)) >= min_captions:
            yield bundle
            bundle, count = [], 0
    if bundle:
        yield bundle
