"""The task that encodes captions."""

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
    captions: list[str]
    donors: Sequence[TextTable]
    """Earlier tables that may hold some of them."""

    def key(self, encoder: Encoder, mode: EmbeddingMode) -> str:
        return digest([encoder_key(encoder), mode, self.captions])


class TextTask(NamedTuple):
    worker_config: WorkerConfig
    encoder: Encoder
    mode: EmbeddingMode
    texts: list[Texts]
    replace: bool


def encode_texts(task: TextTask, task_context: TaskContext) -> list[TextTable]:
    """Records each table as it goes, since a task may hold hours of work."""
    adopt_credentials(task.worker_config.credentials)
    store = PreparedStore.of(task.worker_config)
    return [
        store.add_result(
            texts.key(task.encoder, task.mode), _table(texts, task, store, task_context), replace=task.replace
        )
        for texts in task.texts
    ]


def _table(texts: Texts, task: TextTask, store: PreparedStore, task_context: TaskContext) -> TextTable:
    import torch

    from workers.encoders.t5 import TextEncoder

    if "encoder" not in task_context.kept:
        task_context.kept["encoder"] = TextEncoder(task.encoder, torch.device(task_context.device))
    model: TextEncoder = task_context.kept["encoder"]
    key, truncated = encoder_key(task.encoder), sum(model.are_truncated(texts.captions))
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
    wanted, known = set(texts.captions), dict[str, bytes]()
    for donor in texts.donors:
        with contextlib.suppress(DamagedData):
            captions = (
                reader.table(donor.captions)["caption"].to_pylist() if donor.encoder == key and donor.captions else []
            )
            if not wanted.isdisjoint(captions):
                cells = (cell for shard in donor.embeddings for cell in reader.cells(shard))
                known |= {caption: cell for caption, cell in zip(captions, cells, strict=True) if caption in wanted}
    return known
