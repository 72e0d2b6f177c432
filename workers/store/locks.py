"""Locks out other writers on a store that cannot atomically create a file only if it is absent.

Each command writes its own claim, and then lists the other claims. Of two commands that do so concurrently, at least
one sees the other and withdraws. The next command deletes a dead command's claim. A writer checks its own claim before
each commit, so one that was wrongly taken for dead commits nothing more.
"""

import contextlib
import os
import random
import secrets
import socket
import threading
import time
from typing import Self

import psutil

from schemas.errors import RunError, StoreError
from schemas.log import logger
from schemas.records.run import Record
from workers.io.object_store import Files

_HEARTBEAT_SECONDS = 5
_STALE_SECONDS = 60
_POLL_SECONDS = 0.5
_MAX_ATTEMPTS = 5


class Locked(RunError):
    """Another command holds the lock."""


class _Claim(Record):
    host: str
    pid: int
    process_began: float  # distinguishes the process from a later one with the same id


def _claim_path(name: str, writer: str) -> str:
    return f"locks/{name}/{writer}.json"


def holds_lock(files: Files, name: str, writer: str) -> bool:
    return files.read(_claim_path(name, writer)) is not None


class WriterLock:
    """Holds the lock within `with`. Entering may wait a minute for another host's heartbeat, and may raise `Locked`."""

    def __init__(self, files: Files, name: str, writer: str) -> None:
        self._files = files
        self._name = name
        self._writer = writer
        self._released = threading.Event()
        self._heartbeat_thread = threading.Thread(target=self._send_heartbeats, daemon=True)

    def __enter__(self) -> Self:
        claim = _Claim(host=socket.gethostname(), pid=os.getpid(), process_began=psutil.Process().create_time())
        for _ in range(_MAX_ATTEMPTS):
            for other in self._others():
                self._refuse_if_alive(other)
            self._files.write(_claim_path(self._name, self._writer), claim.model_dump_json().encode())
            if not self._others():
                self._heartbeat_thread.start()
                return self
            self._delete(self._writer)
            time.sleep(random.SystemRandom().uniform(0, 4 * _POLL_SECONDS))  # so that one of the two comes first
        raise self._refusal(None)

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._heartbeat_thread.join(_HEARTBEAT_SECONDS)
        with contextlib.suppress(StoreError):  # the next command deletes a claim that is left
            self._delete(self._writer)

    def _others(self) -> list[str]:
        names = self._files.names(f"locks/{self._name}")
        return [name.removesuffix(".json") for name in names if name.endswith(".json") and self._writer not in name]

    def _heartbeat_path(self, writer: str) -> str:
        """The heartbeat has its own file, since rewriting the claim could bring back one that was deleted."""
        return f"locks/{self._name}/{writer}.beat"

    def _send_heartbeats(self) -> None:
        while not self._released.wait(_HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError, StoreError):
                self._files.write(self._heartbeat_path(self._writer), secrets.token_hex(8).encode())

    def _delete(self, writer: str) -> None:
        self._files.delete(_claim_path(self._name, writer))
        self._files.delete(self._heartbeat_path(writer))

    def _refuse_if_alive(self, other: str) -> None:
        claim = self._files.read_record(_claim_path(self._name, other), _Claim)
        if claim and (_runs_here(claim) if claim.host == socket.gethostname() else self._has_heartbeat(other, claim)):
            raise self._refusal(claim)
        self._delete(other)

    def _has_heartbeat(self, other: str, claim: _Claim) -> bool:
        """Waits for the heartbeat to change instead of reading a time, as two machines' clocks may differ."""
        logger.warning(
            f"A command on {claim.host} has been writing here. Waiting up to {_STALE_SECONDS} s to see if it is alive."
        )
        beat = self._files.read(self._heartbeat_path(other))
        deadline = time.monotonic() + _STALE_SECONDS
        while time.monotonic() < deadline and holds_lock(self._files, self._name, other):
            time.sleep(_POLL_SECONDS)
            if self._files.read(self._heartbeat_path(other)) not in (beat, None):
                return True
        return False

    def _refusal(self, claim: _Claim | None) -> Locked:
        who = f" (process {claim.pid} on {claim.host})" if claim else ""
        return Locked(
            f"Another command{who} is writing to {self._files.location(self._name)}. This store has no conditional "
            "writes, so it takes one at a time. Stop that command first, or give each its own --stage."
        )


def _runs_here(claim: _Claim) -> bool:
    try:
        process = psutil.Process(claim.pid)
        # The reported start time moves a little when the clock is set.
        return abs(process.create_time() - claim.process_began) < 2 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
