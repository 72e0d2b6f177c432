"""Implements `plan`, which estimates what a run needs and how it is scheduled, and writes nothing."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from orchestrator import backends
from orchestrator.api.trial import trial
from orchestrator.api.wording import python_api
from orchestrator.backends import BackendChoice, Resources
from orchestrator.console.progress import Display
from orchestrator.console.text import counted
from orchestrator.driver.capacity import check_stages_fit, describe_need
from orchestrator.scheduler import FreeResources, Pool, Stage
from orchestrator.scheduler.allocation import Phase
from orchestrator.scheduler.resources import ANY_TYPE
from orchestrator.scheduler.throughput import Timing
from orchestrator.startup.placement import MEMORY_OF_AN_UNKNOWN_GPU, RunPlan, gpu_memory_of
from orchestrator.startup.preflight import Preflight
from schemas.config.loading import ConfigSource, load_config
from schemas.config.run import Config
from schemas.config.stage import StageConfig, local_batch_size
from schemas.errors import RunError, StoreError, UsageError
from schemas.footprint import USABLE_MEMORY, Footprint
from schemas.gpus import GIB, requested_gpu_memory
from schemas.jobs import StageSpec
from schemas.log import logger
from schemas.records.run import NO_DATASET
from workers.data.preparation.estimate import DataDisk, data_disk
from workers.data.sources.listing import SourceMissing
from workers.jobs import measure as measuring
from workers.jobs.measure import Measurement
from workers.runtime import devices
from workers.stages.cost import built_footprint

_HOUR = 3600
_GPUS_OF_A_PLANNED_NODE = 8


@dataclass(frozen=True)
class StageNeeds:
    """The work that a stage has left, and its estimated memory and disk space."""

    name: str
    parameters: int
    step: int
    steps: int
    jobs: int
    devices: int
    memory: int
    """The approximate number of bytes that tensors take on each worker."""
    version_bytes: int
    kept_bytes: int
    hours: float | None = None
    """The time of its remaining steps, without waiting for its turns. It is None unless the plan is `measured`."""
    gpu_hours: float | None = None
    measurement: Measurement | None = None


@dataclass(frozen=True)
class Plan:
    """The result of `plan`. Its fields are the keys of `plan --json`."""

    where: str
    unit: str
    stages: list[StageNeeds]
    data: DataDisk | None
    phases: list[Phase]
    measured: bool
    """Whether the seconds come from timed steps, here or in checkpoints. If not, only their ratios are meaningful."""
    hours: float | None
    """The time until the last stage ends."""
    gpu_hours: float | None
    warnings: list[str]


@python_api
def plan(
    config: ConfigSource,
    *,
    backend: BackendChoice = "auto",
    address: str | None = None,
    gpus: int | None = None,
    gpu_memory: float | None = None,
    gpu_type: str | None = None,
    stages: Sequence[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    measure: bool = False,
    quiet: bool = False,
) -> Plan:
    """Estimates the memory, disk and devices that the rest of a run needs. It writes nothing to the store.

    `gpus` plans for that many GPUs, wherever they are. `gpu_memory`, in GB, or `gpu_type` says how large each is.
    With `measure`, a few real steps of each stage on this machine give hours, peak memory and utilisation too.
    """
    backends.check_launch(backend, address)
    memory = requested_gpu_memory(gpu_memory, gpu_type)
    preflight = Preflight(load_config(config, overrides), stages)
    loaded = preflight.config
    resources, pools, hypothetical = _devices(loaded, backend, address, gpus)
    on_cuda = resources.device == "cuda"
    if memory is None and on_cuda and resources.local:
        memory = devices.gpu_memory()

    warnings: list[str] = []
    measurements: dict[str, Measurement] = {}
    with preflight.data:
        examples, disk = _count_data(preflight, warnings, hypothetical=hypothetical)
        footprints = {name: _footprint(preflight, name, examples, warnings) for name in preflight.names}
        run_plan = preflight.plan_run(examples, resources, pools, memory)
        check_stages_fit(run_plan.stages, pools, resources)
        if measure and run_plan.phases:
            with Display(quiet=quiet, stderr=True, live=False):
                measurements = _measure(preflight, run_plan, resources, warnings)
            timings = {
                n: Timing(m.seconds_per_step, m.local_batch, 1, m.micro_batch_size) for n, m in measurements.items()
            }
            run_plan = preflight.plan_run(examples, resources, pools, memory, timings)
    timed = [run_plan.throughput.is_measured(stage.name) for stage in run_plan.stages if not stage.finished]
    measured = all(timed) or bool(measurements)

    all_needs = []
    for stage in run_plan.stages:
        settings, footprint = loaded.stage(stage.name), footprints[stage.name]
        room = (memory or gpu_memory_of(settings, pools)) if on_cuda else None
        needs = _stage_needs(stage, settings, footprint, resources, room)
        if measured:
            needs = _with_hours(needs, run_plan.phases, measurements.get(stage.name), resources)
        all_needs.append(needs)
        warnings += _stage_warnings(stage, settings, resources, pools)
        if on_cuda and not stage.finished:
            warnings += _memory_warnings(stage, settings, footprint, needs.memory, room)
    cache_size = loaded.data.cache_size
    if disk and not preflight.data.store.is_local and cache_size != "auto" and cache_size < disk.cache:
        warnings.append("`data.cache_size` is below what the stages read at a time, so they may fetch data repeatedly.")
    warnings += _idle_gpus(run_plan, resources)

    hours = sum(phase.seconds for phase in run_plan.phases) / _HOUR if measured else None
    gpu_hours = sum(needs.gpu_hours or 0 for needs in all_needs) if measured and resources.unit == "GPU" else None
    where = resources.describe()
    return Plan(where, resources.unit, all_needs, disk, run_plan.phases, measured, hours, gpu_hours, warnings)


def _count_data(
    preflight: Preflight, warnings: list[str], *, hypothetical: bool
) -> tuple[dict[str, int], DataDisk | None]:
    """Returns each stage's number of examples, and the disk space of the prepared data."""
    config = preflight.config
    try:
        return preflight.examples(), data_disk(preflight.data) if config.stages_on_data else None
    except (SourceMissing, StoreError) as error:
        # The data of a cluster run may not be readable from this machine.
        if not hypothetical or any(stage.epochs or stage.epochs_per_job for stage in config.stages):
            raise
        warnings.append(f"The prepared data are not counted. {error}")
        return {stage.name: 1 for stage in config.stages}, None


