"""Writes a fork: a new store with a run's history up to chosen checkpoints, which needs nothing of that run.

`fork.json` is written first and `run.json` last, so a fork that was killed is never taken for a run.
"""

import contextlib
import functools
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor

from schemas.errors import RunError, UsageError
from schemas.records.checkpoints import Version
from schemas.records.run import Origin, Start
from workers.store.retention import judge, still_needed
from workers.store.run_store import FORK_FILE, RunStore, start_path

_COPY_CONCURRENCY = 16
_SHARED_FOLDERS = ("data", "code", "models")  # their files are replaced whole, and never changed in place


class ForkStore(RunStore):
    """The store of a fork, while it is being written."""

    def write(self, parent: RunStore, chosen: Mapping[str, Version], start: Start) -> None:
        """Copies from `parent` what it takes to go on from the `chosen` checkpoints, and records `start`."""
        origin = Origin(
            location=parent.location,
            run_id=parent.run_id() or "",
            steps={name: version.step for name, version in chosen.items()},
            numbers={name: version.number for name, version in chosen.items()},
            starts=max(version.start for version in chosen.values()),
        )
        self._begin(origin)
        try:
            for name, version in chosen.items():  # these go first, since the parent may be deleting old ones
                self._copy(parent, parent.stage(name).blob_paths(version))
        except FileNotFoundError:
            raise RunError(f"{parent.location} has just deleted the checkpoint, as it trains on. Fork again.") from None
        for name, version in chosen.items():
            self._copy(parent, parent.stage(name).history_paths(up_to=version.number))
        for name, version in chosen.items():
            self._copy_earlier_weights(parent, name, version, start)
        self._copy(parent, (path for folder in _SHARED_FOLDERS for path in parent._files.walk(folder)), link=True)
        self._copy_previews(parent, origin)
        self._copy(parent, (start_path(number) for number in parent.start_numbers() if number <= origin.starts))
        record = start.model_copy(update={"number": origin.starts + 1})
        self._files.write(start_path(record.number), record.model_dump_json(indent=1).encode())
        self._add_run_record()

    def _begin(self, origin: Origin) -> None:
        if self.exists():
            raise UsageError(f"--to: another command has just made {self.location} a run. Give a new folder.")
        if (unfinished := self.origin()) and unfinished.run_id == origin.run_id:
            for path in (path for folder in ("stages", "starts", "previews") for path in self._files.walk(folder)):
                self._files.delete(path)
        else:
            self.check_usable(key="--to")
        try:
            self._files.write(FORK_FILE, origin.model_dump_json(indent=1).encode())
        except FileNotFoundError:
            raise UsageError(f"--to: the bucket of {self.location} does not exist. Create it first.") from None

    def _copy(self, parent: RunStore, paths: Iterable[str], *, link: bool = False) -> None:
        copy = functools.partial(self._files.copy_from, parent._files, link=link)
        threads = ThreadPoolExecutor(_COPY_CONCURRENCY)
        try:
            list(threads.map(copy, paths))
        finally:
            threads.shutdown(cancel_futures=True)

    def _copy_earlier_weights(self, parent: RunStore, name: str, newest: Version, start: Start) -> None:
        """Copies those that training still uses, such as the best, the frozen base and what other stages need."""
        source = parent.stage(name)
        keep = start.config.stage(name).keep.model_copy(update={"last": 1, "every": None})
        earlier = [blobs for blobs in source.with_blobs() if blobs.number < newest.number]
        held = judge(source, newest, keep, earlier, still_needed(self, start, name)).held
        for blobs in earlier:
            if blobs in (*held, *newest.spared) and (version := source.version(blobs.number)):
                try:
                    self._copy(parent, source.blob_paths(version))
                except FileNotFoundError:
                    if blobs == newest.frozen_in:
                        raise
                    self.stage(name).delete_blobs(blobs)

    def _copy_previews(self, parent: RunStore, origin: Origin) -> None:
        latest = None
        for _, names in sorted(parent.preview_names().items()):
            for name in reversed(names):
                record = parent.preview(name)
                if record and all(v.number <= origin.numbers.get(stage, 0) for stage, v in record.versions.items()):
                    with contextlib.suppress(FileNotFoundError):
                        self._copy(parent, [f"previews/{name}.png", f"previews/{name}.json"])
                        latest = name, record
        if latest:
            self.add_preview(latest[1], self.preview_picture(latest[0]) or b"")
