"""Stores prepared data, in a run or in a place that runs share. Shards are named by the hash of their contents."""

import contextlib
import hashlib
from typing import TypeVar

from schemas.errors import RunError, UsageError
from schemas.jobs import WorkerConfig
from schemas.records.prepared import Dataset, Shard
from schemas.records.run import Hex, Record
from workers.io.object_store import Files
from workers.io.open import open_files
from workers.io.retry import PREPARED_PLACE

R = TypeVar("R", bound=Record)

PREPARED_MARKER = ".cascade-prepared"
_FOLDERS = {"sets", "shards", "results", "latest", "prompts", "features", ".DS_Store"}


class DamagedData(RunError):
    """A shard of prepared data is missing or altered."""


class _LatestDataset(Record):
    dataset: Hex


class PreparedStore:
    """Reads and writes `data/`. The first record under a key stays, so concurrent commands train on the same bytes."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self.location = files.location("data")
        self.is_local = files.is_local

    @classmethod
    def of(cls, worker_config: WorkerConfig) -> "PreparedStore":
        if url := worker_config.prepared:
            return cls(open_files(url, worker_config.data_options_for(url), worker_config.retry_for, PREPARED_PLACE))
        return cls(open_files(worker_config.store, worker_config.storage_options, worker_config.retry_for))

    def mark(self) -> None:
        """Marks a shared place, so that it is not read as part of the source folder that it lies in."""
        try:
            if not self.is_marked() and (foreign := set(self._files.names("data")) - _FOLDERS):
                raise UsageError(
                    f"data.prepared: {self.location} holds {min(foreign)}, which is not prepared data. "
                    "Give a new or empty folder."
                )
            self._files.write(PREPARED_MARKER, b"")
        except (FileNotFoundError, FileExistsError, NotADirectoryError):
            raise UsageError(
                f"data.prepared: {self._files.location()} is a file, or its bucket does not exist. Give a folder."
            ) from None

    def is_marked(self) -> bool:
        with contextlib.suppress(NotADirectoryError):
            return self._files.read(PREPARED_MARKER) is not None
        return False

    def holds(self, dataset_id: str) -> bool:
        """Returns False if there is no sign that these data were ever here, as on another user's machine."""
        return self.is_marked() or self.dataset(dataset_id) is not None

    def add_shard(self, data: bytes, rows: int) -> Shard:
        shard = Shard(sha256=hashlib.sha256(data).hexdigest(), rows=rows, size=len(data))
        self._files.write(_shard_path(shard), data)
        return shard

    def read_shard(self, shard: Shard) -> bytes:
        data = self._files.read(_shard_path(shard))
        if data is None or hashlib.sha256(data).hexdigest() != shard.sha256:
            raise self.damage(shard)
        return data

    def read_range(self, shard: Shard, start: int, end: int) -> bytes:
        """Returns a range of the shard's bytes. Only their length is checked here."""
        data = self._files.read_range(_shard_path(shard), start, end)
        if data is None or len(data) != end - start:
            raise self.damage(shard)
        return data

    def damage(self, shard: Shard) -> DamagedData:
        return DamagedData(
            f"The prepared data are damaged: {self._files.location(_shard_path(shard))} is missing or altered. "
            "`cascade prepare CONFIG --repair` makes it again."
        )

    def result(self, key: str, kind: type[R]) -> R | None:
        """Returns the result of an earlier task with the same inputs, if there is one."""
        return self._files.read_record(f"data/results/{key}.json", kind)

    def add_result(self, key: str, result: R, *, replace: bool) -> R:
        return self._files.add_record(f"data/results/{key}.json", result, replace=replace)

    def count_results(self) -> int:
        return len(self._files.names("data/results"))

    def dataset(self, dataset_id: str) -> Dataset | None:
        return self._files.read_record(f"data/sets/{dataset_id}.json", Dataset)

    def commit(self, dataset: Dataset, *, replace: bool) -> Dataset:
        return self._files.add_record(f"data/sets/{dataset.id}.json", dataset, replace=replace)

    def adopt(self, dataset: Dataset, place: "PreparedStore") -> None:
        """Copies from a shared place what previews and samples need, so that a run opens without it."""
        for shard in dataset.example_embeddings:
            self.add_shard(place.read_shard(shard), shard.rows)
        self.commit(dataset, replace=True)

    def latest(self, key: str) -> Dataset | None:
        """Returns the dataset last recorded under the key. It is only a hint, on which no result depends."""
        hint = self._files.read_record(f"data/latest/{key}.json", _LatestDataset)
        return self.dataset(hint.dataset) if hint else None

    def record_latest(self, key: str, dataset: Dataset) -> None:
        self._files.add_record(f"data/latest/{key}.json", _LatestDataset(dataset=dataset.id), replace=True)

    def prompt_embeddings(self, key: str) -> bytes | None:
        return self._files.read(f"data/prompts/{key}.safetensors")

    def add_prompt_embeddings(self, key: str, data: bytes) -> None:
        self._files.write(f"data/prompts/{key}.safetensors", data)

    def features(self, key: str) -> bytes | None:
        return self._files.read(f"data/features/{key}.safetensors")

    def add_features(self, key: str, data: bytes) -> None:
        self._files.write(f"data/features/{key}.safetensors", data)


def _shard_path(shard: Shard) -> str:
    return f"data/shards/{shard.sha256}.arrow"
