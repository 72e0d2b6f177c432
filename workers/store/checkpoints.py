"""Stores one stage's checkpoints in a commit log, so that each is complete or absent and none is overwritten.

A checkpoint is a folder of blobs (safetensors files) and a numbered record, a `Version`, with their checksums and the
id of its parent. `StageStore.publish` saves one in three steps, and may be killed at any point:

1. It uploads the blobs and the step metrics under a random nonce. No reader looks at them yet. With `shard_model`, each
   rank uploads its own files, and rank 0 goes on once it has heard from all.
2. It creates the record with the next number, only if that file is absent. This is the commit. Of several writers,
   one succeeds and the others get a `CommitConflict`. Where a store cannot do this atomically, see `locks`.
3. It updates `latest.json`, a hint that saves readers from listing the log.

Records are never changed or deleted, so no number is used twice, and a rollback is a new checkpoint too. Retention
deletes only blobs. `StageStore.load` falls back from a damaged checkpoint to its parent.
"""

import contextlib
import functools
import json
import os
import re
import secrets
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import ValidationError

from schemas.config.evaluation import ScoreKind
from schemas.errors import RunError, StoreError
from schemas.log import logger
from schemas.records.checkpoints import RetentionState, StepMetrics, StoredFile, Version, VersionId, WorkerInfo
from schemas.records.run import Heartbeat
from schemas.records.scores import Evaluation
from workers.io.object_store import BlobContents, Files, chunks_of
from workers.store.locks import Locked, holds_lock

T = TypeVar("T")

# The search for later records ends after this many missing numbers in a row.
_MAX_GAP = 3


class CommitConflict(Exception):
    """Another writer committed this number first. `winner` is its record, if that can be read."""

    def __init__(self, number: int, winner: Version | None) -> None:
        super().__init__(f"another writer committed checkpoint {number} first")
        self.winner = winner


class DamagedCheckpoint(RunError):
    """The stored files differ from what was committed. A read that merely fails raises `StoreError` instead."""


class MissingBlob(DamagedCheckpoint):
    """A blob is absent, possibly because retention has deleted it."""


@dataclass(frozen=True)
class Head:
    """The end of a stage's commit log. `version` is the newest readable record, and `problem` any damage after it."""

    number: int  # the highest number that is taken, or 0; the next checkpoint gets the one after it
    version: Version | None
    problem: str | None = None


@dataclass(frozen=True)
class Loaded(Generic[T]):
    version: Version
    value: T  # what was read from its blobs


def new_nonce() -> str:
    return secrets.token_hex(8)


