"""Implements `train`, which takes a run from its config to its last step."""

import contextlib
import json
import time
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import TypeAdapter, ValidationError

from orchestrator.api.prepare import preparation_executors, run_preparation
from orchestrator.api.run import Run, load
from orchestrator.api.wording import python_api
from orchestrator.backends import Backend, BackendChoice, check_launch, open_backend
from orchestrator.console.data_summary import describe_dataset, prompt_warnings
from orchestrator.console.progress import Display
from orchestrator.console.text import counted
from orchestrator.driver.capacity import CapacityMonitor, check_stages_fit
from orchestrator.driver.loop import Driver
from orchestrator.driver.signals import stop_requests
from orchestrator.driver.stage_tracker import StageTracker
from orchestrator.driver.worker_groups import WorkerGroups
from orchestrator.reporting.reporter import BackgroundReporter
from orchestrator.reporting.wandb_logger import check_wandb_installed
from orchestrator.startup import provenance
from orchestrator.startup.placement import RunPlan
from orchestrator.startup.preflight import Preflight
from orchestrator.startup.recorded_config import config_to_train, for_each_stage, names_a_store
from orchestrator.startup.relocation import with_copies
from orchestrator.status.run_status import StageStatus, run_status
from schemas.config.code import LiveTarget, Plugin, is_instance
from schemas.config.evaluation_schedule import Schedule
from schemas.config.fields import Seconds
from schemas.config.loading import ConfigSource
from schemas.config.shapes import describe_shape
from schemas.errors import RunError, Stopped, UsageError, some
from schemas.log import logger
from schemas.records.prepared import Dataset
from schemas.records.run import Start

_FAILED = "Stage '{}' failed, and is saved at step {:,}: {}"


