"""The driver's groups of workers: starts them, hands them jobs, and follows their lives."""

import contextlib
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

from orchestrator.backends import Backend
from orchestrator.console.text import counted, duration
from orchestrator.scheduler import Group, NewGroup
from schemas import events
from schemas.errors import RunError
from schemas.events import Event
from schemas.jobs import Job

_POLL_SECONDS = 0.2
_PATIENCE_SECONDS = 60
_MAX_START_OR_END_SECONDS = 1800
_MAX_ABORT_SECONDS = 120
_FAREWELL_SECONDS = 30
# Ray takes a while to notice a dead node. Beyond that, a group that finds no room counts as lost.
_EXCUSED_MISSES = 3
# A longer gap between two polls means that the driver itself was suspended, and its workers with it.
_MAX_GAP_SECONDS = 60


class Report(NamedTuple):
    group: int | None
    event: Event
    ended_job: Job | None = None


@dataclass
class _Group(Group):
    job: Job | None = None
    ready: bool = False
    uploads: int = 0
    watchdog: float | None = None
    silence: float = 0
    broken: str | None = None
    """Why it cannot go on."""


class WorkerGroups:
    def __init__(self, backend: Backend, clock: Callable[[], float] = time.monotonic) -> None:
        self.backend = backend
        self.now = clock
        self._groups: dict[int, _Group] = {}
        self._ids = itertools.count(1)
        self._polled = clock()
        self._unplaced = 0
        self.stopping = False
        self.start_seconds = 30.0
        """How long the last group took to start."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self._take_leave()
        elif issubclass(kind, Exception):  # and not a second Ctrl-C, which waits for nothing
            with contextlib.suppress(RunError):  # Ray may be what failed
                self._take_leave()

    def all(self) -> list[Group]:
        return list(self._groups.values())

    @property
    def busy(self) -> bool:
        return any(group.busy for group in self._groups.values())

    def is_ready(self, group: int | None) -> bool:
        return group in self._groups and self._groups[group].ready

    def start(self, new: NewGroup) -> int:
        group = _Group(next(self._ids), new.shape, new.allocation)
        self.backend.start_group(group.id, new)
        self._groups[group.id] = group
        return group.id

    def assign(self, place: int | NewGroup, job: Job, watchdog: float | None = None) -> int:
        """A group that is still starting gets the job once it is ready."""
        group = self._groups[self.start(place) if isinstance(place, NewGroup) else place]
        group.job, group.busy, group.watchdog = job, True, watchdog
        if group.ready:
            group.silence = 0
            self.backend.send(group.id, job)
        return group.id

    def dismiss(self, group: int) -> None:
        if group in self._groups and not self._groups[group].closing:
            self._groups[group].closing = True
            self.backend.dismiss(group)

    def request_stop(self) -> None:
        """Every job saves the step that it has reached."""
        self.stopping = True
        for group in self._groups.values():
            self.dismiss(group.id)
            if not group.ready:
                group.job, group.busy = None, False

    def poll(self) -> list[Report]:
        messages = self.backend.messages(_POLL_SECONDS)
        gap, self._polled = min(self.now() - self._polled, _MAX_GAP_SECONDS), self.now()
        reports = [report for message in messages if (report := self._follow(*message))]
        heard = {group for group, _ in messages}
        for group in [group for group in self._groups.values() if group.id not in heard]:
            if (event := self._watch(group, gap)) and (report := self._follow(group.id, event)):
                reports.append(report)
        return reports

    def _follow(self, number: int | None, event: Event) -> Report | None:
        if number is None:
            return Report(None, event)
        group = self._groups.get(number)
        if group is None:  # it has ended, and its stages have been read from the store since
            return None
        if isinstance(event, events.GroupReady):
            group.ready, self.start_seconds, self._unplaced = True, group.silence, 0
            if group.job and not group.closing:
                self.backend.send(group.id, group.job)
        if group.ready and not isinstance(event, events.Notice | events.Draining):
            group.silence = 0

        match event:
            case events.Uploading():
                group.uploads += 1
            case events.Committed() | events.CommitLost() | events.StageFailed():
                group.uploads -= 1
            case events.Draining():
                self.dismiss(group.id)
            case events.GroupBroken() if group.broken is None:
                group.broken, group.closing = event.cause, True
            case events.JobEnded():
                job, group.job, group.busy = group.job, None, False
                group.closing |= event.fatal
                return Report(number, event, job)
            case events.GroupEnded():
                del self._groups[number]
                self._unplaced += event.unplaced
                excused = event.unplaced and self._unplaced <= _EXCUSED_MISSES
                return Report(number, events.GroupEnded(error=group.broken or event.error, unplaced=excused), group.job)
        return Report(number, event)

    def _watch(self, group: _Group, gap: float) -> Event | None:
        """The watchdog. A group that owes a report and stays silent is aborted."""
        if group.ready and not (group.busy or group.uploads or group.closing):
            return None
        before, group.silence = group.silence, group.silence + gap
        if group.broken:
            if group.silence <= _MAX_ABORT_SECONDS:
                return None
            self.backend.abort(group.id)
            return events.GroupEnded()  # Ray keeps whatever it still holds from being given out

        limit = group.watchdog if group.ready and (group.busy or group.uploads) else _MAX_START_OR_END_SECONDS
        if limit is not None and before <= limit < group.silence:
            what = "reported nothing for" if group.ready else "did not start within"
            cause = f"its workers {what} {duration(limit)}"
            if not self.backend.resources.concurrent:
                return events.Notice(text=f"The job seems to hang: {cause}. Only Ray can restart it.", warning=True)
            self.backend.abort(group.id)
            group.silence = 0
            return events.GroupBroken(cause=cause + " (see `watchdog`)" * group.ready)
        if not group.ready and before // _PATIENCE_SECONDS < group.silence // _PATIENCE_SECONDS:
            need = counted(group.shape.slots, self.backend.resources.unit)
            return events.Notice(text=f"Still waiting for a group of workers to start on {need}.")
        return None

    def _take_leave(self) -> None:
        """Lets running groups finish tidying the store. Those that are still starting hold nothing."""
        self.request_stop()
        deadline = self.now() + _FAREWELL_SECONDS
        while any(group.ready for group in self._groups.values()) and self.now() < deadline:
            self.poll()
