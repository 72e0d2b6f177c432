"""One worker, in a thread of this process. The stages take turns on its device."""

import atexit
import contextlib
import queue
import threading

from orchestrator.backends import local_resources
from orchestrator.scheduler import Shape
from schemas.config import Config
from schemas.events import Event, GroupEnded
from schemas.jobs import Job, Workplace


class _ThreadLink:
    def __init__(self, group: int, events: queue.SimpleQueue[Event], stop: threading.Event) -> None:
        self.group = group
        self.jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._events = events
        self._stop = stop

    def next_job(self) -> Job | None:
        return self.jobs.get()

    def emit(self, event: Event) -> None:
        self._events.put(event)

    def stop_requested(self) -> bool:
        return self._stop.is_set()


class SequentialBackend:
    name = "sequential"

    def __init__(self, config: Config) -> None:
        self.resources = local_resources(config, concurrent=False)
        self._workplace = Workplace.of(config, self.resources.device)
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._stop = threading.Event()
        self._links: dict[int, _ThreadLink] = {}

    def start_group(self, group: int, shape: Shape) -> None:
        self._links[group] = link = _ThreadLink(group, self._events, self._stop)
        thread = threading.Thread(target=self._work, args=(link,), daemon=True)
        thread.start()
        atexit.register(thread.join)  # an interpreter that ends while the thread is inside torch aborts

    def _work(self, link: _ThreadLink) -> None:
        from workers.failures import describe_failure

        try:
            from workers.training.team import Team
            from workers.worker import serve

            serve(self._workplace, Team(self._workplace.device), link)
        except BaseException as error:
            link.emit(GroupEnded(group=link.group, error=describe_failure(error).message))
        else:
            link.emit(GroupEnded(group=link.group))

    def send(self, group: int, job: Job | None) -> None:
        self._links[group].jobs.put(job)

    def request_stop(self) -> None:
        self._stop.set()

    def events(self, timeout: float) -> list[Event]:
        events = []
        with contextlib.suppress(queue.Empty):
            events.append(self._events.get(timeout=timeout))
            while True:
                events.append(self._events.get_nowait())
        return events

    def close(self) -> None:
        self._stop.set()
        for link in self._links.values():
            link.jobs.put(None)
