"""Runs jobs without Ray."""

import atexit
import contextlib
import contextvars
import queue
import threading
from collections.abc import Sequence

from orchestrator.backends import Backend, local_pool, local_resources
from orchestrator.scheduler.resources import NewGroup, Pool
from schemas.config.run import Config
from schemas.events import Event, GroupEnded, Message
from schemas.jobs import Job, WorkerConfig
from workers.runtime.process import gc_paused


class _ThreadLink:
    def __init__(self, group: int, messages: queue.SimpleQueue[Message]) -> None:
        self.jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self.stop = threading.Event()
        self._group = group
        self._messages = messages

    def next_job(self) -> Job | None:
        return self.jobs.get()

    def emit(self, event: Event) -> None:
        self._messages.put((self._group, event))

    def stop_requested(self) -> bool:
        return self.stop.is_set()


class SequentialBackend(Backend):
    """Runs one worker, in a thread of this process. The stages take turns on its device."""

    name = "sequential"

    def __init__(self, config: Config) -> None:
        self.resources = local_resources(config, concurrent=False)
        self._worker_config = WorkerConfig.of(config, self.resources.device)
        self._pool = local_pool(config, self.resources)
        self._messages: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._links: dict[int, _ThreadLink] = {}

    def pools(self) -> Sequence[Pool]:
        return [self._pool]

    def start_group(self, group: int, new: NewGroup) -> None:
        from workers.runtime.devices import release_cpu_threads

        release_cpu_threads()
        self._links[group] = link = _ThreadLink(group, self._messages)
        # With this thread's context, the worker logs to this run's display.
        thread = threading.Thread(target=contextvars.copy_context().run, args=(self._work, link), daemon=True)
        thread.start()
        atexit.register(thread.join)  # an interpreter that ends while the thread is inside torch aborts

    def _work(self, link: _ThreadLink) -> None:
        from workers.runtime.failures import describe_failure

        try:
            with gc_paused():
                from workers.distributed.process_group import ProcessGroup
                from workers.worker import serve

            serve(self._worker_config, ProcessGroup(self._worker_config.device), link)
        except BaseException as error:
            link.emit(GroupEnded(error=describe_failure(error).message))
        else:
            link.emit(GroupEnded())

    def send(self, group: int, job: Job) -> None:
        self._links[group].jobs.put(job)

    def stop_group(self, group: int) -> None:
        self._links[group].stop.set()
        self._links[group].jobs.put(None)

    def abort(self, group: int) -> None:
        """Asks the worker to stop, since a thread cannot be killed."""
        self.stop_group(group)

    def messages(self, timeout: float) -> list[Message]:
        messages = []
        with contextlib.suppress(queue.Empty):
            messages.append(self._messages.get(timeout=timeout))
            while True:
                messages.append(self._messages.get_nowait())
        return messages

    def close(self) -> None:
        for group in self._links:
            self.stop_group(group)
