"""Reads and writes a run's store, on any fsspec file system. Only this package knows the paths inside a run."""

from workers.io.object_store import BlobWriter
from workers.store.run_store import RunStore
from workers.store.versions import CommitConflict, DamagedVersion, StageStore

__all__ = ["BlobWriter", "CommitConflict", "DamagedVersion", "RunStore", "StageStore"]
