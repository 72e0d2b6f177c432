"""The versions of one stage, and the protocol that commits them.

Blobs go under a fresh nonce first. Creating the next-numbered record, if it is absent, is both the
commit and the fence against other writers. Records are never changed or deleted.
"""

import contextlib
import json
import re
import secrets
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from schemas.errors import RunError
from schemas.records import Heartbeat, StepMetrics, StoredFile, Version, VersionId
from workers.store.files import Files, sha256_of

T = TypeVar("T")
BlobWriter = Callable[[Path], None]

# How many missing numbers in a row end the search for later records.
_GAP = 3


class LostRace(Exception):
    def __init__(self, winner: Version) -> None:
        super().__init__(f"another writer published version {winner.number} of '{winner.stage}' first")
        self.winner = winner


class DamagedVersion(RunError):
    """What is stored is not what was published."""


class VersionGone(DamagedVersion):
    """A blob is absent. Retention may have removed it while it was being read."""


def new_nonce() -> str:
    return secrets.token_hex(8)


class StageStore:
    def __init__(self, files: Files, stage: str) -> None:
        self._files = files
        self._stage = stage
        self._folder = f"stages/{stage}"

    def _record_path(self, number: int) -> str:
        return f"{self._folder}/versions/{number:08d}.json"

    def _blob_folder(self, version: VersionId) -> str:
        return f"{self._folder}/blobs/{version.number:08d}-{version.nonce}"

    def _metrics_path(self, version: VersionId) -> str:
        return f"{self._folder}/metrics/{version.number:08d}-{version.nonce}.jsonl"

    def version(self, number: int) -> Version | None:
        data = self._files.read(self._record_path(number))
        if data is None:
            return None
        try:
            return Version.model_validate_json(data)
        except ValidationError:
            raise DamagedVersion(
                f"{self._files.location(self._record_path(number))} is damaged. Restore it from a backup."
            ) from None

    def latest(self) -> Version | None:
        found = self.version(hint) if (hint := self._hint()) else None
        if found is None:
            names = self._files.names(f"{self._folder}/versions")
            numbers = [int(name[:8]) for name in names if re.fullmatch(r"\d{8}\.json", name)]
            return self.version(max(numbers)) if numbers else None
        number = found.number + 1
        while number <= found.number + _GAP:
            found = self.version(number) or found
            number += 1
        return found

    def _hint(self) -> int | None:
        try:
            return int(json.loads(self._files.read(f"{self._folder}/latest.json") or b"")["number"])
        except (ValueError, KeyError, TypeError):
            return None

    def lineage(self, version: Version | None = None) -> Iterator[Version]:
        """`version`, by default the latest, and then its ancestors."""
        version = version or self.latest()
        while version:
            yield version
            parent = version.parent
            version = self.version(parent.number) if parent and parent.number < version.number else None

    def publish(self, draft: Version, blobs: Mapping[str, BlobWriter], metrics: Sequence[StepMetrics] = ()) -> Version:
        """Commits `draft` with its blobs, or raises `LostRace` and leaves nothing behind."""
        files = {}
        try:
            for name, write in blobs.items():
                file = f"{name}.safetensors"
                size, sha256 = self._files.put(f"{self._blob_folder(draft.id)}/{file}", write)
                files[name] = StoredFile(file=file, size=size, sha256=sha256)
            lines = "".join(f"{step.model_dump_json()}\n" for step in metrics)
            self._files.write(self._metrics_path(draft.id), lines.encode())
        except Exception as error:
            self._discard(draft.id)
            # A winner's clean-up may have removed the folder that was being written.
            if winner := self.version(draft.number):
                raise LostRace(winner) from error
            raise

        version = draft.model_copy(update={"files": files})
        if not self._files.create(self._record_path(version.number), version.model_dump_json(indent=1).encode()):
            self._discard(draft.id)
            raise LostRace(self.version(version.number) or version)
        # The version is committed, and `latest` copes with a stale hint.
        with contextlib.suppress(OSError):
            self._files.write(f"{self._folder}/latest.json", json.dumps({"number": version.number}).encode())
        return version

    def _discard(self, version: VersionId) -> None:
        with contextlib.suppress(OSError):  # `prune` gets whatever is left
            self._files.delete(self._blob_folder(version))
            self._files.delete(self._metrics_path(version))

    @contextlib.contextmanager
    def blob(self, version: Version, name: str) -> Iterator[Path]:
        """A local file with the blob's contents, after checking them against the record."""
        stored = version.files[name]
        path = f"{self._blob_folder(version.id)}/{stored.file}"
        described = f"Version {version.number} of stage '{self._stage}'"
        with tempfile.TemporaryDirectory(prefix="cascade-") as scratch:
            try:
                local = self._files.fetch(path, Path(scratch))
                if sha256_of(local) != stored.sha256:
                    raise DamagedVersion(
                        f"{described} is damaged: {self._files.location(path)} does not match its checksum. "
                        "Restore that file from a backup."
                    )
                yield local
            except FileNotFoundError:
                raise VersionGone(
                    f"{described} is incomplete: {self._files.location(path)} is missing. "
                    "Restore that file from a backup."
                ) from None

    def read_following(self, version: Version, read: Callable[[Version], T]) -> tuple[Version, T]:
        """Calls `read` on `version`, moving on to the latest if retention overtakes it."""
        while True:
            try:
                return version, read(version)
            except VersionGone:
                latest = self.latest()
                if latest is None or latest.number <= version.number:
                    raise
                version = latest

    def metrics(self, version: Version) -> list[StepMetrics]:
        lines = (self._files.read(self._metrics_path(version.id)) or b"").splitlines()
        return [StepMetrics.model_validate_json(line) for line in lines]

    def prune(self, newest: Version, keep_last: int | None) -> None:
        """Deletes blobs that lost a race or a writer, and those of all but the last versions."""
        kept: set[VersionId] = set()
        if keep_last is not None:
            for version in self.lineage(newest):
                kept.add(version.id)
                # Through a streak of skipped steps, hold on to the last healthy version too.
                if len(kept) >= max(keep_last, 2) and not version.nonfinite_streak:
                    break
        for name in self._files.names(f"{self._folder}/blobs"):
            if not (match := re.fullmatch(r"(\d{8})-([0-9a-f]+)", name)):
                continue
            blobs = VersionId(number=int(match[1]), nonce=match[2])
            # A higher number may be another writer's, about to be committed.
            if blobs in kept or blobs.number > newest.number or not (record := self.version(blobs.number)):
                continue
            if record.id != blobs:
                self._discard(blobs)
            elif keep_last is not None:
                self._files.delete(self._blob_folder(blobs))

    def beat(self, heartbeat: Heartbeat) -> None:
        self._files.write(f"{self._folder}/heartbeat.json", heartbeat.model_dump_json().encode())

    def heartbeat(self) -> Heartbeat | None:
        try:
            return Heartbeat.model_validate_json(self._files.read(f"{self._folder}/heartbeat.json") or b"")
        except ValidationError:
            return None
