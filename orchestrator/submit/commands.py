"""Runs a scheduler's own commands. Nothing passes through a shell."""

import shutil
import subprocess
from collections.abc import Iterator

from schemas.errors import RunError, UsageError


def _check_installed(program: str) -> None:
    if shutil.which(program) is None:
        remedy = "Install it" if program == "kubectl" else "Run this on the cluster's login node"
        raise UsageError(f"There is no `{program}` here. {remedy}, or print the job with `submit --dry-run`.")


def output_of(*command: str, text: str = "") -> str:
    """Runs a command without a shell, with `text` as its standard input, and returns its output."""
    _check_installed(command[0])
    done = subprocess.run(command, input=text, capture_output=True, encoding="utf-8", errors="surrogateescape")
    if done.returncode:
        raise RunError(f"{command[0]} failed: {done.stderr.strip() or f'it exited with {done.returncode}'}")
    return done.stdout


def lines_of(*command: str) -> Iterator[str]:
    _check_installed(command[0])
    with subprocess.Popen(command, stdout=subprocess.PIPE, encoding="utf-8", errors="replace") as process:
        yield from process.stdout or ()
    if process.returncode:
        raise RunError(f"{command[0]} exited with {process.returncode}.")
