"""Turns a time limit, and the signals that ask a program to end, into a request to save and stop."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator

from schemas.errors import Stopped

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP") if hasattr(signal, name)]

STOPPED_EARLY = "Stopped before training began. The same command continues."


class _Interrupt(BaseException):
    """It derives from `BaseException`, so that no `except Exception` mistakes it for a failure."""


class StopRequests:
    """Records whether a signal or the time limit has asked the run to stop."""

    def __init__(self, deadline: float | None) -> None:
        self._deadline = deadline
        self._signal: str | None = None
        self._interrupting = False

    def reason(self) -> str | None:
        overdue = self._deadline is not None and time.monotonic() >= self._deadline
        return self._signal or ("the time limit" if overdue else None)

    @contextlib.contextmanager
    def interrupting(self, message: str = STOPPED_EARLY) -> Iterator[None]:
        """Raises `Stopped` as soon as a signal arrives. Use it around work that has nothing to save."""
        try:
            self._interrupting = True
            yield
        except _Interrupt:
            raise Stopped(message) from None
        finally:
            self._interrupting = False

    def receive(self, number: int, _: object) -> None:
        if self._signal and number == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal = self._signal or signal.Signals(number).name
        if self._interrupting:
            raise _Interrupt


@contextlib.contextmanager
def stop_requests(deadline: float | None) -> Iterator[StopRequests]:
    """Installs the signal handlers. `deadline` is a monotonic time. A second Ctrl-C raises `KeyboardInterrupt`."""
    requests = StopRequests(deadline)
    on_main_thread = threading.current_thread() is threading.main_thread()
    # `nohup` ignores SIGHUP, so that the run outlasts its terminal.
    numbers = [n for n in _SIGNALS if n.name != "SIGHUP" or signal.getsignal(n) != signal.SIG_IGN]
    before = {number: signal.signal(number, requests.receive) for number in numbers} if on_main_thread else {}
    # The process may have inherited a mask that blocks these signals.
    masks = before and hasattr(signal, "pthread_sigmask")
    blocked = signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS) if masks else ()
    try:
        yield requests
    finally:
        if blocked:
            signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