def _footprint(preflight: Preflight, name: str, examples: Mapping[str, int], warnings: list[str]) -> Footprint:
    footprint, problem = preflight.trace(name, activations=True)
    if problem:
        warnings.append(f"The memory of '{name}' leaves out its activations, as its model cannot be traced: {problem}")
    if footprint is None:
        start = preflight.new_start_record(preflight.single_worker_plans(examples, 1), NO_DATASET, "plan", "cpu")
        footprint = built_footprint(StageSpec(start, name, preflight.code))
    if footprint.flops is None:
        warnings.append(f"The FLOPs of '{name}' are a guess. `Stage.example_loss` lets them be counted.")
    return footprint


def _measure(
    preflight: Preflight, run_plan: RunPlan, resources: Resources, warnings: list[str]
) -> dict[str, Measurement]:
    """Runs each stage on one device, as one of its planned workers would: with a local batch, and unsharded."""
    device = devices.local_device_kind("auto" if resources.device == "cuda" else resources.device)
    if device != resources.device:
        raise UsageError(
            "--measure: the plan is for GPUs, and this machine has none to time. Run it on a machine with one such "
            "GPU, or leave out --gpus and add --backend sequential to plan for this machine."
        )
    measurements = {}
    with trial(preflight, run_plan.plans, device) as (worker_config, start):
        for stage in (stage for stage in run_plan.stages if not stage.finished):
            local_batch = local_batch_size(stage.batch_size, stage.shape.workers)
            alone = {"batch_size": local_batch, "devices": 1, "shard_model": False, "shard_optimizer": False}
            stages = [s.model_copy(update=alone) if s.name == stage.name else s for s in start.config.stages]
            own_start = start.model_copy(update={"config": start.config.model_copy(update={"stages": stages})})
            logger.info(f"Measuring '{stage.name}' with {counted(local_batch, 'example')} a step.")
            try:
                spec = StageSpec(own_start, stage.name, preflight.code)
                measurements[stage.name] = measuring.measure(worker_config, spec)
            except RunError as error:
                warnings.append(f"'{stage.name}' was not measured, so any time for it is a guess: {error}")
    return measurements


def _with_hours(
    needs: StageNeeds, phases: Sequence[Phase], measurement: Measurement | None, resources: Resources
) -> StageNeeds:
    own = [(p.training_seconds[needs.name] / _HOUR, p.workers[needs.name]) for p in phases if needs.name in p.workers]
    gpu_hours = sum(hours * workers for hours, workers in own) if resources.unit == "GPU" else None
    return replace(needs, hours=sum(hours for hours, _ in own), gpu_hours=gpu_hours, measurement=measurement)


def _stage_warnings(stage: Stage, settings: StageConfig, resources: Resources, pools: Sequence[Pool]) -> list[str]:
    warnings = []
    if settings.needed:
        warnings.append(f"'{stage.name}' also holds {' and '.join(settings.needed)}, and waits for their checkpoints.")
    warnings += settings.model.warnings(settings)
    if not stage.finished and not FreeResources(pools).fits(stage.shape):
        warnings.append(f"Stage '{stage.name}' will wait for {describe_need(stage.shape, resources.unit)}.")
    return warnings


