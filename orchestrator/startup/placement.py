"""Resolves what a config leaves open: each stage's length in steps, its workers and their threads."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from orchestrator import scheduler
from orchestrator.backends import Resources
from orchestrator.scheduler import FreeResources, GroupShape, Pool
from orchestrator.scheduler.allocation import Phase, forecast, initial_world_sizes
from orchestrator.scheduler.throughput import ThroughputEstimator
from orchestrator.status.early_stopping import EarlyStop, early_stop_gate, early_stop_steps
from schemas.config.run import Cascade
from schemas.config.stage import StageConfig
from schemas.errors import UsageError
from schemas.records.run import Position, StagePlan, Start, Version, rounds_before
from workers.store import RunStore

_MAX_THREADS = {"cpu": 16, "cuda": 8, "mps": 8}
_THREADS_FOR_AN_UNKNOWN_NODE = 4

Versions = Mapping[str, Version | None]


@dataclass(frozen=True)
class Placement:
    """A stage's worker group and threads. If it is `elastic`, the scheduler chooses its world size."""

    threads: int
    shape: GroupShape
    elastic: bool = False


@dataclass(frozen=True)
class RunPlan:
    """The schedule of the rest of a run, on the devices that are available."""

    plans: dict[str, StagePlan]
    """The plans as configured. Those in `stages` end where early stopping has cut them."""
    stages: list[scheduler.Stage]
    """The stages to train, with the world sizes at which they begin."""
    phases: list[Phase]
    throughput: ThroughputEstimator


