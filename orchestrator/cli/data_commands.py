"""Defines the commands that come before training: `data`, `prepare` and `plan`."""

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.filesize import decimal

from orchestrator.cli.common import (
    BackendOption,
    ConfigArgument,
    ForceOption,
    GpuMemoryOption,
    GpuTypeOption,
    HeadOption,
    JsonOption,
    SetOption,
    StageOption,
    print_table,
    say,
)
from orchestrator.console.text import counted, duration
from schemas.config.loading import load_config, parse_overrides
from schemas.log import log_to, logger

if TYPE_CHECKING:
    from orchestrator.api.inspect_data import DataReport
    from orchestrator.api.plan import Plan

_MAX_LISTED = 20

app = typer.Typer()


@app.command()
def data(
    config: ConfigArgument,
    dump: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write the examples as the last stage sees them.")
    ] = None,
    sheet: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The contact sheet. Default: beside the config.")
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Read only about this many images of each source.")] = None,
    assignments: SetOption = None,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Read the data, and report their layout, splits, sizes, captions and skipped files."""
    from orchestrator.api.inspect_data import default_sheet, inspect_data

    loaded = load_config(config, parse_overrides(assignments or []))
    report = inspect_data(loaded, sheet or default_sheet(config), dump, limit, force=force, quiet=as_json)
    if as_json:
        print(json.dumps(_as_json(report)))
        return
    _print_report(report)
    if report.contact_sheet:
        say(f"Wrote a contact sheet to {report.contact_sheet}")
    if dump:
        say(f"Wrote {counted(report.dumped, 'image')} and their metadata.jsonl to {dump}")
    for warning in report.warnings:
        logger.warning(warning)


def _as_json(report: "DataReport") -> dict[str, Any]:
    return {
        "layout": "+".join(dict.fromkeys(source.layout for source in report.sources)),
        "examples": report.train + report.validation,
        "splits": {"train": report.train, "validation": report.validation, "test": sum(s.test for s in report.sources)},
        "skipped": [item.model_dump() for item in report.skipped],
        "sizes": report.sizes,
        "captions": report.captions,
        "missing_captions": report.missing_captions,
        "truncated_captions": report.truncated_captions,
        "sources": [source.model_dump() for source in report.sources],
        "stages": [dataclasses.asdict(stage) for stage in report.stages],
        "warnings": report.warnings,
        "partial": report.partial,
        "contact_sheet": report.contact_sheet and str(report.contact_sheet),
    }


def _print_report(report: "DataReport") -> None:
    from orchestrator.console.data_summary import describe_source

    for source in report.sources:
        with log_to(lambda record: say(record.getMessage())):
            describe_source(source)
    if report.partial:
        say("Only a part of the data was read, because of --limit.")
    if report.sizes:
        say("Shorter sides: from {smallest:,} to {largest:,} px, with a median of {median:,}".format(**report.sizes))
    cut = "" if report.truncated_captions is None else f", {report.truncated_captions:,} cut"
    say(f"Captions: {report.captions:,} distinct{cut}; {counted(report.missing_captions, 'image')} without any\n")
    rows = [[name, *(f"{count:,}" for count in counts)] for name, *counts in map(dataclasses.astuple, report.stages)]
    print_table(
        ["stage", "train", "validation", "enlarged", "below min_size", "copies of held-out", "cut by over 1/4"], rows
    )
    if report.skipped:
        say("")
        print_table(["skipped", "reason"], [[item.source, item.reason] for item in report.skipped[:_MAX_LISTED]])
        if len(report.skipped) > _MAX_LISTED:
            say(f"and {len(report.skipped) - _MAX_LISTED:,} more, which --json lists")
    say("")


@app.command()
def prepare(
    config: ConfigArgument,
    address: HeadOption = None,
    assignments: SetOption = None,
    repair: Annotated[bool, typer.Option("--repair", help="Check all shards, and make damaged ones again.")] = False,
) -> None:
    """Prepare the data ahead of training, on CPUs alone if need be."""
    from orchestrator.api.prepare import prepare

    prepare(config, address=address, overrides=parse_overrides(assignments or []), repair=repair)


@app.command()
def plan(
    config: ConfigArgument,
    backend: BackendOption = "auto",
    address: HeadOption = None,
    gpus: Annotated[int | None, typer.Option(help="Plan for this many GPUs, wherever they are.")] = None,
    gpu_memory: GpuMemoryOption = None,
    gpu_type: GpuTypeOption = None,
    stage: StageOption = None,
    assignments: SetOption = None,
    measure: Annotated[
        bool, typer.Option("--measure", help="Time a few real steps here, for hours and peak memory.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Show parameters, memory, disk, devices and the order of jobs, without training."""
    loaded = load_config(config, parse_overrides(assignments or []))
    from orchestrator.api.plan import plan

    run_plan = plan(
        loaded,
        backend=backend,
        address=address,
        gpus=gpus,
        gpu_memory=gpu_memory,
        gpu_type=gpu_type,
        stages=stage,
        measure=measure,
    )
    if as_json:
        print(json.dumps(dataclasses.asdict(run_plan)))
        return
    say(f"Device: {run_plan.where}\n")
    rows = []
    for s in run_plan.stages:
        sizes = map(decimal, (s.memory, s.version_bytes, s.kept_bytes))
        rows.append([s.name, f"{s.parameters:,}", f"{s.step:,}/{s.steps:,}", f"{s.jobs:,}", f"{s.devices:,}", *sizes])
    print_table(["stage", "parameters", "step", "jobs", "devices", "memory each", "a checkpoint", "kept"], rows)
    _print_disk(run_plan, remote="://" in (loaded.data.prepared or loaded.store))
    _print_phases(run_plan)
    _print_measurements(run_plan)
    _print_hours(run_plan)
    for warning in run_plan.warnings:
        logger.warning(warning)


