"""Resolves what a config leaves open: each stage's length in steps, its workers and their threads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from orchestrator.backends import Resources
from orchestrator.scheduler import Shape
from schemas.errors import UsageError
from schemas.records import Position, StagePlan, Start
from schemas.stage import StageConfig

_MOST_THREADS = {"cpu": 16, "cuda": 8, "mps": 8}


@dataclass(frozen=True)
class Placement:
    threads: int
    shape: Shape


def place_stages(
    stages: Sequence[StageConfig], training: Sequence[str], resources: Resources, previous: Start | None
) -> tuple[dict[str, Placement], int]:
    """Each stage's workers, and the slots that there are in all."""
    active = [stage for stage in stages if stage.name in training]
    workers = {stage.name: 1 for stage in stages} | _workers(active, resources)
    at_once = sum(workers[name] for name in training) if resources.concurrent else 1
    if resources.device != "cpu":
        at_once = min(at_once, resources.gpus or 1)
    automatic = max(min(resources.cpus // at_once, resources.node_cpus, _MOST_THREADS[resources.device]), 1)

    placements = {}
    for stage in stages:
        recorded = previous.plans.get(stage.name) if previous else None
        threads = stage.threads if stage.threads != "auto" else recorded.threads if recorded else automatic
        count, slots_each = workers[stage.name], 1
        if resources.concurrent and resources.device == "cpu":
            # More threads than cores are slow, but give the weights that were asked for.
            slots_each = max(min(threads, resources.node_cpus, resources.cpus // count), 1)
        placements[stage.name] = Placement(threads, Shape(count, slots_each))

    if not resources.concurrent or resources.device == "mps":
        return placements, 1
    if resources.device == "cuda":
        return placements, resources.gpus
    return placements, max(resources.cpus, *workers.values())


def _workers(stages: Sequence[StageConfig], resources: Resources) -> dict[str, int]:
    if not resources.concurrent:
        return {}
    asked = {stage.name: stage.devices for stage in stages if stage.devices != "auto"}
    limit, unit = {
        "cuda": (resources.gpus, "GPUs"),
        "mps": (1, "MPS device"),
        "cpu": (math.inf if resources.local else resources.cpus, "CPUs"),
    }[resources.device]
    for name, count in asked.items():
        if count > limit:
            raise UsageError(
                f"stages.{name}.devices: {count} were asked for, but {resources.place} has {limit} {unit}. "
                "Lower it, or use `devices: auto`."
            )
    automatic = [stage for stage in stages if stage.devices == "auto"]
    if resources.device != "cuda" or not automatic:
        return asked
    share, extra = divmod(max(resources.gpus - sum(asked.values()), 0), len(automatic))
    return asked | {s.name: max(min(share + (i < extra), s.batch_size), 1) for i, s in enumerate(automatic)}


def plan_stage(stage: StageConfig, placement: Placement, examples: int, position: Position | None) -> StagePlan:
    def in_steps(epochs: float | None) -> Fraction:
        return Fraction(str(epochs)) * examples / stage.batch_size

    position = position or Position()
    steps = stage.steps
    if steps is None:
        # Counted from the examples already seen, which holds when the batch size has changed.
        remaining = math.ceil(in_steps(stage.epochs) - Fraction(position.cursor, stage.batch_size))
        steps = position.step + max(remaining, 0)
    return StagePlan(
        steps=steps,
        steps_per_job=max(Fraction(stage.steps_per_job or in_steps(stage.epochs_per_job)), Fraction(1)),
        devices=placement.shape.workers,
        threads=placement.threads,
    )
