"""`train`: from a config to a trained run."""

import contextlib
import json
import time
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import TypeAdapter, ValidationError

from orchestrator.api.prepare import cluster_executors, local_executors, run_preparation
from orchestrator.api.run import Run, load
from orchestrator.backends import Backend, BackendChoice, check_launch, open_backend
from orchestrator.console.data_summary import describe_dataset, prompt_warnings
from orchestrator.console.progress import Display
from orchestrator.console.text import counted
from orchestrator.driver.capacity import CapacityMonitor, check_stages_fit
from orchestrator.driver.loop import Driver
from orchestrator.driver.signals import StopRequests, stop_requests
from orchestrator.driver.stage_tracker import StageTracker
from orchestrator.driver.worker_groups import WorkerGroups
from orchestrator.reporting.reporter import BackgroundReporter
from orchestrator.reporting.wandb import check_installed
from orchestrator.startup import provenance
from orchestrator.startup.placement import RunPlan
from orchestrator.startup.preflight import Preflight
from orchestrator.status.run_status import StageStatus, run_status
from schemas.config.fields import Seconds
from schemas.config.loading import ConfigSource, load_config
from schemas.errors import RunError, Stopped, UsageError
from schemas.log import logger
from schemas.records.prepared import Dataset
from schemas.records.run import Start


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
    check_installed(loaded)
    with stop_requests(deadline) as signals, Display(quiet=quiet) as display, contextlib.ExitStack() as stack:
        with signals.interrupting():
            run = Preflight(loaded, stages)
            stack.enter_context(run.data)
            loaded = run.config
            for key, value in run.kept_defaults.items():
                logger.info(f"Kept: {key} is {json.dumps(value)}, as the run recorded it. Set the key to change it.")
            examples = None if run.is_complete() else run.examples()
        if examples is None:
            _refuse_ruined(run, run.store.current_start())
            why = [
                f"has stopped early: {early_stop.reason}. More `patience` lets it go on"
                for early_stop in run.early_stops
            ]
            logger.info(f"Nothing to do: {run.store.location} {why[0] if why else 'has reached its steps'}.")
            # The last command may have been killed before its views were written.
            stack.enter_context(BackgroundReporter(loaded, run.store.current_start(), run.names, display, logs=False))
        else:
            with contextlib.closing(open_backend(loaded, backend, address)) as opened:
                dataset, run_plan, writer = _get_ready(run, examples, opened, display, signals, stack)
                start = _record_start(run, opened, run_plan, dataset, provenance.git_commit(config), writer)
                views = stack.enter_context(BackgroundReporter(loaded, start, run.names, display, logs=True))
                tracker = StageTracker(run.store, start, run_plan, run.highest)
                stopped = _drive(run, start, tracker, opened, display, signals, views)
            _conclude(run, start, tracker, display, stopped=stopped)
    return load(loaded)


def _deadline(max_time: float | str | None) -> float | None:
    try:
        return None if max_time is None else time.monotonic() + TypeAdapter(Seconds).validate_python(max_time)
    except ValidationError:
        raise UsageError(
            f"--max-time: {max_time!r} is not a length of time. Write it as 90s, 15m, 1h30m, 2d or 01:30:00."
        ) from None


def _get_ready(
    run: Preflight,
    examples: Mapping[str, int],
    backend: Backend,
    display: Display,
    signals: StopRequests,
    stack: contextlib.ExitStack,
) -> tuple[Dataset, RunPlan, str | None]:
    """Also returns the id under which the stages are locked until `stack` closes, on a store that needs that."""
    dataset = run.data.prepared
    run_plan = run.look_ahead(examples, backend.resources, backend.pools())
    check_stages_fit(run_plan.stages, backend.pools(), backend.resources)
    run_id = run.store.create()
    if run.config.data.prepared and not run.data.store.is_marked():
        run.data.store.mark()
    with signals.interrupting():
        writer = stack.enter_context(run.store.writing(run.names))
        backend.check_nodes(run_id, run.paths_for_workers(prepared=dataset is not None))
    _announce(run, backend, run_plan, display)

    if dataset is None:
        executors = (
            local_executors(run.config, run.data)
            if backend.resources.local
            else cluster_executors(run.config, run.data, run_id, display)
        )
        dataset = run_preparation(run.data, executors, display, signals)
        run_plan = run.look_ahead(run.examples(dataset), backend.resources, backend.pools())
    run.data.close()
    run.check_changes(run_plan, dataset)
    describe_dataset(dataset, run.cascade)
    for stage in (stage for stage in run.config.stages if stage.dataset):
        logger.info(f"For '{stage.name}': {counted(examples[stage.name], 'training example')} of its own data set")
    run.check_sets(dataset)
    run.check_curricula(dataset)
    if run.config.data.prepared and dataset.parts:
        run.store.prepared.adopt(dataset, run.data.store)
    return dataset, run_plan, writer


