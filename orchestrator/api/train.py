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
            preflight = Preflight(loaded, stages)
            stack.enter_context(preflight.data)
            loaded = preflight.config
            for key, value in preflight.kept_defaults.items():
                logger.info(f"Kept: {key} is {json.dumps(value)}, as the run recorded it. Set the key to change it.")
            examples = None if preflight.is_complete() else preflight.examples()
        if examples is None:
            _refuse_ruined(preflight, preflight.store.current_start())
            why = [
                f"has stopped early: {early_stop.reason}. More `patience` lets it go on"
                for early_stop in preflight.early_stops
            ]
            logger.info(f"Nothing to do: {preflight.store.location} {why[0] if why else 'has reached its steps'}.")
            # The last command may have been killed before its views were written.
            stack.enter_context(
                BackgroundReporter(loaded, preflight.store.current_start(), preflight.names, display, logs=False)
            )
        else:
            with contextlib.closing(open_backend(loaded, backend, address)) as opened:
                dataset, run_plan, writer = _get_ready(preflight, examples, opened, display, signals, stack)
                start = _record_start(preflight, opened, run_plan, dataset, provenance.git_commit(config), writer)
                views = stack.enter_context(BackgroundReporter(loaded, start, preflight.names, display, logs=True))
                tracker = StageTracker(preflight.store, start, run_plan, preflight.last_numbers)
                stopped = _drive(preflight, start, tracker, opened, display, signals, views)
            _conclude(preflight, start, tracker, display, stopped=stopped)
    return load(loaded)


def _deadline(max_time: float | str | None) -> float | None:
    try:
        return None if max_time is None else time.monotonic() + TypeAdapter(Seconds).validate_python(max_time)
    except ValidationError:
        raise UsageError(
            f"--max-time: {max_time!r} is not a length of time. Write it as 90s, 15m, 1h30m, 2d or 01:30:00."
        ) from None


def _get_ready(
    preflight: Preflight,
    examples: Mapping[str, int],
    backend: Backend,
    display: Display,
    signals: StopRequests,
    stack: contextlib.ExitStack,
) -> tuple[Dataset, RunPlan, str | None]:
    """Also returns the id under which the stages are locked until `stack` closes, on a store that needs that."""
    dataset = preflight.data.prepared
    run_plan = preflight.plan_run(examples, backend.resources, backend.pools())
    check_stages_fit(run_plan.stages, backend.pools(), backend.resources)
    run_id = preflight.store.create()
    if preflight.config.data.prepared and not preflight.data.store.is_marked():
        preflight.data.store.mark()
    with signals.interrupting():
        writer = stack.enter_context(preflight.store.writing(preflight.names))
        backend.check_nodes(run_id, preflight.paths_for_workers(prepared=dataset is not None))
    _announce(preflight, backend, run_plan, display)

    if dataset is None:
        executors = (
            local_executors(preflight.config, preflight.data)
            if backend.resources.local
            else cluster_executors(preflight.config, preflight.data, run_id, display)
        )
        dataset = run_preparation(preflight.data, executors, display, signals)
        run_plan = preflight.plan_run(preflight.examples(dataset), backend.resources, backend.pools())
    preflight.data.close()
    preflight.check_changes(run_plan, dataset)
    describe_dataset(dataset, preflight.cascade)
    for stage in (stage for stage in preflight.config.stages if stage.dataset):
        logger.info(f"For '{stage.name}': {counted(examples[stage.name], 'training example')} of its own data set")
    preflight.check_validation_sets(dataset)
    preflight.check_curricula(dataset)
    if preflight.config.data.prepared and dataset.parts:
        preflight.store.prepared.adopt(dataset, preflight.data.store)
    return dataset, run_plan, writer


