"""`train`: from a config to a trained run."""

import contextlib
import os
import socket
import time
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import TypeAdapter, ValidationError

from orchestrator.backends import Backend, BackendChoice, check_launch, open_backend
from orchestrator.changes import describe_changes
from orchestrator.display import Display
from orchestrator.driver import Driver
from orchestrator.groups import Groups
from orchestrator.planning import Placement, place_stages, plan_stage
from orchestrator.preflight import Preflight
from orchestrator.preparation import describe_dataset, run_preparation
from orchestrator.run import Run, load
from orchestrator.signals import StopRequest, stop_requests
from orchestrator.stage_books import StageBooks
from orchestrator.terminal import counted
from schemas.config_file import ConfigSource, load_config
from schemas.errors import RunError, Stopped, UsageError
from schemas.fields import Seconds
from schemas.jobs import PrepareJob
from schemas.records import Dataset, Start


def train(
    config: ConfigSource,
    *,
    backend: BackendChoice = "auto",
    address: str | None = None,
    stages: Sequence[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    max_time: float | str | None = None,
    quiet: bool = False,
) -> Run:
    """Starts or resumes a run, and returns it once every stage is done.

    `config` is a file, a mapping or a `Config`. `stages` trains only some of the stages, and `overrides`
    sets keys, as in `{"stages.base.steps": 2000}`. `max_time` is in seconds, or such as `"1h30m"`.
    `quiet` leaves only warnings.

    Raises `UsageError` for a bad config or bad data, `RunError` if a stage fails, and `Stopped` after a
    signal or `max_time`, once the work is saved.
    """
    deadline = _deadline(max_time)
    check_launch(backend, address)
    loaded = load_config(config, overrides)
    with stop_requests(deadline) as signals, Display(quiet=quiet) as display:
        with signals.interrupting():
            run = Preflight(loaded, [stages] if isinstance(stages, str) else stages, display.warn)
            complete = run.is_complete()
            dataset_id = "" if complete else run.dataset_id
        if complete:
            display.say(f"Nothing to do: {run.store.location} has reached its steps.")
        else:
            with contextlib.closing(open_backend(loaded, backend, address)) as opened:
                books, stopped = _drive(run, dataset_id, opened, display, signals.reason)
            _conclude(books, display, stopped=stopped)
    return load(loaded)


def _deadline(max_time: float | str | None) -> float | None:
    try:
        return None if max_time is None else time.monotonic() + TypeAdapter(Seconds).validate_python(max_time)
    except ValidationError:
        raise UsageError(
            f"--max-time: {max_time!r} is not a length of time. Write it as 90s, 15m, 1h30m, 2d or 01:30:00."
        ) from None


def _drive(
    run: Preflight, dataset_id: str, backend: Backend, display: Display, stop: StopRequest
) -> tuple[StageBooks, bool]:
    unfinished = run.unfinished()
    placements, capacity = place_stages(run.config.stages, unfinished, backend.resources, run.previous)
    shapes = {name: placements[name].shape for name in run.names}
    run.store.create()
    _announce(run, backend, display, take_turns=sum(shapes[name].slots for name in unfinished) > capacity)

    with Groups(backend) as groups:
        dataset = run.store.prepared.dataset(dataset_id)
        if dataset is None:
            job = PrepareJob(dataset=dataset_id, config=run.cascade, encoder=run.encoder)
            dataset = run_preparation(
                job, run.store, groups, [shapes[name] for name in unfinished], capacity, display, stop
            )
        describe_dataset(dataset, run.cascade, display)

        start = _record_start(run, backend, placements, dataset)
        for change in start.changes:
            display.say(f"Changed: {change}")
        for name in run.names:
            plan = start.plans[name]
            display.say(
                f"Stage '{name}': {run.config.stage(name).image_size} px, from step {run.standings[name].step:,} of "
                f"{plan.steps:,}, {counted(plan.devices, 'worker')} with {counted(plan.threads, 'thread')}"
            )
        books = StageBooks(start, shapes, run.standings, display)
        Driver(run.store, start, books, capacity, groups, display).run(stop)
        return books, groups.stopping


def _record_start(run: Preflight, backend: Backend, placements: Mapping[str, Placement], dataset: Dataset) -> Start:
    changes = describe_changes(run.previous.config, run.cascade) if run.previous else []
    before = run.store.prepared.dataset(run.previous.dataset) if run.previous else None
    if before and not before.has_examples_of(dataset):
        changes.append(f"the data ({before.train:,} -> {dataset.train:,} training images)")
    draft = Start(
        time=time.time(),
        host=socket.gethostname(),
        pid=os.getpid(),
        backend=backend.name,
        device=backend.resources.device,
        config=run.cascade,
        encoder=run.encoder,
        dataset=dataset.id,
        plans={
            stage.name: plan_stage(stage, placements[stage.name], dataset.train, run.standings[stage.name].version)
            for stage in run.config.stages
        },
        changes=changes,
    )
    return run.store.add_start(draft)


def _announce(run: Preflight, backend: Backend, display: Display, *, take_turns: bool) -> None:
    resources = backend.resources
    size = counted(resources.gpus, "GPU") if resources.device == "cuda" else counted(resources.cpus, "core")
    display.say(f"{'Resuming' if run.previous else 'New run'}: {run.store.location}")
    turns = "; the stages take turns" if take_turns else ""
    display.say(f"Backend: {backend.name}. Device: {resources.device} ({resources.place} has {size}){turns}")
    if resources.concurrent:
        display.say("Ray's workers take about half a minute to start.")
    for name in run.names:
        if not resources.concurrent and (asked := run.config.stage(name).devices) not in ("auto", 1):
            display.warn(
                f"Stage '{name}' asks for {asked} devices, but the sequential backend uses one. "
                "The batch stays the same; --backend ray uses them all."
            )
    if not run.store.can_fence():
        display.warn("This store cannot create a file only if it is absent, so never run two commands on one stage.")


def _conclude(books: StageBooks, display: Display, *, stopped: bool) -> None:
    stages = books.all.values()
    if failures := [(stage, stage.failure) for stage in stages if stage.failure]:
        lines = [
            f"Stage '{stage.name}' failed, and is saved at step {stage.committed:,}: {failure.message}"
            for stage, failure in failures
        ]
        error = UsageError if all(failure.kind == "input" for _, failure in failures) else RunError
        raise error("\n".join(lines))
    reached = ", ".join(f"{stage.name} at step {stage.committed:,}" for stage in stages)
    if stopped and not all(stage.finished for stage in stages):
        raise Stopped(f"Stopped, with {reached}. The same command continues.")
    display.say(f"Done, with {reached}.")
