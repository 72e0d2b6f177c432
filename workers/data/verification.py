"""Verifies prepared data against their checksums."""

import contextlib

from schemas.records.prepared import Shard
from schemas.records.run import NO_DATASET
from workers.data.preparation.executor import in_order
from workers.data.prepared_data import pieces_of
from workers.data.shards import ShardReader
from workers.store.prepared import DamagedData, PreparedStore
from workers.store.verification import Verification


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

    problems = list(filter(None, in_order(problem, shards.values())))
    result.problems += problems
    result.files += len(shards) - len(problems)