def _drive(
    run: Preflight,
    start: Start,
    tracker: StageTracker,
    backend: Backend,
    display: Display,
    signals: StopRequests,
    views: BackgroundReporter,
) -> bool:
    """Says whether it was stopped."""
    capacity = CapacityMonitor(backend, run.config.cluster.wait_for_nodes)
    with WorkerGroups(backend) as groups:
        for change in start.changes:
            logger.info(f"Changed: {change}")
        for early_stop in run.early_stops:
            logger.info(f"Stopped early: {early_stop.reason}. More `patience` lets it go on.")
        for stage in tracker.all.values():
            plan, after = stage.plan, "".join(f", after '{name}'" for name in stage.after)
            size = f"{pixels} px, " if (pixels := run.config.stage(stage.name).image_size) else ""
            logger.info(
                f"Stage '{stage.name}': {size}from step {stage.committed:,} of "
                f"{plan.steps:,}, {counted(plan.devices, 'worker')} with {counted(plan.threads, 'thread')}{after}"
            )
        logger.info(f"Report, refreshed each round: {run.store.views.report_location}")
        Driver(run.store, start, run.code, tracker, groups, capacity, display).run(signals.reason, views.note_change)
        return groups.stopping


def _record_start(
    run: Preflight, backend: Backend, run_plan: RunPlan, dataset: Dataset, commit: str | None, writer: str | None
) -> Start:
    draft = run.draft_start(run_plan.plans, dataset.id, backend.name, backend.resources.device)
    before = run.store.prepared.dataset(run.previous.dataset) if run.previous else None
    changes, now = list(draft.changes), run.examples(dataset)
    if before:
        was = before.examples()
        altered = [name for name in dataset.training if name in was and not before.has_examples_of(dataset, name)]
        changes += dict.fromkeys(f"the data ({was[name]:,} -> {now[name]:,} training images)" for name in altered)
    for name, count in run.previous.own_examples.items() if run.previous else ():
        if draft.own_examples.get(name, count) != count:
            changes.append(f"the data set of '{name}' ({count:,} -> {now[name]:,} examples)")
    known = {"embedding_mode": dataset.embedding_mode, "changes": changes, "commit": commit, "writer": writer}
    return run.store.add_start(draft.model_copy(update=known))


def _announce(run: Preflight, backend: Backend, run_plan: RunPlan, display: Display) -> None:
    resources = backend.resources
    logger.info(f"{'Resuming' if run.previous else 'New run'}: {run.store.location}")
    turns = "; the stages take turns" * (not resources.autoscaling and any(p.in_turns for p in run_plan.phases))
    logger.info(f"Backend: {backend.name}. Device: {resources.describe()}{turns}")
    if resources.gpus and resources.device == "cpu" and run.config.device == "auto":
        logger.warning("Ray lists GPUs, but torch finds none on their nodes, so their workers compute on the CPU.")
    if resources.concurrent:
        logger.info("Ray's workers take about half a minute to start.")
    for stage in [] if resources.concurrent else map(run.config.stage, run.names):
        if stage.devices not in ("auto", 1):
            logger.warning(
                f"Stage '{stage.name}' asks for {stage.devices} devices, but the sequential backend uses one. "
                "The batch stays the same; --backend ray uses them all."
            )
        if stage.gpu_type or stage.resources:
            logger.warning(f"The sequential backend ignores the `gpu_type` and `resources` of stage '{stage.name}'.")
    for warning in prompt_warnings(run.config.preview.prompts if run.config.preview else [], run.encoder):
        logger.warning(warning)
    for stage in map(run.config.stage, run.names):
        for warning in stage.model.warnings(stage):
            logger.warning(warning)


def _conclude(run: Preflight, start: Start, tracker: StageTracker, display: Display, *, stopped: bool) -> None:
    stages = tracker.all.values()
    if failures := [(stage, stage.failure) for stage in stages if stage.failure]:
        lines = [
            f"Stage '{stage.name}' failed, and is saved at step {stage.committed:,}: {failure.message}"
            for stage, failure in failures
        ]
        error = UsageError if all(failure.kind == "input" for _, failure in failures) else RunError
        raise error("\n".join(lines))
    reached = ", ".join(f"{stage.name} at step {stage.committed:,}" for stage in stages)
    if stopped and not all(stage.finished and not stage.pending_evaluations for stage in stages):
        raise Stopped(f"Stopped, with {reached}. The same command continues.")
    for status in _refuse_ruined(run, start):
        for verdict in status.diagnosis:
            logger.info(f"'{status.name}' {verdict.text}")
    logger.info(f"Done, with {reached}.")


def _refuse_ruined(run: Preflight, start: Start) -> list[StageStatus]:
    """Returns the status of the stages that this command trains. One may have all of its steps, and have diverged."""
    statuses = [status for status in run_status(run.store, start) if status.name in run.names]
    if ruined := [status for status in statuses if status.state == "failed"]:
        raise RunError(
            "\n".join(f"Stage '{s.name}' failed, and is saved at step {s.step:,}: {s.error}" for s in ruined)
        )
    return statuses