def _memory_warnings(
    stage: Stage, settings: StageConfig, footprint: Footprint, memory: int, room: int | None
) -> list[str]:
    if room is None:
        if stage.elastic and (settings.shard_model or settings.shard_optimizer):
            assumed = f"{MEMORY_OF_AN_UNKNOWN_GPU // GIB} GB"
            return [f"'{stage.name}' gets enough GPUs to fit if each has {assumed}. Give --gpu-memory or --gpu-type."]
        return []
    if memory <= USABLE_MEMORY * room:
        return []
    if footprint.memory(settings, stage.shape.workers, 1, on_cuda=True) <= USABLE_MEMORY * room:
        remedy = "Set `micro_batch_size: auto`."
    elif settings.shard_model and stage.shape.workers == 1:
        remedy = "Give it several `devices`, since one shards nothing, or use a smaller `model`."
    elif settings.shard_model:
        remedy = "Give it more `devices`, `gradient_checkpointing: true` or a smaller `model`."
    else:
        remedy = "Set `shard_model: true` with several `devices`, or use a smaller `model`."
    verb = "will" if memory > 1.5 * room else "may"  # the estimate is rough
    return [f"Stage '{stage.name}' {verb} not fit GPUs of {room / GIB:.0f} GB. {remedy}"]


def _idle_gpus(run_plan: RunPlan, resources: Resources) -> list[str]:
    used = max((sum(phase.workers.values()) for phase in run_plan.phases), default=resources.gpus)
    if resources.device != "cuda" or 2 * used > resources.gpus or not any(s.elastic for s in run_plan.stages):
        return []
    why = "more would hardly speed up batches this small. Ask for fewer, or raise `batch_size`"
    return [f"The run uses at most {used} of the {resources.gpus} GPUs, as {why}."]


def _devices(
    config: Config, backend: BackendChoice, address: str | None, gpus: int | None
) -> tuple[Resources, Sequence[Pool], bool]:
    """Returns the devices to plan for, and whether they are hypothetical, as those of --gpus or `cluster` are."""
    cluster = config.cluster
    address = backends.ray_address(address) if backend != "sequential" else None
    if gpus is not None and gpus < 1:
        raise UsageError(f"--gpus: should be at least 1, not {gpus}.")
    if gpus is None and address:
        with contextlib.closing(backends.open_backend(config, "ray", address)) as opened:
            return opened.resources, opened.pools(), False
    if gpus is None and (backend == "sequential" or not cluster.model_fields_set & {"nodes", "gpus_per_node"}):
        if cluster.via and backend == "auto":
            raise UsageError(
                "The config is for a cluster, and does not give its size. Add --gpus N, or --address on one of its "
                "nodes; or give a --backend to plan for this machine."
            )
        concurrent = backends.resolve_backend(config, backend, None) == "ray"
        resources = backends.local_resources(config, concurrent=concurrent)
        return resources, [_with_any_resources(config, backends.local_pool(config, resources))], False

    gpus = gpus or cluster.nodes * config.gpus_per_node
    cpus = cluster.nodes * config.cpus_per_node
    resources = Resources(
        "cuda" if gpus else "cpu", "GPU" if gpus else "CPU", gpus, cpus, config.cpus_per_node, True, local=False
    )
    per_node = config.gpus_per_node if "gpus_per_node" in cluster.model_fields_set else _GPUS_OF_A_PLANNED_NODE
    return resources, [_with_any_resources(config, Pool("planned", gpus or cpus, node_slots=per_node))], True


def _with_any_resources(config: Config, pool: Pool) -> Pool:
    """Returns a pool that satisfies every request, since only a running Ray knows its GPU types and resources."""
    plenty = {name: 1e30 for stage in config.stages for name in stage.resources}
    return replace(pool, gpu_type=ANY_TYPE, resources=plenty)


def _stage_needs(
    stage: Stage, settings: StageConfig, footprint: Footprint, resources: Resources, room: int | None
) -> StageNeeds:
    plan, workers = stage.plan, stage.shape.workers
    on_cuda = resources.device == "cuda"
    local_batch = local_batch_size(settings.batch_size, workers)
    asked = settings.micro_batch_size
    micro_batch = min(asked, local_batch) if isinstance(asked, int) else local_batch
    memory = footprint.memory(settings, workers, micro_batch, on_cuda=on_cuda)
    # Training splits the local batch into ever more passes, until one fits.
    while room and not isinstance(asked, int) and micro_batch > 1 and memory > USABLE_MEMORY * room:
        micro_batch = local_batch_size(micro_batch, 2)
        memory = footprint.memory(settings, workers, micro_batch, on_cuda=on_cuda)

    rounds = plan.rounds_done(plan.steps)
    keep = settings.keep
    last = rounds if keep.last == "all" else max(keep.last, 2)
    kept = min(last + (rounds // keep.every if keep.every else 0) + 1, rounds)  # the 1 is the best checkpoint
    return StageNeeds(
        name=stage.name,
        parameters=footprint.parameters,
        step=stage.committed,
        steps=plan.steps,
        jobs=rounds - plan.rounds_done(stage.committed),
        devices=workers,
        memory=memory,
        version_bytes=footprint.checkpoint,
        kept_bytes=kept * footprint.checkpoint,
    )
