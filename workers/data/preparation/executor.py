"""Defines the executors that run preparation tasks, and an ordered parallel map that keeps them busy."""

import collections
import concurrent.futures
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, TypeVar

from schemas.errors import Stopped

T = TypeVar("T")
R = TypeVar("R")

_TICK_SECONDS = 0.5
_MIN_THREADS, _MAX_THREADS = 8, 1024


class TaskContext:
    """The state that an executor's process keeps between tasks, such as a loaded text encoder."""

    def __init__(self, device: str = "cpu") -> None:
        self.device = device
        self.kept: dict[str, Any] = {}
        self.closed = False

    def check(self) -> None:
        """Raises `Stopped` once the executor is closed, since a task that runs in a thread cannot be killed."""
        if self.closed:
            raise Stopped


class TaskExecutor(Protocol):
    """Runs up to `size` tasks concurrently."""

    size: int

    def call(self, function: Callable[[T, TaskContext], R], task: T) -> R:
        """Runs a task and waits for its result. Many threads call this concurrently."""

    def close(self) -> None:
        """Stops the tasks that are still running."""


class ExecutorFactory(Protocol):
    """Creates an executor that suits the number of images or captions to prepare."""

    def for_images(self, count: int) -> TaskExecutor: ...

    def for_networks(self, count: int) -> tuple[TaskExecutor, int]:
        """Returns an executor for a text encoder or an autoencoder, and the number of captions worth one call."""


# It is called with what is being prepared, the count done and the total. It may raise to stop the preparation.
ProgressCallback = Callable[[str, int, int], None]


def ordered_map(
    work: Callable[[T], R], items: Iterable[T], concurrency: int = 1, tick: Callable[[], None] = lambda: None
) -> Iterator[R]:
    """Works like `map` in threads, reading only a few items ahead. It calls `tick` at least every half second."""
    threads = min(max(2 * concurrency, _MIN_THREADS), _MAX_THREADS)
    pool = concurrent.futures.ThreadPoolExecutor(threads)
    pending = collections.deque[concurrent.futures.Future[R]]()

    def first() -> R:
        while True:
            tick()
            if concurrent.futures.wait([pending[0]], _TICK_SECONDS).done:
                return pending.popleft().result()

    try:
        for item in items:
            pending.append(pool.submit(work, item))
            while pending and (len(pending) >= 2 * threads or pending[0].done()):
                yield first()
        while pending:
            yield first()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
