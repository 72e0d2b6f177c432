"""`plan`: what a run needs and how it will be scheduled, without training or writing anything."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.backends import (
    BackendChoice,
    Resources,
    check_launch,
    local_pool,
    local_resources,
    open_backend,
    ray_address,
    resolve_backend,
)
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

_BYTES_PER_MIXED_ACTIVATION = 3  # about half of what is kept stays in fp32


@dataclass(frozen=True)
class StageNeeds:
    name: str
    parameters: int
    step: int
    steps: int
    jobs: int
    devices: int
    memory: int
    """Bytes on each worker, roughly."""
    version_bytes: int
    kept_bytes: int


@dataclass(frozen=True)
class Plan:
    where: str
    unit: str
    stages: list[StageNeeds]
    data: DataDisk | None
    phases: list[Phase]
    measured: bool
    """Whether the phases' seconds come from the run's own versions. If not, only their ratios mean anything."""
    warnings: list[str]


def make_plan(
    config: Config,
    backend: BackendChoice,
    address: str | None,
    gpus: int | None,
    only: Sequence[str] | None,
) -> Plan:
    check_launch(backend, address)
    preflight = Preflight(config, only)
    config = preflight.config
    resources, pools, hypothetical = _devices(config, backend, address, gpus)
    # The data of a cluster run may be out of this machine's sight.
    needs_data = not hypothetical or any(stage.epochs or stage.epochs_per_job for stage in config.stages)
    examples, disk, warnings = {stage.name: 1 for stage in config.stages}, None, list[str]()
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
            warnings.append(f"'{stage.name}' also holds {' and '.join(settings.needed)}, and waits for their versions.")
        warnings += settings.model.warnings(settings)
        if not stage.finished and not FreeResources(pools).fits(stage.shape):
            warnings.append(f"Stage '{stage.name}' will wait for {describe_need(stage.shape, resources.unit)}.")
        if resources.local and resources.device == "cuda" and not hypothetical and stages[-1].memory > gpu_memory():
            warnings.append(f"Stage '{stage.name}' may not fit this machine's GPUs. Set `micro_batch_size: auto`.")
    if (
        disk
        and not preflight.data.store.is_local
        and config.data.cache_size != "auto"
        and config.data.cache_size < disk.cache
    ):
        warnings.append("`data.cache_size` is below what the stages read at a time, so they may fetch data repeatedly.")
    measured = all(run_plan.throughput.is_measured(stage.name) for stage in run_plan.stages if not stage.finished)
    return Plan(resources.describe(), resources.unit, stages, disk, run_plan.phases, measured, warnings)


def _devices(
    config: Config, backend: BackendChoice, address: str | None, gpus: int | None
) -> tuple[Resources, Sequence[Pool], bool]:
    """Also says whether they are imagined: those of --gpus, or of the config's `cluster` block."""
    cluster, address = config.cluster, ray_address(address) if backend != "sequential" else None
    if gpus is not None and gpus < 1:
        raise UsageError(f"--gpus: should be at least 1, not {gpus}.")
    if gpus is None and address:
        with contextlib.closing(open_backend(config, "ray", address)) as opened:
            return opened.resources, opened.pools(), False
    if gpus is None and (backend == "sequential" or not cluster.model_fields_set & {"nodes", "gpus_per_node"}):
        if cluster.via and backend == "auto":
            raise UsageError(
                "The config is for a cluster, and does not give its size. Add --gpus N, or --address on one of its "
                "nodes; or give a --backend to plan for this machine."
            )
        resources = local_resources(config, concurrent=resolve_backend(config, backend, None) == "ray")
        return resources, [_with_any_resources(config, local_pool(config, resources))], False

    gpus, cpus = gpus or cluster.nodes * config.gpus_per_node, cluster.nodes * config.cpus_per_node
    resources = Resources(
        "cuda" if gpus else "cpu", "GPU" if gpus else "CPU", gpus, cpus, config.cpus_per_node, True, local=False
    )
    return resources, [_with_any_resources(config, Pool("planned", gpus or cpus))], True


def _with_any_resources(config: Config, pool: Pool) -> Pool:
    """Only a running Ray knows its nodes' types and resources."""
    return Pool(pool.name, pool.slots, ANY_TYPE, {name: 1e30 for stage in config.stages for name in stage.resources})


def _stage_needs(stage: Stage, settings: StageConfig, size: Footprint, resources: Resources) -> StageNeeds:
    plan, workers, weights = stage.plan, stage.shape.workers, 4 * size.parameters
    state = weights * (settings.optimizer.moments + (settings.ema is not None))
    local_batch = local_batch_size(settings.batch_size, workers)
    micro_batch = (
        1 if settings.micro_batch_size == "auto" else min(settings.micro_batch_size or local_batch, local_batch)
    )
    in_half = settings.precision in ("bf16", "fp16") or (settings.precision == "auto" and resources.device == "cuda")
    activations = (size.activations or 0) * micro_batch * (_BYTES_PER_MIXED_ACTIVATION if in_half else 4)

    rounds, keep = plan.rounds_done(plan.steps), settings.keep
    last = rounds if keep.last == "all" else max(keep.last, 2)
    kept = min(last + (rounds // keep.every if keep.every else 0) + 1, rounds)  # and the best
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
