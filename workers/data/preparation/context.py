"""What the steps of one preparation share."""

from dataclasses import dataclass
from typing import TypeVar

from schemas.jobs import WorkerConfig
from schemas.records.prepared import Pieces, TextTable
from workers.data.preparation.executor import ExecutorFactory, Report
from workers.store.prepared import DamagedData, PreparedStore

Result = TypeVar("Result", Pieces, TextTable)


@dataclass(frozen=True)
class PreparationContext:
    worker_config: WorkerConfig
    store: PreparedStore
    executors: ExecutorFactory
    report: Report
    repair: bool
    """Whether earlier results are read and checked before they are trusted."""

    def result(self, key: str, kind: type[Result]) -> Result | None:
        found = self.store.result(key, kind)
        try:
            for shard in found.shards() if found and self.repair else ():
                self.store.read_shard(shard)
        except DamagedData:
            return None
        return found
