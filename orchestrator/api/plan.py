"""Implements `plan`, which estimates what a run needs and how it is scheduled, and writes nothing."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator import backends
from orchestrator.backends import BackendChoice, Resources
from orchestrator.driver.capacity import check_stages_fit, describe_need
from orchestrator.scheduler import FreeResources, Pool, Stage
from orchestrator.scheduler.allocation import Phase
from orchestrator.scheduler.resources import ANY_TYPE
from orchestrator.startup.preflight import Preflight
from schemas.config.run import Config
from schemas.config.stage import StageConfig, local_batch_size
from schemas.errors import StoreError, UsageError
from schemas.jobs import StageSpec
from schemas.records.run import NO_DATASET
from workers.data.preparation.estimate import DataDisk, data_disk
from workers.data.sources.listing import SourceMissing
from workers.runtime.devices import gpu_memory
from workers.stages.cost import Footprint, footprint

_BYTES_PER_MIXED_ACTIVATION = 3  # in mixed precision, about half of the activations stay in fp32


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
    """The approximate number of bytes on each worker."""
    version_bytes: int
    kept_bytes: int


@dataclass(frozen=True)
class Plan:
    """The result of `plan`. Its fields are the keys of `plan --json`."""

    where: str
    unit: str
    stages: list[StageNeeds]
    data: DataDisk | None
    phases: list[Phase]
    measured: bool
    """Whether the phases' seconds come from the run's own checkpoints. If not, only their ratios are meaningful."""
    warnings: list[str]


def make_plan(
    config: Config, backend: BackendChoice, address: str | None, gpus: int | None, only: Sequence[str] | None
) -> Plan:
    backends.check_launch(backend, address)
    preflight = Preflight(config, only)
    config = preflight.config
    resources, pools, hypothetical = _devices(config, backend, address, gpus)
    # The data of a cluster run may not be readable from this machine.
    needs_data = not hypothetical or any(stage.epochs or stage.epochs_per_job for stage in config.stages)
    examples = {stage.name: 1 for stage in config.stages}
    disk = None
    warnings = []
    with preflight.data:
        try:
            examples, disk = preflight.examples(), data_disk(preflight.data) if config.stages_on_data else None
        except (SourceMissing, StoreError) as error:
            if needs_data:
                raise
            warnings.append(f"The prepared data are not counted. {error}")
    run_plan = preflight.plan_run(examples, resources, pools, trace=True)
    check_stages_fit(run_plan.stages, pools, resources)

    start = preflight.new_start_record(run_plan.plans, NO_DATASET, "plan", "cpu")
    stages = list[StageNeeds]()
    for stage in run_plan.stages:
        settings = config.stage(stage.name)
        size = footprint(StageSpec(start, stage.name, preflight.code))
        if size.activations is None:
            warnings.append(f"The memory of '{stage.name}' leaves out its activations, as its model cannot be traced.")
        if stage.name not in preflight.flops:
            warnings.append(f"The time of '{stage.name}' is a guess. `Stage.example_loss` lets its FLOPs be counted.")
        stages.append(_stage_needs(stage, settings, size, resources))
        if settings.needed:
            needed = " and ".join(settings.needed)
            warnings.append(f"'{stage.name}' also holds {needed}, and waits for their checkpoints.")
        warnings += settings.model.warnings(settings)
        if not stage.finished and not FreeResources(pools).fits(stage.shape):
            warnings.append(f"Stage '{stage.name}' will wait for {describe_need(stage.shape, resources.unit)}.")
        if resources.local and resources.device == "cuda" and not hypothetical and stages[-1].memory > gpu_memory():
            warnings.append(f"Stage '{stage.name}' may not fit this machine's GPUs. Set `micro_batch_size: auto`.")
    cache_size = config.data.cache_size
    if disk and not preflight.data.store.is_local and cache_size != "auto" and cache_size < disk.cache:
        warnings.append("`data.cache_size` is below what the stages read at a time, so they may fetch data repeatedly.")
    measured = all(run_plan.throughput.is_measured(stage.name) for stage in run_plan.stages if not stage.finished)
    return Plan(resources.describe(), resources.unit, stages, disk, run_plan.phases, measured, warnings)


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
    return resources, [_with_any_resources(config, Pool("planned", gpus or cpus))], True


def _with_any_resources(config: Config, pool: Pool) -> Pool:
    """Returns a pool that satisfies every request, since only a running Ray knows its GPU types and resources."""
    return Pool(pool.name, pool.slots, ANY_TYPE, {name: 1e30 for stage in config.stages for name in stage.resources})


def _stage_needs(stage: Stage, settings: StageConfig, size: Footprint, resources: Resources) -> StageNeeds:
    plan, workers = stage.plan, stage.shape.workers
    weights = 4 * size.parameters
    state = weights * (settings.optimizer.moments + (settings.ema is not None))
    local_batch = local_batch_size(settings.batch_size, workers)
    asked = settings.micro_batch_size
    micro_batch = 1 if asked == "auto" else min(asked or local_batch, local_batch)
    in_half = settings.precision in ("bf16", "fp16") or (settings.precision == "auto" and resources.device == "cuda")
    activations = (size.activations or 0) * micro_batch * (_BYTES_PER_MIXED_ACTIVATION if in_half else 4)

    rounds = plan.rounds_done(plan.steps)
    keep = settings.keep
    last = rounds if keep.last == "all" else max(keep.last, 2)
    kept = min(last + (rounds // keep.every if keep.every else 0) + 1, rounds)  # the 1 is the best checkpoint
    return StageNeeds(
        name=stage.name,
        parameters=size.parameters,
        step=stage.committed,
        steps=plan.steps,
        jobs=rounds - plan.rounds_done(stage.committed),
        devices=workers,
        memory=2 * weights + state // (workers if settings.shard_optimizer else 1) + activations,
        version_bytes=weights + state,
        kept_bytes=kept * (weights + state),
    )
