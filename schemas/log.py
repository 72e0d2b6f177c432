"""Messages for the user. All three packages log them to one logger, and the caller chooses where they go.

`train` sends them to its progress display, the command line prints them, and a Ray worker forwards them to the driver.
Without any of these, a warning becomes a Python warning.
"""

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar

Destination = Callable[[logging.LogRecord], None]

# Two runs in one process each keep their own messages. A thread that has chosen no destination uses the newest one.
_chosen: ContextVar[Destination | None] = ContextVar("destination", default=None)
_open: list[Destination] = []


def _as_python_warning(record: logging.LogRecord) -> None:
    if record.levelno >= logging.WARNING:
        warnings.warn(record.getMessage(), stacklevel=1)


class _Router(logging.Handler):
    def handle(self, record: logging.LogRecord) -> bool:
        (_chosen.get() or next(reversed(_open.copy()), _as_python_warning))(record)
        return True


logger = logging.getLogger("cascade")
logger.setLevel(logging.INFO)
logger.addHandler(_Router())
logger.propagate = False  # a handler on the root logger would show every message a second time


@contextlib.contextmanager
def log_to(destination: Destination) -> Iterator[None]:
    """Sends the messages of this thread, and of threads without a destination of their own, to `destination`."""
    _open.append(destination)
    token = _chosen.set(destination)
    try:
        yield
    finally:
        _chosen.reset(token)
        _open.remove(destination)


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Drops the messages of this thread alone."""
    token = _chosen.set(lambda _: None)
    try:
        yield
    finally:
        _chosen.reset(token)
