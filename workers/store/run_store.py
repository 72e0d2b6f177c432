"""Opens a run's store, which holds its id, starts and previews, and leads to its checkpoints, data and report."""

import contextlib
import json
import re
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from pydantic import ValidationError

from schemas.config.run import Config
from schemas.config.stage import StageConfig
from schemas.config.stored_defaults import migrate_start, with_recorded_defaults
from schemas.errors import UsageError
from schemas.log import logger, muted
from schemas.records.previews import Preview
from schemas.records.run import STORE_FORMAT, Origin, RunRecord, Start
from workers.io.object_store import Files
from workers.io.open import open_files
from workers.store.bucket_settings import store_warnings
from workers.store.checkpoints import StageStore, new_nonce
from workers.store.copies import Copies
from workers.store.locks import Locked, WriterLock
from workers.store.prepared import PreparedStore
from workers.store.report_files import ReportFiles

RUN_FILE = "run.json"
FORK_FILE = "fork.json"
INTERACTIVE_RETRY_SECONDS = 10  # for someone who is waiting at a prompt
_MAX_LOCK_ATTEMPTS = 30
_IGNORED_FILES = {".DS_Store", "Thumbs.db", "lost+found", ".gitkeep", ".gitignore"}


def first_contact_timeout(retry_for: float) -> float:
    """Returns how long to retry a URL that has never answered, which is more likely mistyped than down."""
    return min(retry_for, INTERACTIVE_RETRY_SECONDS)


