"""Prepared data in a run: shards named by their contents, and manifests that are written last."""

import hashlib
from pathlib import Path

from pydantic import ValidationError

from schemas.errors import RunError
from schemas.records import Dataset, Shard
from workers.store.files import Files


class PreparedStore:
    def __init__(self, files: Files) -> None:
        self._files = files

    def add_shard(self, data: bytes, rows: int) -> Shard:
        shard = Shard(sha256=hashlib.sha256(data).hexdigest(), rows=rows)
        self._files.write(_shard_path(shard), data)
        return shard

    def fetch_shard(self, shard: Shard, scratch: Path) -> Path:
        """A local file with the shard's contents, after checking them."""
        try:
            local, sha256 = self._files.fetch(_shard_path(shard), scratch)
            if sha256 == shard.sha256:
                return local
        except FileNotFoundError:
            pass
        raise RunError(
            f"The prepared data are damaged: {self._files.location(_shard_path(shard))} is missing or altered. "
            f"Delete {self._files.location('data')} and train again, which prepares them anew."
        )

    def commit(self, dataset: Dataset) -> None:
        # The first manifest stays, so that two commands preparing at once train on the same bytes.
        path, data = f"data/sets/{dataset.id}.json", dataset.model_dump_json(indent=1).encode()
        if not self._files.create(path, data) and self.dataset(dataset.id) is None:
            self._files.write(path, data)

    def dataset(self, dataset_id: str) -> Dataset | None:
        try:
            return Dataset.model_validate_json(self._files.read(f"data/sets/{dataset_id}.json") or b"")
        except ValidationError:
            return None

    def prompt_embeddings(self, key: str) -> bytes | None:
        return self._files.read(f"data/prompts/{key}.safetensors")

    def add_prompt_embeddings(self, key: str, data: bytes) -> None:
        self._files.write(f"data/prompts/{key}.safetensors", data)


def _shard_path(shard: Shard) -> str:
    return f"data/shards/{shard.sha256}.arrow"
