"""The actor through which the driver and its Ray workers talk, and a worker's end of that."""

import asyncio
import contextlib
import threading
from collections import defaultdict
from typing import Any

import ray

from schemas.events import Event, Progress
from schemas.jobs import Job, Workplace


class Switchboard:
    def __init__(self) -> None:
        self._jobs: defaultdict[tuple[int, int], asyncio.Queue[Job | None]] = defaultdict(asyncio.Queue)
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._stop = asyncio.Event()

    async def set_workplace(self, workplace: Workplace) -> None:
        self._workplace = workplace

    async def workplace(self) -> Workplace:
        """It holds credentials, so it travels here and not in a trainer's config, which Ray shows and logs."""
        return self._workplace

    async def send(self, group: int, workers: int, job: Job | None) -> None:
        for rank in range(workers):
            self._jobs[group, rank].put_nowait(job)

    async def next_job(self, group: int, rank: int) -> Job | None:
        return await self._jobs[group, rank].get()

    async def emit(self, event: Event) -> None:
        self._events.put_nowait(event)

    async def events(self, timeout: float) -> list[Event]:
        events = []
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                events.append(await self._events.get())
        while not self._events.empty():
            events.append(self._events.get_nowait())
        return events

    async def request_stop(self) -> None:
        self._stop.set()

    async def until_stop(self) -> None:
        await self._stop.wait()


class ActorLink:
    """Every rank waits here for its jobs, rather than in a collective that would time out."""

    def __init__(self, switchboard: Any, group: int, rank: int) -> None:
        self.group = group
        self._switchboard = switchboard
        self._rank = rank
        self._stop = threading.Event()
        switchboard.until_stop.remote().future().add_done_callback(lambda _: self._stop.set())

    def next_job(self) -> Job | None:
        job: Job | None = ray.get(self._switchboard.next_job.remote(self.group, self._rank))
        return job

    def emit(self, event: Event) -> None:
        sent = self._switchboard.emit.remote(event)
        if not isinstance(event, Progress):  # an async actor keeps the order only of calls that are awaited
            ray.get(sent)

    def stop_requested(self) -> bool:
        return self._stop.is_set()
