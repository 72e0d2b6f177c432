"""The run store, on any fsspec file system. Only this package knows the paths inside a run."""

from workers.store.run_store import RunStore
from workers.store.versions import BlobWriter, DamagedVersion, LostRace, StageStore, VersionGone

__all__ = ["BlobWriter", "DamagedVersion", "LostRace", "RunStore", "StageStore", "VersionGone"]
