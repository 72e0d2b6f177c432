"""Defines the arguments and the printing functions that the commands share."""

import logging
from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table

from orchestrator.api import BackendChoice
from orchestrator.console.text import console, printable
from schemas.config.run import DeviceChoice

RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="A run's store (a folder or URL), or its config.")]
ConfigArgument = Annotated[Path, typer.Argument(help="A YAML, JSON or TOML file.")]
BackendOption = Annotated[BackendChoice, typer.Option(help="auto: Ray with an address or several GPUs.")]
HeadOption = Annotated[str | None, typer.Option(help="A Ray cluster's HOST:PORT. Default: RAY_ADDRESS.")]
StageOption = Annotated[list[str] | None, typer.Option(metavar="NAME", help="Train only this stage. Repeatable.")]
SetOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="As in stages.base.steps=2000. Repeatable.")
]
AtOption = Annotated[
    list[str] | None,
    typer.Option(metavar="[STAGE=]WHICH", help="The checkpoint: latest, best, best:METRIC or a step. Repeatable."),
]
DeviceOption = Annotated[DeviceChoice, typer.Option(help="Where to compute.")]
GpuMemoryOption = Annotated[float | None, typer.Option(metavar="GB", help="The memory of each GPU.")]
GpuTypeOption = Annotated[str | None, typer.Option(metavar="NAME", help="Such as H100, in place of --gpu-memory.")]
ForceOption = Annotated[bool, typer.Option("--force", help="Replace files that this command did not write.")]
TrustOption = Annotated[bool, typer.Option("--trust-code", help="Run the code that the store names.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON alone.")]


def say(text: str) -> None:
    console().print(printable(text))


def warn(text: str) -> None:
    console(stderr=True).print(printable(text), style="yellow")


def print_record(record: logging.LogRecord) -> None:
    if record.levelno >= logging.WARNING:
        warn(f"Warning: {record.getMessage()}")
    else:
        say(record.getMessage())


def print_table(headers: list[str], rows: list[list[str]]) -> None:
    table = Table(*headers, box=None, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"  # a narrow terminal would otherwise cut off a key or a number
    for row in rows:
        table.add_row(*map(printable, row))
    out = console()
    if not out.is_terminal:
        out.width = 1000  # a log or a pipe gets whole lines
    out.print(table)
