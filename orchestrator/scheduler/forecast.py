"""How a run would go on an unchanging cluster: which stages train when, and on how many workers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from orchestrator.scheduler.division import divide
from orchestrator.scheduler.room import Pool, Room
from orchestrator.scheduler.state import Stage, State


@dataclass(frozen=True)
class Phase:
    """It ends when a stage finishes."""

    seconds: float
    workers: dict[str, int]
    in_turns: bool
    finishing: list[str]


def forecast(pools: Sequence[Pool], stages: Sequence[Stage]) -> list[Phase]:
    state, phases = State(pools, [replace(stage) for stage in stages]), list[Phase]()
    while active := state.active():
        workers = {stage.name: stage.shape.workers for stage in active} | divide(state)
        shapes = [stage.shape.of(workers[stage.name]) for stage in active]
        in_turns = not Room(pools).seat_all(shapes)
        pace = {stage.name: stage.seconds_per_step(workers[stage.name]) for stage in active}
        if in_turns:  # a round lasts as long as all of its jobs
            jobs = {stage.name: float(stage.plan.steps_per_job) for stage in active}
            slot_seconds = [jobs[s.name] * pace[s.name] * shape.slots for s, shape in zip(active, shapes, strict=True)]
            capacity = max(sum(pool.slots for pool in pools), 1)
            round_seconds = max(sum(slot_seconds) / capacity, *(jobs[name] * pace[name] for name in jobs))
            pace = {name: round_seconds / steps for name, steps in jobs.items()}

        seconds = min((stage.plan.steps - stage.committed) * pace[stage.name] for stage in active)
        for stage in active:
            stage.committed = min(stage.committed + round(seconds / pace[stage.name]), stage.plan.steps)
        phases.append(Phase(seconds, workers, in_turns, [stage.name for stage in active if stage.finished]))
    return phases


def first_workers(phases: Sequence[Phase]) -> dict[str, int]:
    """The workers on which each stage begins."""
    return {name: workers for phase in reversed(phases) for name, workers in phase.workers.items()}
