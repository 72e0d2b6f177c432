"""Resolves what a config leaves open: each stage's length in steps, its workers and their threads."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from orchestrator import scheduler
from orchestrator.backends import Resources
from orchestrator.scheduler import FreeResources, GroupShape, Pool
from orchestrator.scheduler.allocation import Phase, forecast, initial_world_sizes
from orchestrator.scheduler.throughput import ThroughputEstimator, Timing
from orchestrator.status.early_stopping import EarlyStop, early_stop_gate, early_stop_steps
from schemas.config.run import Cascade
from schemas.config.stage import StageConfig
from schemas.errors import UsageError
from schemas.footprint import Footprint
from schemas.gpus import GIB, find_gpu
from schemas.records.checkpoints import Position, Version
from schemas.records.run import StagePlan, Start, rounds_before
from workers.store import RunStore

_MAX_THREADS = {"cpu": 16, "cuda": 8, "mps": 8}
_THREADS_FOR_AN_UNKNOWN_NODE = 4
_GPUS_OF_AN_UNKNOWN_NODE = 8
MEMORY_OF_AN_UNKNOWN_GPU = 24 * GIB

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
    if resources.local and (limit := _thread_limit()):
        automatic = min(automatic, limit)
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


def _thread_limit() -> int | None:
    """Returns OMP_NUM_THREADS, by which users and job schedulers say how many cores a process may keep busy."""
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(outermost) if outermost.isdecimal() else None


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
    footprints: Mapping[str, Footprint] = {},
    gpu_memory: int | None = None,
    timings: Mapping[str, Timing] = {},
) -> RunPlan:
    """Plans the rest of the stages in `names`: their lengths, their world sizes and the order of their jobs.

    Without `gpu_memory`, it follows from the pools' types of GPU. `timings` add to those of the checkpoints.
    """

    def plan(stage: StageConfig, placement: Placement) -> StagePlan:
        name = stage.name
        planned = plan_stage(stage, placement, examples[name], versions[name], epoch_offsets.get(name, 0))
        return planned.model_copy(update={"forward_flops": footprints[name].flops if name in footprints else None})

    lengths = {stage.name: plan(stage, Placement(1, GroupShape(1))) for stage in config.stages}
    stages = scheduled_stages(config, names, lengths, versions, early_stops)
    unfinished = [stage for stage in stages if not stage.finished]
    _check_after(unfinished, scheduled_stages(config, list(lengths), lengths, versions, early_stops))
    placements = place_stages(config.stages, [stage.name for stage in unfinished], resources, previous)

    gpus_per_node = max((pool.node_slots or pool.slots for pool in pools), default=0) or _GPUS_OF_AN_UNKNOWN_NODE
    throughput = ThroughputEstimator(config, footprints, gpus_per_node if resources.device == "cuda" else None)
    if previous and previous.device == resources.device:
        for version in filter(None, versions.values()):
            throughput.record(version)
    for name, timing in timings.items():
        throughput.add(name, timing)
    costs = throughput.costs()
    for stage in stages:
        stage.shape, stage.elastic = placements[stage.name].shape, placements[stage.name].elastic
        stage.cost = costs[stage.name]
        if stage.elastic and resources.device == "cuda" and (footprint := footprints.get(stage.name)):
            stage.min_workers = _min_workers(config.stage(stage.name), footprint, resources, pools, gpu_memory)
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


def gpu_memory_of(stage: StageConfig, pools: Sequence[Pool]) -> int | None:
    """Returns the memory of the smallest GPU that the stage may get, if the types of all such GPUs are known."""
    types = [stage.gpu_type] if stage.gpu_type else [pool.gpu_type or "" for pool in pools]
    gpus = [find_gpu(name) for name in types]
    return min(gpu.gigabytes for gpu in gpus if gpu) * GIB if gpus and all(gpus) else None


def _min_workers(
    stage: StageConfig, footprint: Footprint, resources: Resources, pools: Sequence[Pool], gpu_memory: int | None
) -> int:
    """Returns the fewest GPUs that hold a sharded stage. If there are too few, it tries with all: it is an estimate."""
    if not (stage.shard_model or stage.shard_optimizer):
        return 1
    needed = footprint.min_workers(stage, gpu_memory or gpu_memory_of(stage, pools) or MEMORY_OF_AN_UNKNOWN_GPU)
    if needed and resources.autoscaling:
        return needed
    shape = GroupShape(1, gpu_type=stage.gpu_type, resources=tuple(stage.resources.items()))
    return max(min(needed or stage.batch_size, FreeResources.without_other_jobs(pools).max_workers(shape)), 1)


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
            if FreeResources(pools).fits(shape) and shape.workers >= stage.min_workers:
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
