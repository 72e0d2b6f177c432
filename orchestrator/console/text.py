"""Formats text for terminals and logs. Captions, names and paths are never read as markup or as control codes."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, cast

from rich.console import Console

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


class ForgivingStream:
    """Wraps a stream, and drops its output once writing fails, as when its terminal has closed or its disk is full."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._forgiving():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._forgiving():
            self._stream.flush()

    @contextlib.contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            with contextlib.suppress(OSError):
                _silence(self._stream)


def _silence(stream: IO[str]) -> None:
    """Redirects the file descriptor to the null device, or Python would fail on flushing the buffer at exit."""
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Stops printing, since a reader such as `head` has closed the pipe."""
        self.quiet = True
        _silence(self.file)


def console(*, stderr: bool = False, quiet: bool = False, forgiving: bool = False) -> Console:
    """Returns a plain console. `forgiving` ignores write errors, since progress matters less than the work."""
    plain: dict[str, Any] = {"markup": False, "emoji": False, "highlight": False, "soft_wrap": True}
    made = _Console(
        stderr=stderr, quiet=quiet, force_jupyter=False, **plain
    )  # in Jupyter, rich makes each line an output
    if forgiving:
        made.file = cast(IO[str], ForgivingStream(made.file))
    return made


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours:02d}h"
    if hours:
        return f"{hours}h {minutes:02d}m"
    return f"{minutes}m {seconds:02d}s" if minutes else f"{seconds}s"


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
