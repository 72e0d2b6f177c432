"""What preparation asks of whoever lends it processes, and how it keeps them busy."""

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
    """What a helper keeps from task to task."""

    def __init__(self, device: str = "cpu") -> None:
        self.device = device
        self.kept: dict[str, Any] = {}
        self.closed = False

    def check(self) -> None:
        """Lets a task in a thread end early, as nothing can kill it."""
        if self.closed:
            raise Stopped


class TaskExecutor(Protocol):
    size: int
    """How many tasks they take at once."""

    def call(self, function: Callable[[T, TaskContext], R], task: T) -> R:
        """Waits for the result. Called from many threads."""

    def close(self) -> None:
        """Ends the tasks that still run."""


class ExecutorFactory(Protocol):
    def for_images(self, count: int) -> TaskExecutor: ...

    def for_text(self, count: int) -> tuple[TaskExecutor, int]:
        """Also says how many captions make one call worth its cost."""


# Called with what is being prepared, the count done and the total. It may raise, to give up.
Report = Callable[[str, int, int], None]


def in_order(work: Callable[[T], R], items: Iterable[T], at_once: int, tick: Callable[[], None]) -> Iterator[R]:
    """Like `map`, in threads, taking only a few items ahead. `tick` is called at least every half second."""
    threads = min(max(2 * at_once, _MIN_THREADS), _MAX_THREADS)
    pool, pending = concurrent.futures.ThreadPoolExecutor(threads), collections.deque[concurrent.futures.Future[R]]()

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
