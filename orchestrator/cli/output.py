"""What the commands share: their arguments, and their ways of printing."""

from typing import Annotated

import typer
from rich.table import Table

from orchestrator.run import Run, open_store
from orchestrator.terminal import console, printable

RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="A run's store (a folder or URL), or its config.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON alone.")]


def say(text: str) -> None:
    console().print(printable(text))


def warn(text: str) -> None:
    console(stderr=True).print(printable(text), style="yellow")


def store_warning(text: str) -> None:
    warn(f"Warning: {text}")


def open_run(run: str) -> Run:
    return Run(*open_store(run, warn=store_warning))


def print_table(headers: list[str], rows: list[list[str]]) -> None:
    table = Table(*headers, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(printable, row))
    out = console()
    if not out.is_terminal:
        out.width = 1000  # a log or a pipe gets whole lines
    out.print(table)
