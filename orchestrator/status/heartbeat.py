"""Tells `status`, through the store, that a driver is alive and what its stages are doing."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple, Self

import psutil

from schemas.errors import StoreError
from schemas.events import Failure
from schemas.records.run import Heartbeat, StageState
from workers.store import RunStore

_INTERVAL_SECONDS = 10
_STALE_SECONDS = 60


class StageActivity(NamedTuple):
    """What a stage is doing, as its heartbeat reports it."""

    state: StageState
    failure: Failure | None
    waiting_for: str | None
    step: int
    saved_step: int


States = Mapping[str, StageActivity]


def _without_steps(states: States) -> States:
    return {name: activity._replace(step=0, saved_step=0) for name, activity in states.items()}


def is_alive(heartbeat: Heartbeat) -> bool:
    if time.time() - heartbeat.time > _STALE_SECONDS:
        return False
    if heartbeat.host != socket.gethostname():
        return True
    try:
        return psutil.Process(heartbeat.pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


class HeartbeatWriter:
    """Writes the heartbeats from a background thread, so that a slow store never holds up the driver."""

    def __init__(self, store: RunStore, start: int, after_first: Callable[[], None]) -> None:
        self._store = store
        self._start = start
        self._after_first = after_first
        self._states: States = {}
        self._changed = threading.Event()
        self._ending = False
        self._thread = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ending = True
        self._changed.set()
        self._thread.join(_INTERVAL_SECONDS)

    def update(self, states: States) -> None:
        """A change of state is written at once, and a change of step with the next regular heartbeat."""
        before, self._states = self._states, states
        if _without_steps(before) != _without_steps(states):
            self._changed.set()

    def _beat(self) -> None:
        began = time.monotonic()
        ending = False
        first = True
        while not ending:
            # The last heartbeat says how long a killed start has lived, so a young one beats faster.
            self._changed.wait(min(max((time.monotonic() - began) / 4, 1), _INTERVAL_SECONDS))
            self._changed.clear()
            ending = self._ending
            for name, news in self._states.items():
                if ending and news.state in ("running", "waiting"):
                    news = news._replace(state="stopped", failure=None, waiting_for=None)
                beat = Heartbeat(
                    state=news.state,
                    error=news.failure and news.failure.message,
                    error_kind=news.failure and news.failure.kind,
                    waiting_for=news.waiting_for,
                    time=time.time(),
                    host=socket.gethostname(),
                    pid=os.getpid(),
                    start=self._start,
                    step=news.step,
                    saved_step=news.saved_step,
                )
                with contextlib.suppress(OSError, StoreError):  # a store that is really down fails the next publish
                    self._store.stage(name).beat(beat)
            if first and self._states:
                first = False
                self._after_first()
