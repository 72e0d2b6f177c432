"""Decides which captions are stored with which piece, and runs the tasks that encode them."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from schemas.jobs import WorkerConfig
from schemas.records.prepared import TextTable
from schemas.records.run import EmbeddingMode, Encoder, digest
from workers.data.preparation.executor import TaskContext
from workers.data.preparation.keys import PREPARATION
from workers.data.shards import CellWriter, ShardReader, write_table
from workers.io.credentials import adopt_credentials
from workers.store.prepared import DamagedData, PreparedStore


def encoder_key(encoder: Encoder) -> str:
    return digest([PREPARATION, *encoder.identity])


def embedding_bytes(encoder: Encoder) -> int:
    return 2 * encoder.max_tokens * encoder.dim


class Texts(NamedTuple):
    """The captions of one text table. `previous` lists earlier tables that may hold some of their embeddings."""

    captions: list[str]
    donors: Sequence[TextTable]

    def key(self, encoder: Encoder, mode: EmbeddingMode) -> str:
        return digest([encoder_key(encoder), mode, self.captions])


class TextTask(NamedTuple):
    """The arguments of `encode_texts`."""

    worker_config: WorkerConfig
    encoder: Encoder
    mode: EmbeddingMode
    texts: list[Texts]
    replace: bool


def encode_texts(task: TextTask, task_context: TaskContext) -> list[TextTable]:
    """Encodes captions and stores each table as soon as it is done, since a task may hold hours of work."""
    adopt_credentials(task.worker_config.credentials)
    store = PreparedStore.of(task.worker_config)
    tables = ((texts, _table(texts, task, store, task_context)) for texts in task.texts)
    return [
        store.add_result(texts.key(task.encoder, task.mode), table, replace=task.replace) for texts, table in tables
    ]


def _table(texts: Texts, task: TextTask, store: PreparedStore, task_context: TaskContext) -> TextTable:
    import torch

    from workers.encoders.t5 import TextEncoder

    if "encoder" not in task_context.kept:
        task_context.kept["encoder"] = TextEncoder(task.encoder, torch.device(task_context.device))
    model: TextEncoder = task_context.kept["encoder"]
    key = encoder_key(task.encoder)
    truncated = sum(model.are_truncated(texts.captions))
    if task.mode == "computed":
        return TextTable(encoder=key, captions=None, embeddings=[], truncated=truncated)

    known = _donated(texts, key, ShardReader(store))
    new = [caption for caption in texts.captions if caption not in known]
    fresh = (row.tobytes() for batch in model.batches(new) for row in batch.half().numpy())
    writer = CellWriter(store, embedding_bytes(task.encoder))
    for caption in texts.captions:
        task_context.check()
        writer.add(known.get(caption) or next(fresh))
    captions = write_table(store, pa.table({"caption": pa.array(texts.captions, pa.string())}))
    return TextTable(encoder=key, captions=captions, embeddings=writer.finish(), truncated=truncated)


def _donated(texts: Texts, key: str, reader: ShardReader) -> dict[str, bytes]:
    wanted = set(texts.captions)
    known: dict[str, bytes] = {}
    for table in texts.donors:
        if table.encoder != key or not table.captions:
            continue
        with contextlib.suppress(DamagedData):
            captions = reader.table(table.captions)["caption"].to_pylist()
            if not wanted.isdisjoint(captions):
                cells = (cell for shard in table.embeddings for cell in reader.cells(shard))
                known |= {caption: cell for caption, cell in zip(captions, cells, strict=True) if caption in wanted}
    return known