def _print_disk(run_plan: "Plan", *, remote: bool) -> None:
    if (data := run_plan.data) is None:
        return
    cached = 0 if data.embedding_mode == "computed" else data.embeddings
    text = f" and {decimal(cached)} of text embeddings" if cached else ""
    say(f"\nPrepared data: {'' if data.measured else 'about '}{decimal(data.images)} of images{text}")
    if data.embedding_mode == "computed":
        say(f"Workers compute the text embeddings, which would take {decimal(data.embeddings)}.")
    say(f"Disk in all: about {decimal(data.images + cached + sum(stage.kept_bytes for stage in run_plan.stages))}")
    if remote:
        say(f"Cache on each node: at least {decimal(data.cache)}")


def _print_phases(run_plan: "Plan") -> None:
    say("\nOrder of jobs:" if run_plan.phases else "\nEvery stage has reached its steps.")
    total = sum(phase.seconds for phase in run_plan.phases)
    for number, phase in enumerate(run_plan.phases, 1):
        unit = "GPU" if run_plan.unit == "GPU" else "worker"
        stages = ", ".join(f"{name} on {counted(workers, unit)}" for name, workers in phase.workers.items())
        how = "" if len(phase.workers) == 1 else ", in turns" if phase.in_turns else ", at once"
        length = duration(phase.seconds) if run_plan.measured else f"{phase.seconds / total:.0%} of the time"
        say(f"{number}. {stages}{how}: {length}, after which {' and '.join(phase.finishing)} will be done")
    if run_plan.phases and not run_plan.measured:
        say("The shares are estimated from the models' FLOPs. --measure times a few steps, and gives hours.")


def _print_measurements(run_plan: "Plan") -> None:
    measured = {stage.name: stage.measurement for stage in run_plan.stages if stage.measurement}
    if not measured:
        return
    device = next(iter(measured.values())).device
    say(f"\nMeasured on this machine ({device}), with one worker and after warming up:")
    rows = []
    for name, m in measured.items():
        sizes = [f"{m.local_batch:,}", f"{m.micro_batch_size:,}", m.precision, str(m.steps)]
        mfu = "-" if m.mfu is None else f"{m.mfu:.0%}"
        rows.append([name, *sizes, f"{m.seconds_per_step:.3g} s", decimal(m.peak_memory), mfu])
    memory = "process memory" if device == "cpu" else "peak memory"
    print_table(["stage", "batch", "micro-batch", "precision", "steps", "a step", memory, "MFU"], rows)
    if device == "cpu":
        say("The process also holds Python and its libraries, which the estimate of memory above leaves out.")
    if any(workers > 1 for phase in run_plan.phases for workers in phase.workers.values()):
        say("Not measured: the all-reduce, which is estimated for a fast link, and the memory that sharding saves.")


def _print_hours(run_plan: "Plan") -> None:
    if not run_plan.hours:
        return
    source = "those steps" if any(stage.measurement for stage in run_plan.stages) else "the last checkpoints"
    say(f"\nExtrapolated from {source}, for devices like the one that was timed:")
    totals = [(stage.name, stage.hours, stage.gpu_hours) for stage in run_plan.stages]
    totals.append(("the run", run_plan.hours, run_plan.gpu_hours))
    rows = [[name, _hours(hours), _hours(gpu_hours)] for name, hours, gpu_hours in totals]
    print_table(["stage", "hours", "GPU-hours"], rows)
    say("These count training steps only. Preparing data, starting, saving, previews and evaluation come on top.")


def _hours(hours: float | None) -> str:
    if hours is None:
        return "-"
    return f"{hours:,.0f}" if hours >= 100 else f"{hours:.3g}"
