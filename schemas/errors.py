"""Defines the errors that users see. Each message names the cause and the remedy."""

import difflib
from collections.abc import Iterable

from schemas.urls import without_url_secrets


class CascadeError(Exception):
    """The base class of every expected failure. The command line prints these without a traceback."""

    exit_status = 1

    def __init__(self, message: str = "") -> None:
        super().__init__(without_url_secrets(message))


class RunError(CascadeError):
    """Training, or reading a run, failed."""


class Diverged(RunError):
    """A stage's loss or weights are no longer finite."""


class StoreError(RunError):
    """The store is full, unreachable or closed to this user. This says nothing of what it holds."""


class UsageError(CascadeError):
    """The config, the data or the arguments are wrong."""

    exit_status = 2


class Stopped(CascadeError):
    """Training stopped on request, with its work saved."""

    exit_status = 75

    def _render_traceback_(self) -> list[str]:
        """IPython shows these lines in place of a traceback, which would look like a crash."""
        return [str(self)]


def suggest(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence that offers the nearest choice, or else lists them all."""
    choices = list(choices)
    if near := difflib.get_close_matches(word, choices, n=1, cutoff=0.7):
        return f"Did you mean '{near[0]}'?"
    return f"Choose from: {', '.join(choices)}."


def some(names: Iterable[str], most: int = 3) -> str:
    """Lists the first few names, and counts the rest."""
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
