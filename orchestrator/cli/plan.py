"""The `plan` command."""

import dataclasses
import json
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from orchestrator.cli.common import (
    BackendOption,
    ConfigArgument,
    HeadOption,
    JsonOption,
    SetOption,
    StageOption,
    print_table,
    say,
)
from orchestrator.console.text import counted, duration
from schemas.config.loading import load_config, parse_overrides
from schemas.log import logger

if TYPE_CHECKING:
    from orchestrator.api.plan import Plan

app = typer.Typer()


@app.command()
def plan(
    config: ConfigArgument,
    backend: BackendOption = "auto",
    address: HeadOption = None,
    gpus: Annotated[int | None, typer.Option(help="Plan for this many GPUs, wherever they are.")] = None,
    stage: StageOption = None,
    assignments: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show parameters, memory, disk, devices and the order of jobs, without training."""
    loaded = load_config(config, parse_overrides(assignments or []))
    from orchestrator.api.plan import make_plan

    made = make_plan(loaded, backend, address, gpus, stage)
    if as_json:
        print(json.dumps(dataclasses.asdict(made)))
        return
    say(f"Device: {made.where}\n")
    rows = [
        [
            needs.name,
            f"{needs.parameters:,}",
            f"{needs.step:,}/{needs.steps:,}",
            f"{needs.jobs:,}",
            f"{needs.devices:,}",
            *map(decimal, (needs.memory, needs.version_bytes, needs.kept_bytes)),
        ]
        for needs in made.stages
    ]
    print_table(["stage", "parameters", "step", "jobs", "devices", "memory each", "a version", "kept"], rows)
    _print_disk(made, remote="://" in (loaded.data.prepared or loaded.store))
    _print_phases(made)
    for warning in made.warnings:
        logger.warning(warning)


def _print_disk(made: "Plan", *, remote: bool) -> None:
    if (data := made.data) is None:
        return
    cached = data.embeddings * (data.embedding_mode != "computed")
    text = f" and {decimal(cached)} of text embeddings" if cached else ""
    say(f"\nPrepared data: {'' if data.measured else 'about '}{decimal(data.images)} of images{text}")
    if data.embedding_mode == "computed":
        say(f"Workers compute the text embeddings, which would take {decimal(data.embeddings)}.")
    say(f"Disk in all: about {decimal(data.images + cached + sum(stage.kept_bytes for stage in made.stages))}")
    if remote:
        say(f"Cache on each node: at least {decimal(data.cache)}")


def _print_phases(made: "Plan") -> None:
    say("\nOrder of jobs:" if made.phases else "\nEvery stage has reached its steps.")
    total = sum(phase.seconds for phase in made.phases)
    for number, phase in enumerate(made.phases, 1):
        unit = "GPU" if made.unit == "GPU" else "worker"
        stages = ", ".join(f"{name} on {counted(workers, unit)}" for name, workers in phase.workers.items())
        how = "" if len(phase.workers) == 1 else ", in turns" if phase.in_turns else ", at once"
        length = duration(phase.seconds) if made.measured else f"{phase.seconds / total:.0%} of the time"
        say(f"{number}. {stages}{how}: {length}, to the end of {' and '.join(phase.finishing)}")
    if made.phases and not made.measured:
        say("The shares follow from the models' arithmetic. Training measures them, and corrects `devices: auto`.")
