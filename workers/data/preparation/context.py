"""Holds what the steps of a preparation share, and finds the results of earlier preparations to reuse."""

from dataclasses import dataclass
from typing import TypeVar

from schemas.jobs import WorkerConfig
from schemas.records.prepared import Pieces, TextTable
from workers.data.preparation.executor import ExecutorFactory, Report
from workers.store.prepared import DamagedData, PreparedStore

Result = TypeVar("Result", Pieces, TextTable)


@dataclass(frozen=True)
class PreparationContext:
    """What all steps of one preparation need. With `repair`, stored results are verified before they are reused."""

    worker_config: WorkerConfig
    store: PreparedStore
    executors: ExecutorFactory
    report: Report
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
