"""Tells `status`, through the store, that a driver is alive and what its stages are doing."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Mapping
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


States = Mapping[str, StageActivity]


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

    def __init__(self, store: RunStore) -> None:
        self._store = store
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
        if states != self._states:
            self._states = states
            self._changed.set()

    def _beat(self) -> None:
        ending = False
        while not ending:
            self._changed.wait(_INTERVAL_SECONDS)
            self._changed.clear()
            ending = self._ending
            for name, news in self._states.items():
                if ending and news.state in ("running", "waiting"):
                    news = StageActivity("stopped", None, None)
                beat = Heartbeat(
                    state=news.state,
                    error=news.failure and news.failure.message,
                    error_kind=news.failure and news.failure.kind,
                    waiting_for=news.waiting_for,
                    time=time.time(),
                    host=socket.gethostname(),
                    pid=os.getpid(),
                )
                with contextlib.suppress(OSError, StoreError):  # a store that is really down fails the next publish
                    self._store.stage(name).beat(beat)
