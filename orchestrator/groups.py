"""The driver's groups of workers: starts them, hands them jobs, and follows their lives."""

import contextlib
import itertools
import time
from dataclasses import dataclass, field
from typing import Self

from orchestrator.backends import Backend
from orchestrator.scheduler import Group, Shape
from schemas.errors import RunError
from schemas.events import Event, GroupEnded, GroupReady, JobEnded, Notice
from schemas.jobs import Job

_PATIENCE_SECONDS = 60
_POLL_SECONDS = 0.2
_FAREWELL_SECONDS = 30


@dataclass
class _Group(Group):
    job: Job | None = None
    ready: bool = False
    last_word: float = field(default_factory=time.monotonic)


class Groups:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._groups: dict[int, _Group] = {}
        self._ids = itertools.count(1)
        self.stopping = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self._dismiss_all()
        elif issubclass(kind, Exception):  # and not a second Ctrl-C, which waits for nothing
            with contextlib.suppress(RunError):  # Ray may be what failed
                self.request_stop()
                self._dismiss_all()

    def all(self) -> list[Group]:
        return list(self._groups.values())

    @property
    def busy(self) -> bool:
        return any(group.busy for group in self._groups.values())

    def is_ready(self, group: int | None) -> bool:
        return group in self._groups and self._groups[group].ready

    def start(self, shape: Shape) -> int:
        group = _Group(next(self._ids), shape)
        self._backend.start_group(group.id, shape)
        self._groups[group.id] = group
        return group.id

    def assign(self, place: int | Shape, job: Job) -> int:
        """A group that is still starting gets the job once it is ready."""
        group = self._groups[self.start(place) if isinstance(place, Shape) else place]
        group.job, group.busy = job, True
        if group.ready:
            self._backend.send(group.id, job)
        return group.id

    def dismiss(self, group: int) -> None:
        self._groups[group].closing = True
        self._backend.send(group, None)

    def request_stop(self) -> None:
        self.stopping = True
        self._backend.request_stop()
        for group in self._groups.values():
            if not group.ready:
                group.job, group.busy = None, False

    def poll(self) -> list[tuple[Event, Job | None]]:
        """New events, each with the job that it ends, if any."""
        events = [(event, self._follow(event)) for event in self._backend.events(_POLL_SECONDS)]
        for group in self._groups.values():
            if not group.ready and time.monotonic() - group.last_word > _PATIENCE_SECONDS:
                group.last_word = time.monotonic()
                unit = "GPUs" if self._backend.resources.device == "cuda" else "CPUs"
                text = f"Still waiting for a group of workers to start. It needs {group.shape.slots} free {unit}."
                events.append((Notice(text=text, warning=True), None))
        return events

    def _follow(self, event: Event) -> Job | None:
        if not isinstance(event, GroupReady | JobEnded | GroupEnded) or event.group not in self._groups:
            return None
        group = self._groups[event.group]
        if isinstance(event, GroupReady):
            group.ready = True
            if group.job:
                self._backend.send(group.id, group.job)
            return None
        job, group.job, group.busy = group.job, None, False
        if isinstance(event, GroupEnded):
            del self._groups[group.id]
        elif event.fatal:
            group.closing = True
        return job

    def _dismiss_all(self) -> None:
        """Lets running groups finish tidying the store. Those that are still starting hold nothing."""
        for group in self._groups.values():
            if not group.closing:
                self.dismiss(group.id)
        deadline = time.monotonic() + _FAREWELL_SECONDS
        while any(group.ready for group in self._groups.values()) and time.monotonic() < deadline:
            self.poll()