def _drive(
    preflight: Preflight,
    start: Start,
    tracker: StageTracker,
    backend: Backend,
    display: Display,
    signals: StopRequests,
    views: BackgroundReporter,
) -> bool:
    """Says whether it was stopped."""
    capacity = CapacityMonitor(backend, preflight.config.cluster.wait_for_nodes)
    with WorkerGroups(backend) as groups:
        for change in start.changes:
            logger.info(f"Changed: {change}")
        for early_stop in preflight.early_stops:
            logger.info(f"Stopped early: {early_stop.reason}. More `patience` lets it go on.")
        for stage in tracker.all.values():
            plan, after = stage.plan, "".join(f", after '{name}'" for name in stage.after)
            size = f"{pixels} px, " if (pixels := preflight.config.stage(stage.name).image_size) else ""
            logger.info(
                f"Stage '{stage.name}': {size}from step {stage.committed:,} of "
                f"{plan.steps:,}, {counted(plan.devices, 'worker')} with {counted(plan.threads, 'thread')}{after}"
            )
        logger.info(f"Report, refreshed each round: {preflight.store.views.report_location}")
        Driver(preflight.store, start, preflight.code, tracker, groups, capacity, display).run(
            signals.reason, views.note_change
        )
        return groups.stopping


def _record_start(
    preflight: Preflight, backend: Backend, run_plan: RunPlan, dataset: Dataset, commit: str | None, writer: str | None
) -> Start:
    draft = preflight.new_start_record(run_plan.plans, dataset.id, backend.name, backend.resources.device)
    before = preflight.store.prepared.dataset(preflight.previous.dataset) if preflight.previous else None
    changes, now = list(draft.changes), preflight.examples(dataset)
    if before:
        was = before.examples()
        altered = [name for name in dataset.training if name in was and not before.has_examples_of(dataset, name)]
        changes += dict.fromkeys(f"the data ({was[name]:,} -> {now[name]:,} training images)" for name in altered)
    for name, count in preflight.previous.own_examples.items() if preflight.previous else ():
        if draft.own_examples.get(name, count) != count:
            changes.append(f"the data set of '{name}' ({count:,} -> {now[name]:,} examples)")
    known = {"embedding_mode": dataset.embedding_mode, "changes": changes, "commit": commit, "writer": writer}
    return preflight.store.add_start(draft.model_copy(update=known))


def _announce(preflight: Preflight, backend: Backend, run_plan: RunPlan, display: Display) -> None:
    resources = backend.resources
    logger.info(f"{'Resuming' if preflight.previous else 'New run'}: {preflight.store.location}")
    turns = "; the stages take turns" * (not resources.autoscaling and any(p.in_turns for p in run_plan.phases))
    logger.info(f"Backend: {backend.name}. Device: {resources.describe()}{turns}")
    if resources.gpus and resources.device == "cpu" and preflight.config.device == "auto":
        logger.warning("Ray lists GPUs, but torch finds none on their nodes, so their workers compute on the CPU.")
    if resources.concurrent:
        logger.info("Ray's workers take about half a minute to start.")
    for stage in [] if resources.concurrent else map(preflight.config.stage, preflight.names):
        if stage.devices not in ("auto", 1):
            logger.warning(
                f"Stage '{stage.name}' asks for {stage.devices} devices, but the sequential backend uses one. "
                "The batch stays the same; --backend ray uses them all."
            )
        if stage.gpu_type or stage.resources:
            logger.warning(f"The sequential backend ignores the `gpu_type` and `resources` of stage '{stage.name}'.")
    for warning in prompt_warnings(
        preflight.config.preview.prompts if preflight.config.preview else [], preflight.encoder
    ):
        logger.warning(warning)
    for stage in map(preflight.config.stage, preflight.names):
        for warning in stage.model.warnings(stage):
            logger.warning(warning)


def _conclude(preflight: Preflight, start: Start, tracker: StageTracker, display: Display, *, stopped: bool) -> None:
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
    for status in _refuse_ruined(preflight, start):
        for verdict in status.diagnosis:
            logger.info(f"'{status.name}' {verdict.text}")
    logger.info(f"Done, with {reached}.")


def _refuse_ruined(preflight: Preflight, start: Start) -> list[StageStatus]:
    """Returns the status of the stages that this command trains. One may have all of its steps, and have diverged."""
    statuses = [status for status in run_status(preflight.store, start) if status.name in preflight.names]
    if ruined := [status for status in statuses if status.state == "failed"]:
        raise RunError(
            "\n".join(f"Stage '{s.name}' failed, and is saved at step {s.step:,}: {s.error}" for s in ruined)
        )
    return statuses