class StageStore:
    """Reads and writes one stage's files. Given a `writer`, it commits only while that writer holds the lock."""

    def __init__(self, files: Files, stage: str, writer: str | None = None) -> None:
        self.name = stage
        self.is_local = files.is_local
        self._writer = writer
        self._files = files
        self._folder = f"stages/{stage}"

    def _record_path(self, number: int) -> str:
        return f"{self._folder}/versions/{number:08d}.json"

    def _blob_folder(self, version: VersionId) -> str:
        return f"{self._folder}/blobs/{version.number:08d}-{version.nonce}"

    def _metrics_path(self, version: VersionId) -> str:
        return f"{self._folder}/metrics/{version.number:08d}-{version.nonce}.jsonl"

    def _evaluation_path(self, version: VersionId, kind: ScoreKind, suffix: str = "json") -> str:
        return f"{self._folder}/evals/{version.number:08d}-{version.nonce}/{kind}.{suffix}"

    def _read_record(self, number: int) -> bytes | None:
        return self._files.read(self._record_path(number)) if number else None

    def _parse(self, number: int, data: bytes | None) -> Version | None:
        try:
            version = Version.model_validate_json(data or b"")
        except ValidationError:
            return None
        return version if version.number == number and version.is_sealed else None

    def version(self, number: int) -> Version | None:
        """Returns the record with this number, or None if it is absent or damaged."""
        return self._parse(number, self._read_record(number))

    def numbers(self) -> list[int]:
        names = self._files.names(f"{self._folder}/versions")
        return [int(name[:8]) for name in names if re.fullmatch(r"\d{8}\.json", name)]

    def head(self) -> Head:
        """Finds the end of the log. With a good hint, that takes a few reads and no listing."""
        hint = highest = self._hint()
        data = self._read_record(hint)
        if data is None:  # the hint is absent or wrong
            highest = max(self.numbers(), default=0)
            data = self._read_record(highest)
        number = highest + 1
        while highest and number <= highest + _MAX_GAP:  # the hint may lag behind the log
            if (later := self._read_record(number)) is not None:
                highest, data = number, later
            number += 1

        version = self._parse(highest, data)
        if highest and version is None:
            return Head(highest, self._readable_below(highest), f"the record of checkpoint {highest} is damaged")
        return Head(highest, version, f"the record of checkpoint {hint} is missing" if hint > highest else None)

    def _hint(self) -> int:
        try:
            return max(int(json.loads(self._files.read(f"{self._folder}/latest.json") or b"")["number"]), 0)
        except (ValueError, KeyError, TypeError, OverflowError):
            return 0

    def _readable_below(self, number: int) -> Version | None:
        return next(filter(None, (self.version(n) for n in reversed(self.numbers()) if n < number)), None)

    def latest(self) -> Version | None:
        return self.head().version

    def lineage(self, version: Version | None = None) -> Iterator[Version]:
        """Yields `version`, by default the latest checkpoint, and then its ancestors."""
        version = version or self.latest()
        while version:
            yield version
            version = self.parent_of(version)

    def parent_of(self, version: Version) -> Version | None:
        """Returns the parent's record or, if that is lost, the nearest readable one before it."""
        if version.parent is None or version.parent.number >= version.number:
            return None
        parent = self.version(version.parent.number)
        return parent if parent and parent.id == version.parent else self._readable_below(version.parent.number)

    def publish(
        self, draft: Version, blobs: Mapping[str, BlobContents], metrics: Sequence[StepMetrics] = ()
    ) -> Version:
        """Commits `draft` and returns its record, or raises `CommitConflict` and leaves nothing behind.

        `blobs` maps each name, such as `weights`, to a function that gives that file's bytes.
        """
        with self.discarding_on_error(draft.id):
            files = {name: self.upload(draft.id, name, contents) for name, contents in blobs.items()}
        return self.commit(draft, files, metrics)

    def upload(self, version: VersionId, name: str, contents: BlobContents) -> StoredFile:
        """Stores a file of a checkpoint that is not committed yet. Its nonce keeps it apart from other writers'."""
        file = f"{name}.safetensors"
        size, sha256 = self._files.put(f"{self._blob_folder(version)}/{file}", contents)
        return StoredFile(file=file, size=size, sha256=sha256)

    @contextlib.contextmanager
    def discarding_on_error(self, uncommitted: VersionId) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            with contextlib.suppress(StoreError):  # retention deletes whatever is left
                self.discard(uncommitted)
                # The cause may be a conflict: the winner's clean-up deletes the folder that is being written.
                if winner := self.version(uncommitted.number):
                    raise CommitConflict(uncommitted.number, winner) from error
            raise

    def commit(self, draft: Version, files: Mapping[str, StoredFile], metrics: Sequence[StepMetrics]) -> Version:
        """Makes uploaded files a checkpoint, and returns its record. It raises like `publish`."""
        with self.discarding_on_error(draft.id):
            lines = "".join(f"{step.model_dump_json(exclude_defaults=True)}\n" for step in metrics)
            self._files.write(self._metrics_path(draft.id), lines.encode())
            if self._writer and not holds_lock(self._files, self._folder, self._writer):
                raise Locked("another command has taken over its lock, as this one seemed dead. Let that one continue.")

        version = draft.model_copy(update={"files": dict(files)}).sealed()
        # If `create` raises, the record may still appear, so the blobs must stay.
        if not self._files.create(self._record_path(version.number), version.model_dump_json(indent=1).encode()):
            with contextlib.suppress(StoreError):
                self.discard(draft.id)
            raise CommitConflict(version.number, self.version(version.number))
        # A failure to update the hint is harmless, because `head` copes with a stale hint.
        with contextlib.suppress(StoreError):
            self._files.write(f"{self._folder}/latest.json", json.dumps({"number": version.number}).encode())
        return version

    @contextlib.contextmanager
    def blob(self, version: Version, name: str) -> Iterator[Path]:
        """Yields a local copy of one of `version.files`. Raises `DamagedCheckpoint` if it is missing or altered."""
        stored = version.files[name]
        path = f"{self._blob_folder(version.id)}/{stored.file}"
        with self._files.scratch() as scratch:
            try:
                local, sha256 = self._files.fetch(path, scratch)
                if sha256 != stored.sha256:  # the transfer may have gone wrong
                    local, sha256 = self._files.fetch(path, scratch)
                if sha256 != stored.sha256:
                    raise DamagedCheckpoint(f"{self._files.location(path)} does not match its checksum")
                yield local
            except FileNotFoundError:
                raise MissingBlob(f"{self._files.location(path)} is missing") from None

    @contextlib.contextmanager
    def blob_files(self, version: Version, blob: str) -> Iterator[list[Path]]:
        """Yields local copies of all ranks' files of a blob."""
        with contextlib.ExitStack() as opened:
            yield [opened.enter_context(self.blob(version, key)) for key in version.files_of(blob)]

    def check(self, version: Version) -> None:
        """Raises `DamagedCheckpoint` unless every blob matches its checksum."""
        for name in version.files:
            with self.blob(version, name):
                pass
        if holder := self.frozen_holder(version):
            with self.blob_files(holder, "weights"):
                pass

    def frozen_holder(self, version: Version) -> Version | None:
        """Returns the checkpoint whose `weights` hold the frozen parameters that `version` leaves out, if it does."""
        if version.frozen_in is None:
            return None
        holder = self.version(version.frozen_in.number)
        if holder is None or holder.id != version.frozen_in:
            raise DamagedCheckpoint(f"the record of checkpoint {version.frozen_in.number} is missing or damaged")
        return holder

    def load(self, read: Callable[[Version], T]) -> tuple[Head, Loaded[T] | None]:
        """Calls `read` on the newest undamaged checkpoint, and warns if it had to skip a newer one."""
        head = self.head()
        problem = head.problem
        ancestors = self.lineage(head.version) if head.version else iter(())
        while version := next(ancestors, None):
            try:
                value = read(version)
            except DamagedCheckpoint as damage:
                if (newer := self.head()).number != head.number and newer.version:
                    # Training has moved on, and retention has deleted these blobs. That is not damage.
                    head, problem = newer, newer.problem
                    ancestors = self.lineage(newer.version)
                else:
                    problem = problem or f"checkpoint {version.number} is damaged: {damage}"
                continue
            if problem:
                logger.warning(
                    f"In stage '{self.name}', {problem}. Using checkpoint {version.number}, at step {version.step:,}."
                )
            return head, Loaded(version, value)

        # Losing a stage's only checkpoint costs one job. Only the user may decide to give up more than that.
        if head.number > 1:
            raise DamagedCheckpoint(
                f"In stage '{self.name}', {problem}, and no earlier checkpoint is undamaged. Restore its files from a "
                f"backup, or move {self._files.location(self._folder)} away to train it anew."
            )
        if problem:
            logger.warning(f"In stage '{self.name}', {problem}. There is no earlier checkpoint.")
        return head, None

    def metrics(self, version: Version) -> list[StepMetrics]:
        data = self._files.read(self._metrics_path(version.id))
        if data is not None:
            with contextlib.suppress(ValidationError):
                return [StepMetrics.model_validate_json(line) for line in data.splitlines()]
        raise DamagedCheckpoint(f"{self._files.location(self._metrics_path(version.id))} is missing or damaged")

    def evaluation(self, version: VersionId, kind: ScoreKind) -> Evaluation | None:
        return self._files.read_record(self._evaluation_path(version, kind), Evaluation)

    def add_evaluation(self, evaluation: Evaluation) -> Evaluation:
        """Stores the evaluation and returns it. If one is stored already, that one stays and is returned."""
        return self._files.add_record(self._evaluation_path(evaluation.version, evaluation.kind), evaluation)

    def attempts(self, version: VersionId, kind: ScoreKind) -> set[bytes]:
        """Returns the numbers of the starts that have begun this evaluation."""
        return set((self._files.read(self._evaluation_path(version, kind, "log")) or b"").split())

    def record_attempt(self, version: VersionId, kind: ScoreKind, start: int) -> int:
        """Records that this start has begun the evaluation, and returns how many starts have."""
        starts = self.attempts(version, kind) | {b"%d" % start}
        self._files.write(self._evaluation_path(version, kind, "log"), b"\n".join(sorted(starts)))
        return len(starts)

    def with_blobs(self, numbers: range | None = None) -> list[VersionId]:
        """Returns the id of every blob folder, committed or not. With `numbers`, it lists little more than those."""
        if numbers is not None and not numbers:
            return []
        ends = [f"{number:08d}" for number in (numbers[0], numbers[-1])] if numbers else []
        prefix = os.path.commonprefix(ends)  # noqa: RUF071 (the digits are what is compared)
        names = self._files.subfolders(f"{self._folder}/blobs", prefix)
        matches = filter(None, (re.fullmatch(r"(\d{8})-([0-9a-f]+)", name) for name in names))
        found = (VersionId(number=int(match[1]), nonce=match[2]) for match in matches)
        return [blobs for blobs in found if numbers is None or blobs.number in numbers]

    def blob_paths(self, version: Version) -> list[str]:
        return [f"{self._blob_folder(version.id)}/{stored.file}" for stored in version.files.values()]

    def history_paths(self, *, up_to: int) -> list[str]:
        """Returns the records, step metrics and scores of the checkpoints up to this number."""
        paths = (
            path for kind in ("versions", "metrics", "evals") for path in self._files.walk(f"{self._folder}/{kind}")
        )
        found = (re.fullmatch(r".*/(\d{8})(-[0-9a-f]+(/\w+)?)?\.jsonl?", path) for path in paths)
        return [match[0] for match in found if match and int(match[1]) <= up_to]

    def has_blobs(self, version: VersionId) -> bool:
        return version in self.with_blobs(range(version.number, version.number + 1))

    def retention_state(self) -> RetentionState | None:
        return self._files.read_record(f"{self._folder}/retention.json", RetentionState)

    def save_retention_state(self, state: RetentionState) -> None:
        self._files.write(f"{self._folder}/retention.json", state.model_dump_json().encode())

    def delete_blobs(self, version: VersionId) -> None:
        self._files.delete_folder(self._blob_folder(version))

    def discard(self, uncommitted: VersionId) -> None:
        self._files.delete(self._metrics_path(uncommitted))
        self.delete_blobs(uncommitted)

    def beat(self, heartbeat: Heartbeat) -> None:
        self._files.write(f"{self._folder}/heartbeat.json", heartbeat.model_dump_json().encode())

    def heartbeat(self) -> Heartbeat | None:
        return self._files.read_record(f"{self._folder}/heartbeat.json", Heartbeat)


_MAX_ROLLBACK_ATTEMPTS = 5


def roll_back(stage: StageStore, target: Version, spared: Sequence[VersionId] = ()) -> Version:
    """Commits a copy of `target` as the latest checkpoint. Training will not delete the `spared` checkpoints."""
    started = time.time()
    with contextlib.ExitStack() as opened:
        sources = {name: opened.enter_context(stage.blob(target, name)) for name in target.files}
        blobs = {name: functools.partial(chunks_of, source) for name, source in sources.items()}
        for _ in range(_MAX_ROLLBACK_ATTEMPTS):
            changes = {
                "kind": "rollback",
                "number": stage.head().number + 1,
                "nonce": new_nonce(),
                "parent": target.id,
                "from_step": target.step,
                "round": None,
                "spared": list(dict.fromkeys([*target.spared, *spared])),
                "started": started,
                "finished": time.time(),
                "train_seconds": 0.0,
                "workers": [WorkerInfo(host=socket.gethostname(), pid=os.getpid(), gpu_ids=[])],
            }
            with contextlib.suppress(CommitConflict):
                return stage.publish(target.model_copy(update=changes), blobs)
    raise RunError(f"Stage '{stage.name}' keeps getting new checkpoints. Stop its training, and then roll back.")