class RunStore:
    """The files of one run. Each invocation of `train` adds a numbered `Start`, and the newest defines the cascade."""

    def __init__(self, files: Files, options: Mapping[str, Any] | None = None) -> None:
        self.options = dict(options or {})
        self._files = files
        self.location = files.location()
        self.name = re.split(r"[/\\]", self.location.rstrip("/"))[-1]
        self.prepared = PreparedStore(files)
        self.reports = ReportFiles(files)
        self.copies = Copies(files)

    @classmethod
    def at(
        cls, url: str, options: Mapping[str, Any] | None = None, *, retry_for: float = INTERACTIVE_RETRY_SECONDS
    ) -> Self:
        return cls(open_files(url, options or {}, retry_for), options)

    def stage_names(self) -> list[str]:
        return [name for name in self._files.names("stages") if name not in _IGNORED_FILES]

    def stage(self, name: str, writer: str | None = None) -> StageStore:
        """Returns a stage's store. Given a `writer` from `writing`, it commits only while that holds the lock."""
        return StageStore(self._files, name, writer)

    def origin(self) -> Origin | None:
        """Returns the run that this one was forked from, if any."""
        return self._files.read_record(FORK_FILE, Origin)

    def can_fence(self) -> bool:
        return self._files.can_fence(RUN_FILE)

    def warnings(self) -> list[str]:
        return store_warnings(self._files, RUN_FILE)

    @contextlib.contextmanager
    def writing(self, stages: Iterable[str]) -> Iterator[str | None]:
        """Locks these stages if the store has no conditional writes. Yields the lock holder's id, or else None."""
        writer = None if self.can_fence() else new_nonce()
        with contextlib.ExitStack() as locks:
            if writer:
                for name in sorted(stages):
                    locks.enter_context(WriterLock(self._files, f"stages/{name}", writer))
            yield writer

    def _lock_starts(self, locks: contextlib.ExitStack) -> None:
        """Waits for the lock, since commands for different stages may start together and hold it only briefly."""
        for _ in range(_MAX_LOCK_ATTEMPTS):
            with contextlib.suppress(Locked), muted():
                locks.enter_context(WriterLock(self._files, "starts", new_nonce()))
                return
            time.sleep(1)
        locks.enter_context(WriterLock(self._files, "starts", new_nonce()))

    def exists(self) -> bool:
        """Returns whether there is a run here. Raises `UsageError` if this release cannot read it."""
        return self.run_id() is not None

    def run_id(self) -> str | None:
        run = self._record()
        return run.id if run else None

    def _record(self) -> RunRecord | None:
        try:
            data = self._files.read(RUN_FILE)
        except NotADirectoryError:
            raise UsageError(f"store: {self.location} is a file, or lies inside one. Give a folder.") from None
        if data is None:
            return None
        try:
            run = RunRecord.model_validate_json(data)
        except ValidationError:
            raise UsageError(
                f"store: {self._files.location(RUN_FILE)} is damaged, or is another program's. "
                "Restore it, or choose another store."
            ) from None
        if run.format > STORE_FORMAT:
            raise UsageError(
                f"store: {self.location} has format {run.format}, and this release reads up to {STORE_FORMAT}. "
                "Upgrade cascade-trainer."
            )
        return run

    def check_usable(self, key: str = "store") -> None:
        """Raises `UsageError` if this place holds something other than a run."""
        if self.exists():
            return
        foreign = sorted(set(self._files.names("")) - _IGNORED_FILES)
        if foreign and not self.exists():  # another command may just have created the run
            if origin := self.origin():
                remedy = "Fork that run into it again, or delete it."
                raise UsageError(f"{key}: {self.location} is an unfinished fork of {origin.location}. {remedy}")
            raise UsageError(
                f"{key}: {self.location} is not a run, and is not empty (it holds {foreign[0]}). "
                "Choose a new or empty folder."
            )

    def create(self) -> str:
        """Makes this place a run in today's format, unless it is one. Returns the run's id."""
        self.check_usable()
        if (existing := self._record()) and existing.format < STORE_FORMAT:
            # Format 1 is format 2 without shards. The new number keeps older releases from misreading those.
            self._files.write(RUN_FILE, existing.model_copy(update={"format": STORE_FORMAT}).model_dump_json().encode())
        return existing.id if existing else self._add_run_record()

    def _add_run_record(self) -> str:
        run = RunRecord(format=STORE_FORMAT, id=uuid.uuid4().hex, created=time.time())
        try:
            self._files.create(RUN_FILE, run.model_dump_json(indent=1).encode())
        except FileNotFoundError:
            raise UsageError(f"store: the bucket of {self.location} does not exist. Create it first.") from None
        return self.run_id() or run.id

    def remove_leftovers(self, *, dry_run: bool) -> int:
        leftovers = self._files.leftovers()
        if not dry_run:
            for path in leftovers:
                self._files.delete(path)
        return len(leftovers)

    def start_numbers(self) -> list[int]:
        try:
            names = self._files.names("starts")
        except NotADirectoryError:
            return []
        return sorted(int(name[:-5]) for name in names if re.fullmatch(r"\d+\.json", name))

    def start(self, number: int) -> Start | None:
        """Returns the start with this number, or None if it is absent or damaged."""
        try:
            record = json.loads(self._files.read(start_path(number)) or b"")
            return Start.model_validate(migrate_start(record), extra="ignore") if isinstance(record, dict) else None
        except ValueError:
            return None

    def latest_start(self) -> Start | None:
        for number in reversed(self.start_numbers()):
            if start := self.start(number):
                return start
            logger.warning(
                f"{self._files.location(start_path(number))} is damaged, or from a later release. Ignoring it."
            )
        return None

    def current_start(self) -> Start:
        """Returns the latest start. Raises `UsageError` if there is none."""
        start = self.latest_start()
        if start is None:
            raise UsageError(f"Nothing has been trained in {self.location} yet. Run `cascade train` first.")
        return start

    def recorded_stage(self, name: str, latest_start: Start) -> StageConfig | None:
        """Returns a stage's settings as they last stood, also if the latest start has left it out."""
        start: Start | None = latest_start
        if name not in latest_start.plans and (version := self.stage(name).latest()):
            start = self.start(version.start)
        return start.config.stage(name) if start and name in start.plans else None

    def trained_stages(self, config: Config) -> dict[str, StageConfig]:
        """Returns the recorded settings of those of the config's stages that have a checkpoint."""
        start = self.latest_start()
        trained = [stage.name for stage in config.stages if start and self.stage(stage.name).latest()]
        return {name: stage for name in trained if start and (stage := self.recorded_stage(name, start))}

    def with_recorded_defaults(self, config: Config) -> tuple[Config, dict[str, Any]]:
        """Returns the config as it applies to this run, and the keys for which the run keeps a value of its own."""
        if (start := self.latest_start()) is None:
            return config, {}
        trained = self.trained_stages(config)
        return with_recorded_defaults(config, start.config.model_copy(update={"stages": [*trained.values()]}), trained)

    def add_start(self, draft: Start) -> Start:
        with contextlib.ExitStack() as locks:
            if not self.can_fence():
                self._lock_starts(locks)
            number = max(self.start_numbers(), default=0)
            while True:
                number += 1
                start = draft.model_copy(update={"number": number})
                if self._files.create(start_path(number), start.model_dump_json(indent=1).encode()):
                    return start

    def add_preview(self, preview: Preview, png: bytes) -> str:
        """Saves a preview under the numbers of its checkpoints, and also as the latest. Returns its location."""
        versions = ".".join(str(version.number) for version in preview.versions.values())
        name = f"previews/round-{preview.round:05d}-v{versions}"
        record = preview.model_dump_json().encode()
        self._files.write(f"{name}.png", png)
        self._files.write(f"{name}.json", record)
        self._files.write("previews/latest.png", png)
        self._files.write("previews/latest.json", record)
        return self._files.location(f"{name}.png")

    def preview_names(self) -> dict[int, list[str]]:
        """Returns the names of the previews by round. After a rollback, a round can have several."""
        names: dict[int, list[str]] = {}
        for file in reversed(self._files.names("previews")):
            if match := re.fullmatch(r"(round-(\d+)-v[\d.]+)\.json", file):
                names.setdefault(int(match[2]), []).append(match[1])
        return names

    def preview_picture(self, name: str) -> bytes | None:
        return self._files.read(f"previews/{name}.png")

    def preview(self, name: str = "latest") -> Preview | None:
        return self._files.read_record(f"previews/{name}.json", Preview)


def start_path(number: int) -> str:
    return f"starts/{number:04d}.json"