def place_stages(
    stages: Sequence[StageConfig], training: Sequence[str], resources: Resources, previous: Start | None
) -> dict[str, Placement]:
    """Returns each stage's placement. A stage with `devices: auto` gets one worker, and the scheduler adds more."""
    trained = {stage.name: stage for stage in stages if stage.name in training and resources.concurrent}
    workers = {name: 1 if stage.devices == "auto" else stage.devices for name, stage in trained.items()}
    on_gpus = resources.unit == "GPU" and resources.device != "mps"
    elastic = {name for name, stage in trained.items() if stage.devices == "auto" and on_gpus}
    concurrency = max(sum(workers.values()), 1)
    if resources.unit == "GPU":
        concurrency = max(resources.gpus if elastic else min(concurrency, resources.gpus), 1)
    automatic = max(min(resources.cpus // concurrency, resources.node_cpus, _MAX_THREADS[resources.device]), 1)
    if on_gpus and not resources.gpus:  # the autoscaler has yet to add the GPU nodes
        automatic = _THREADS_FOR_AN_UNKNOWN_NODE

    placements = {}
    for stage in stages:
        recorded = previous.plans.get(stage.name) if previous else None
        threads = stage.threads if stage.threads != "auto" else (recorded and recorded.threads) or automatic
        count = workers.get(stage.name, 1)
        slots_each = 1
        if resources.concurrent and resources.unit == "CPU":
            # More threads than cores are slow, but give the weights that were asked for.
            slots_each = max(min(threads, resources.node_cpus, resources.cpus // count), 1)
        shape = GroupShape(count, slots_each)
        if stage.name in trained:
            shape = replace(shape, gpu_type=stage.gpu_type, resources=tuple(sorted(stage.resources.items())))
        placements[stage.name] = Placement(threads, shape, stage.name in elastic)
    return placements


def plan_stage(
    stage: StageConfig, placement: Placement, examples: int, position: Position | None, epoch_offset: int = 0
) -> StagePlan:
    def in_steps(epochs: float | None) -> Fraction:
        return Fraction(str(epochs)) * examples / stage.batch_size

    position = position or Position()
    steps = stage.steps
    if steps is None:
        # Count from the examples already seen, which stays right when the batch size has changed.
        remaining = math.ceil(in_steps(stage.epochs) - Fraction(position.cursor - epoch_offset, stage.batch_size))
        steps = position.step + max(remaining, 0)
    return StagePlan(
        steps=steps,
        steps_per_job=max(Fraction(stage.steps_per_job or in_steps(stage.epochs_per_job)), Fraction(1)),
        devices=placement.shape.workers,
        threads=placement.threads,
        epoch_offset=epoch_offset,
    )


def scheduled_stages(
    config: Cascade,
    names: Sequence[str],
    plans: Mapping[str, StagePlan],
    versions: Versions,
    early_stops: Sequence[EarlyStop],
) -> list[scheduler.Stage]:
    """Returns the stages as the scheduler sees them, on one worker each."""
    ends = early_stop_steps(config, plans, early_stops)
    return [
        scheduler.Stage(
            name,
            plans[name].ending_at(ends[name][0]) if name in ends else plans[name],
            GroupShape(1),
            committed=version.step if (version := versions[name]) else 0,
            after=config.stage(name).waits_for,
            rounds_before=rounds_before(config, plans, name),
            evaluated=config.evaluation is not None,
            gate=early_stop_gate(config, name),
            batch_size=config.stage(name).batch_size,
        )
        for name in names
    ]


def plan_run(
    config: Cascade,
    names: Sequence[str],
    examples: Mapping[str, int],
    versions: Versions,
    previous: Start | None,
    resources: Resources,
    pools: Sequence[Pool],
    early_stops: Sequence[EarlyStop] = (),
    epoch_offsets: Mapping[str, int] = {},
    flops: Mapping[str, int] = {},
) -> RunPlan:
    """Plans the rest of the stages in `names`: their lengths, their world sizes and the order of their jobs."""

    def plan(stage: StageConfig, placement: Placement) -> StagePlan:
        name = stage.name
        return plan_stage(stage, placement, examples[name], versions[name], epoch_offsets.get(name, 0))

    lengths = {stage.name: plan(stage, Placement(1, GroupShape(1))) for stage in config.stages}
    stages = scheduled_stages(config, names, lengths, versions, early_stops)
    unfinished = [stage for stage in stages if not stage.finished]
    _check_after(unfinished, scheduled_stages(config, list(lengths), lengths, versions, early_stops))
    placements = place_stages(config.stages, [stage.name for stage in unfinished], resources, previous)

    throughput = ThroughputEstimator(config, flops)
    if previous and previous.device == resources.device:
        for version in filter(None, versions.values()):
            throughput.record(version)
    for stage in stages:
        stage.shape, stage.elastic = placements[stage.name].shape, placements[stage.name].elastic
        stage.seconds_per_example = throughput.seconds_per_example(stage.name)
    if config.deterministic:
        _fix_world_sizes(unfinished, versions, previous, pools)

    phases = forecast(pools, stages)
    workers = initial_world_sizes(phases)
    for stage in stages:
        stage.shape = stage.shape.of(workers.get(stage.name, stage.shape.workers))
        placements[stage.name] = replace(placements[stage.name], shape=stage.shape)
    plans = {stage.name: plan(stage, placements[stage.name]) for stage in config.stages}
    stages = [replace(stage, plan=plans[stage.name].ending_at(stage.plan.steps)) for stage in stages]
    return RunPlan(plans, stages, phases, throughput)


def _check_after(stages: Sequence[scheduler.Stage], all_stages: Sequence[scheduler.Stage]) -> None:
    training = {stage.name for stage in stages}
    for stage in stages:
        for other in all_stages:
            if other.name in stage.after and other.name not in training and not other.finished:
                raise UsageError(
                    f"stages.{stage.name}.after: '{other.name}' is at step {other.committed:,} of "
                    f"{other.plan.steps:,}, and this command does not train it. Add --stage {other.name}."
                )


def _fix_world_sizes(
    stages: Sequence[scheduler.Stage], versions: Versions, previous: Start | None, pools: Sequence[Pool]
) -> None:
    """Divides a deterministic run's GPUs once and for all, because the world size changes the rounding."""
    pools = [replace(pool, held_by_others={}) for pool in pools]  # ignore what other jobs hold, which is temporary
    divided_before = previous and previous.backend == "ray" and previous.config.deterministic
    for stage in stages:
        if stage.elastic and divided_before and (version := versions[stage.name]):
            shape = stage.shape.of(min(len(version.workers), stage.batch_size) or 1)
            if FreeResources(pools).fits(shape):
                stage.shape, stage.elastic = shape, False
    workers = initial_world_sizes(forecast(pools, stages))
    for stage in stages:
        stage.shape, stage.elastic = stage.shape.of(workers[stage.name]), False


def last_previewed_round(store: RunStore, start: Start, stages: Sequence[scheduler.Stage]) -> int:
    """Returns the last round with a preview. The current one counts only if the preview shows all of it."""
    round_ = scheduler.current_round(stages)
    preview = store.preview()
    shown = preview.steps if preview else {}
    drawing = [stage for stage in stages if stage.name not in start.without_samples]
    complete = all(shown.get(stage.name, 0) >= stage.end_of_round(round_) for stage in drawing)
    return round_ if complete else round_ - 1