@python_api
def train(
    config: ConfigSource | Run,
    *,
    backend: BackendChoice = "auto",
    address: str | None = None,
    stages: Sequence[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    max_time: float | str | None = None,
    quiet: bool = False,
    trust_code: bool = False,
) -> Run:
    """Starts or resumes a run, and returns it once every stage is done.

    `config` is a file, a mapping or a `Config`. `stages` trains only some of the stages, and `overrides`
    sets keys, as in `{"stages.base.steps": 2000}`. `max_time` is in seconds, or a text such as `"1h30m"`.
    With `quiet`, only warnings are printed.

    `config` may also be a `Run` or a run's store. A store resumes with the config that it recorded, and any code that
    this names runs only with `trust_code`.

    Raises `UsageError` for a bad config or bad data, `RunError` if a stage fails, and `Stopped` after a
    signal or `max_time`, once the work is saved.
    """
    deadline = _deadline(max_time)
    check_launch(backend, address)
    if isinstance(config, Run):
        trust_code = trust_code or config.trusts_code
        config, overrides = _source_of(config, overrides or {})
    loaded = config_to_train(config, overrides, trust_code=trust_code)
    check_wandb_installed(loaded)
    with stop_requests(deadline) as signals, Display(quiet=quiet) as display, contextlib.ExitStack() as stack:
        # Check the config against the store and the data, before anything is written.
        with signals.interrupting():
            preflight = Preflight(loaded, stages)
            data_plan = stack.enter_context(preflight.data)
            loaded, store = preflight.config, preflight.store
            for key, value in preflight.kept_defaults.items():
                logger.info(f"Kept: {key} is {json.dumps(value)}, as the run recorded it. Set the key to change it.")
            examples = None if preflight.is_complete() else preflight.examples()
        if examples is None:
            _log_nothing_to_do(preflight)
            _add_missing_copies(preflight)
            # The last command may have been killed before it wrote the report, so refresh that.
            with BackgroundReporter(loaded, store.current_start(), preflight.names, display, logs=False):
                return load(loaded)

        with contextlib.closing(open_backend(loaded, backend, address)) as opened:
            code = preflight.code.pickled() if opened.resources.concurrent else preflight.code

            # Divide the devices among the stages.
            dataset = data_plan.prepared
            run_plan = preflight.plan_run(examples, opened.resources, opened.pools())
            check_stages_fit(run_plan.stages, opened.pools(), opened.resources)

            # Create the store, lock the stages if the store needs that, and check that every node can reach it.
            with signals.interrupting():
                run_id = store.create()
                if loaded.data.prepared and not data_plan.store.is_marked():
                    data_plan.store.mark()
                writer = stack.enter_context(store.writing(preflight.names))
                opened.check_nodes(run_id, preflight.paths_for_workers(prepared=dataset is not None))
            _log_setup(preflight, opened, run_plan)

            # Prepare the data. Only then is the length of an epoch exact, so the run is planned again.
            if dataset is None:
                executors = preparation_executors(loaded, data_plan, run_id, on_cluster=not opened.resources.local)
                dataset = run_preparation(data_plan, executors, display, signals)
                run_plan = preflight.plan_run(preflight.examples(dataset), opened.resources, opened.pools())
            data_plan.close()
            _check_dataset(preflight, run_plan, dataset)
            if loaded.data.prepared and dataset.parts:
                store.prepared.adopt(dataset, data_plan.store)

            # Record this start in the store, and let the driver run jobs until the stages end or a signal comes.
            commit = None if names_a_store(config) else provenance.git_commit(config)
            start = _record_start(preflight, opened, run_plan, dataset, commit, writer)
            reporter = stack.enter_context(BackgroundReporter(loaded, start, preflight.names, display, logs=True))
            tracker = StageTracker(store, start, run_plan, preflight.last_numbers)
            capacity = CapacityMonitor(opened, loaded.cluster.wait_for_nodes)
            with WorkerGroups(opened) as groups:
                _log_stages(preflight, start, tracker)
                driver = Driver(store, start, code, tracker, groups, capacity, display)
                driver.run(signals.reason, reporter.request_refresh)
                stopped = groups.stopping  # leaving the block sets it too
        _report_outcome(preflight, start, tracker, stopped=stopped)
    return load(loaded)


def _source_of(run: Run, overrides: Mapping[str, Any]) -> tuple[ConfigSource, Mapping[str, Any]]:
    if run.config:
        return run.config, for_each_stage(overrides, run.config)
    return run.location, {"storage_options": run.store.options, **overrides}


def _deadline(max_time: float | str | None) -> float | None:
    try:
        return None if max_time is None else time.monotonic() + TypeAdapter(Seconds).validate_python(max_time)
    except ValidationError:
        remedy = "Write it as 90s, 15m, 1h30m, 2d or 01:30:00."
        raise UsageError(f"--max-time: {max_time!r} is not a length of time. {remedy}") from None


def _log_nothing_to_do(preflight: Preflight) -> None:
    _check_not_failed(preflight, preflight.store.current_start())
    why = "has reached its steps"
    if preflight.early_stops:
        why = f"has stopped early: {preflight.early_stops[0].reason}. More `patience` lets it go on"
    logger.info(f"Nothing to do: {preflight.store.location} {why}.")


def _add_missing_copies(preflight: Preflight) -> None:
    """Lets a finished run get the copies that it lacks, before it is sent somewhere."""
    previous = preflight.store.current_start()
    start = with_copies(preflight.store, previous, preflight.config, preflight.code)
    if start.code_copy and not previous.code_copy:
        preflight.store.add_start(start.amended())


def _log_setup(preflight: Preflight, backend: Backend, run_plan: RunPlan) -> None:
    """Logs where the run trains, and warns of settings that will not do what they seem to."""
    config, resources = preflight.config, backend.resources
    stages = [config.stage(name) for name in preflight.names]
    logger.info(f"{'Resuming' if preflight.previous else 'New run'}: {preflight.store.location}")
    for warning in preflight.store.warnings():
        logger.warning(warning)
    devices = resources.describe()
    if not resources.autoscaling and any(phase.in_turns for phase in run_plan.phases):
        devices += "; the stages take turns"
    logger.info(f"Backend: {backend.name}. Device: {devices}")
    if resources.gpus and resources.device == "cpu" and config.device == "auto":
        logger.warning("Ray lists GPUs, but torch finds none on their nodes, so their workers compute on the CPU.")
    if resources.concurrent:
        logger.info("Ray's workers take about half a minute to start.")
    for stage in stages:
        if not resources.concurrent and stage.devices not in ("auto", 1):
            logger.warning(
                f"Stage '{stage.name}' asks for {stage.devices} devices, but the sequential backend uses one. "
                "The batch stays the same; --backend ray uses them all."
            )
        if not resources.concurrent and (stage.gpu_type or stage.resources):
            logger.warning(f"The sequential backend ignores the `gpu_type` and `resources` of stage '{stage.name}'.")
        for warning in stage.model.warnings(stage):
            logger.warning(warning)
    for warning in prompt_warnings(config.preview.prompts if config.preview else [], preflight.encoders.main):
        logger.warning(warning)


def _check_dataset(preflight: Preflight, run_plan: RunPlan, dataset: Dataset) -> None:
    """Describes the prepared data, and makes the checks that had to wait for them."""
    preflight.check_changes(run_plan, dataset)
    describe_dataset(dataset, preflight.cascade)
    if (encoder := preflight.encoders.main) and encoder.classes:
        logger.info(f"Conditioned on {len(encoder.classes):,} classes: {some(encoder.classes)}")
    for name, count in preflight.own_examples.items():
        logger.info(f"For '{name}': {counted(count, 'training example')} of its own dataset")
    preflight.check_validation_sets(dataset)
    preflight.check_curricula(dataset)


def _record_start(
    preflight: Preflight, backend: Backend, run_plan: RunPlan, dataset: Dataset, commit: str | None, writer: str | None
) -> Start:
    """Adds this command's `Start` record to the store, with a list of what has changed since the last one."""
    start = preflight.new_start_record(run_plan.plans, dataset.id, backend.name, backend.resources.device)
    changes = list(start.changes)
    if previous := preflight.previous:
        now = preflight.examples(dataset)
        if before := preflight.store.prepared.dataset(previous.dataset):
            was = before.examples()
            altered = [name for name in dataset.training if name in was and not before.has_examples_of(dataset, name)]
            changes += dict.fromkeys(f"the data ({was[name]:,} -> {now[name]:,} training images)" for name in altered)
        for name, count in previous.own_examples.items():
            if start.own_examples.get(name, count) != count:
                changes.append(f"the dataset of '{name}' ({count:,} -> {now[name]:,} examples)")
    latest = {name: preflight.latest[name] for name in preflight.names}
    update = {
        "embedding_mode": dataset.embedding_mode,
        "changes": changes,
        "commit": commit,
        "writer": writer,
        "from_steps": {name: version.step if version else 0 for name, version in latest.items()},
        "earlier_heartbeats": {name: beat for name in latest if (beat := preflight.store.stage(name).heartbeat())},
    }
    start = with_copies(preflight.store, start.model_copy(update=update), preflight.config, preflight.code)
    return preflight.store.add_start(start)


def _log_stages(preflight: Preflight, start: Start, tracker: StageTracker) -> None:
    for change in start.changes:
        logger.info(f"Changed: {change}")
    for early_stop in preflight.early_stops:
        logger.info(f"Stopped early: {early_stop.reason}. More `patience` lets it go on.")
    for stage in tracker.all.values():
        config = start.config.stage(stage.name)
        size = f"{describe_shape(config.shape)}, " if config.image_size else ""
        if (pretrained := config.model.pretrained_model) and pretrained.pipeline:
            size += f"{pretrained.pretrained} at {pretrained.pipeline.revision[:8]}, "
        elif backbone := config.model.backbone:  # one key can imply another recipe, which should not go unseen
            size += f"a {backbone.kind} with {config.diffusion.objective} and {config.optimizer.kind}, "
        if config.lora:
            size += f"LoRA of rank {config.lora.rank}, "
        steps = f"from step {stage.committed:,} of {stage.plan.steps:,}"
        if stage.finished:
            steps = f"finished at step {stage.committed:,}"
        workers = f"{counted(stage.plan.devices, 'worker')} with {counted(stage.plan.threads, 'thread')}"
        after = "".join(f", after '{name}'" for name in stage.after)
        logger.info(f"Stage '{stage.name}': {size}{steps}, {workers}{after}")
        if config.shard_model and stage.plan.devices == 1:
            logger.info(f"'{stage.name}' has one worker, so `shard_model` shards nothing.")
        rounds = stage.plan.rounds_done(stage.plan.steps)
        for kind, schedule in stage.schedules.items():
            if due := _describe_rounds(schedule, rounds):
                what = "Validation" if kind == "validation" else "Scoring of samples"
                logger.info(f"{what} of '{stage.name}': in {due} of {rounds:,}. `evaluation.every` changes that.")
    logger.info(f"Report, refreshed each round: {preflight.store.reports.report_location}")


def _report_outcome(preflight: Preflight, start: Start, tracker: StageTracker, *, stopped: bool) -> None:
    """Raises if a stage has failed or was stopped short, and otherwise logs each stage's diagnosis."""
    stages = tracker.all.values()
    if failures := [(stage, stage.failure) for stage in stages if stage.failure]:
        error = UsageError if all(failure.kind == "input" for _, failure in failures) else RunError
        raise error("\n".join(_FAILED.format(s.name, s.committed, failure.message) for s, failure in failures))
    reached = ", ".join(f"{stage.name} at step {stage.committed:,}" for stage in stages)
    if stopped and not all(stage.finished and not stage.pending_evaluations for stage in stages):
        raise Stopped(f"Stopped, with {reached}. The same command continues.")
    for status in _check_not_failed(preflight, start):
        for verdict in status.diagnosis:
            logger.info(f"'{status.name}' {verdict.text}")
    logger.info(f"Done, with {reached}.")
    models = {stage.name: stage.model.plugin for stage in map(preflight.config.stage, preflight.names)}
    if given := next((name for name, plugin in models.items() if plugin and _is_a_module(plugin)), None):
        logger.info(f'Your own module is as it was. `run.model("{given}")` returns a copy with the trained weights.')


def _is_a_module(plugin: Plugin) -> bool:
    return (
        isinstance(plugin.target, LiveTarget)
        and is_instance(plugin.target)
        and hasattr(plugin.target.value, "state_dict")
    )


def _check_not_failed(preflight: Preflight, start: Start) -> list[StageStatus]:
    """Returns the status of this command's stages. Raises if one has failed, as by diverging in its last steps."""
    statuses = [status for status in run_status(preflight.store, start) if status.name in preflight.names]
    if failed := [status for status in statuses if status.state == "failed"]:
        raise RunError("\n".join(_FAILED.format(status.name, status.step, status.error) for status in failed))
    return statuses


def _describe_rounds(schedule: Schedule, rounds: int) -> str | None:
    """Lists the first of the rounds that are evaluated, and the last. Returns None if all are."""
    due = [0]
    while due[-1] < rounds and len(due) <= schedule.first + 3:
        due.append(min(schedule.next_after(due[-1]), rounds))
    if due[-1] == len(due) - 1:
        return None
    later = "" if due[-1] == rounds else f", ..., {rounds:,}"
    return f"round{'s' if len(due) > 2 else ''} {', '.join(f'{round_:,}' for round_ in due[1:])}{later}"
