"""Stores copies of the user's code and of small local models, so that a run opens on a machine that lacks them."""

import functools
import hashlib
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated

from pydantic import Field

from schemas.config.code import Code
from schemas.errors import RunError
from schemas.records.run import Hex, Record
from workers.io.object_store import Files, chunks_of

# It cannot lead out of its folder.
RELATIVE_PATH = r"^(\w[\w .-]*/)*\w[\w.-]*$"


class DamagedCopy(RunError):
    """A file of a model's copy is missing or altered."""


class _Manifest(Record):
    files: dict[Annotated[str, Field(pattern=RELATIVE_PATH)], Hex]
    """Maps each file of a model to its SHA-256."""


class Copies:
    """Reads and writes `code/` and `models/`. Each copy is named by a digest, and so is written only once."""

    def __init__(self, files: Files) -> None:
        self._files = files

    def add_code(self, code: Code) -> str:
        data = code.model_dump_json(include={"targets", "modules", "folders"}, indent=1).encode()
        key = hashlib.sha256(data).hexdigest()
        if self.code(key) is None:
            self._files.write(f"code/{key}.json", data)
        return key

    def code(self, key: str) -> Code | None:
        """Returns the code without running it, or None if it is absent or damaged."""
        data = self._files.read(f"code/{key}.json")
        return Code.model_validate_json(data) if data and hashlib.sha256(data).hexdigest() == key else None

    def has_model(self, key: str) -> bool:
        return self._manifest(key) is not None

    def add_model(self, key: str, files: Mapping[str, Path]) -> None:
        """Copies these files under their relative names. The manifest comes last, so a copy is whole or absent."""
        checksums = {}
        for name, path in files.items():
            _, checksums[name] = self._files.put(f"models/{key}/{name}", functools.partial(chunks_of, path))
        self._files.write(f"models/{key}.json", _Manifest(files=checksums).model_dump_json(indent=1).encode())

    def model_folder(self, key: str) -> Path:
        """Returns a folder on this machine with the copy. From a bucket, it is downloaded to the user's cache once."""
        if self._files.is_local:
            return Path(self._files.location(f"models/{key}"))
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cascade/models"
        if not (folder := cache / key).is_dir():
            staged = cache / f"{key}.{os.getpid()}"
            for name, local in self._checked_files(key):
                (staged / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(local, staged / name)
            try:
                staged.rename(folder)
            except OSError:  # another command was faster
                shutil.rmtree(staged)
        return folder

    def model_keys(self) -> list[str]:
        return [name.removesuffix(".json") for name in self._files.names("models") if name.endswith(".json")]

    def check_model(self, key: str) -> int:
        """Returns the number of the copy's files. Raises `DamagedCopy` unless all match their checksums."""
        return sum(1 for _ in self._checked_files(key))

    def _manifest(self, key: str) -> _Manifest | None:
        return self._files.read_record(f"models/{key}.json", _Manifest)

    def _checked_files(self, key: str) -> Iterator[tuple[str, Path]]:
        manifest_path = self._files.location(f"models/{key}.json")
        remedy = f"Delete {manifest_path}, and `cascade train CONFIG` copies the model again."
        if (manifest := self._manifest(key)) is None:
            raise DamagedCopy(f"{manifest_path} cannot be read. {remedy}")
        with self._files.scratch() as scratch:
            for name, expected in manifest.files.items():
                path = f"models/{key}/{name}"
                try:
                    local, sha256 = self._files.fetch(path, scratch)
                except FileNotFoundError:
                    raise DamagedCopy(f"{self._files.location(path)} is missing. {remedy}") from None
                if sha256 != expected:
                    raise DamagedCopy(f"{self._files.location(path)} does not match its checksum. {remedy}")
                yield name, local
