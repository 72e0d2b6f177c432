"""Carries jobs from the driver to its Ray workers, and their events back."""

import asyncio
import contextlib
import threading
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import ray

from schemas.events import Event, GroupEnded, Message, Progress, Working
from schemas.jobs import Job, WorkerConfig


@dataclass
class _GroupChannel:
    jobs: defaultdict[int, asyncio.Queue[Job | None]] = field(default_factory=lambda: defaultdict(asyncio.Queue))
    workers: list[Any] = field(default_factory=list)
    aborted: bool = False
    nodes: set[str] = field(default_factory=set)
    stopped: asyncio.Event = field(default_factory=asyncio.Event)
    master_address: asyncio.Future[tuple[str, int]] = field(default_factory=asyncio.Future)


class MessageBroker:
    """The Ray actor that holds a queue of jobs for each rank, and one queue of events for the driver."""

    def __init__(self) -> None:
        self._channels: defaultdict[int, _GroupChannel] = defaultdict(_GroupChannel)
        self._messages: asyncio.Queue[Message] = asyncio.Queue()

    async def set_worker_config(self, worker_config: WorkerConfig) -> None:
        self._worker_config = worker_config

    async def register(self, group: int, worker: Any, node: str) -> WorkerConfig:
        """Registers a worker and returns its config. That holds credentials, and Ray would log a trainer's config."""
        self._channels[group].workers.append(worker)
        self._channels[group].nodes.add(node)
        if self._channels[group].aborted:
            ray.kill(worker)
        return self._worker_config

    async def set_master_address(self, group: int, host: str, port: int) -> None:
        self._channels[group].master_address.set_result((host, port))

    async def master_address(self, group: int) -> tuple[str, int]:
        return await self._channels[group].master_address

    async def send(self, group: int, workers: int, job: Job | None) -> None:
        """Queues the job for every rank. None tells the group to stop."""
        for rank in range(workers):
            self._channels[group].jobs[rank].put_nowait(job)
        if job is None:
            self._channels[group].stopped.set()

    async def next_job(self, group: int, rank: int) -> Job | None:
        return await self._channels[group].jobs[rank].get()

    async def until_stopped(self, group: int) -> None:
        await self._channels[group].stopped.wait()

    async def abort(self, group: int) -> None:
        self._channels[group].aborted = True
        for worker in self._channels[group].workers:
            ray.kill(worker)

    async def groups_on(self, nodes: Collection[str]) -> dict[int, str]:
        """Maps each group that has a worker on one of these nodes to that node."""
        return {group: node for group, channel in self._channels.items() for node in channel.nodes if node in nodes}

    async def emit(self, group: int, event: Event) -> None:
        self._messages.put_nowait((group, event))
        if isinstance(event, GroupEnded) and (channel := self._channels.pop(group, None)):
            # This ends the calls that the group's workers left waiting.
            channel.stopped.set()
            for jobs in channel.jobs.values():
                jobs.put_nowait(None)

    async def messages(self, timeout: float) -> list[Message]:
        messages = []
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                messages.append(await self._messages.get())
        while not self._messages.empty():
            messages.append(self._messages.get_nowait())
        return messages


class ActorLink:
    """A worker's connection to the broker. Ranks wait here for jobs, since a collective would time out."""

    def __init__(self, broker: Any, group: int, rank: int) -> None:
        self._broker = broker
        self._group = group
        self._rank = rank
        self._stop = threading.Event()
        broker.until_stopped.remote(group).future().add_done_callback(lambda _: self._stop.set())

    def next_job(self) -> Job | None:
        job: Job | None = ray.get(self._broker.next_job.remote(self._group, self._rank))
        return job

    def emit(self, event: Event) -> None:
        sent = self._broker.emit.remote(self._group, event)
        if not isinstance(event, Progress | Working):  # an async actor keeps the order only of calls that are awaited
            ray.get(sent)

    def stop_requested(self) -> bool:
        return self._stop.is_set()
