"""Divides the GPUs among the stages with `devices: auto`, and forecasts when each stage will finish.

The aim is that the stages finish together. Resizing a running stage restarts its workers, so it is only done if it
saves more time than it costs.
"""

import bisect
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from orchestrator.scheduler.resources import FreeResources, GroupShape, Pool
from orchestrator.scheduler.state import Stage, State

Workers = dict[str, int]

# A stage that ends early frees its GPUs for the others, so a small imbalance costs nothing, while a restart does.
# A running stage only loses GPUs if that saves this fraction of the time left, and the time of this many restarts.
_MARGIN = 0.15
_RESTARTS = 10


def divide(state: State) -> Workers:
    """Returns the world size for each active elastic stage. Stages with fixed `devices` are placed first."""
    active = state.active()
    whole = FreeResources(state.pools, (stage.shape for stage in active))
    room = whole.copy()
    fixed = sorted((stage.shape for stage in active if not stage.elastic), key=lambda shape: -shape.workers)
    seated = list(filter(None, map(room.allocate, fixed)))

    sharing: list[Stage] = []
    in_turns: Workers = {}
    for stage in sorted((stage for stage in active if stage.elastic), key=lambda stage: not stage.shape.is_choosy):
        if _fit(room, [*sharing, stage], {other.name: 1 for other in active}):
            sharing.append(stage)
            continue
        # This stage must take turns. At the size of the largest stage in its way, it can reuse that stage's group.
        pools = {pool.name for pool in state.pools if pool.serves(stage.shape)}
        size = max((new.shape.workers for new in seated if pools & new.allocation.keys()), default=1)
        in_turns[stage.name] = max(min(size, stage.batch_size, whole.most_workers(stage.shape)), 1)
    return in_turns | (_share(room, sharing, state) if sharing else {})


def _share(room: FreeResources, stages: Sequence[Stage], state: State) -> Workers:
    """Returns a division from scratch if it ends much sooner, and otherwise one that only adds idle GPUs."""
    least = {stage.name: 1 for stage in stages}
    running = {s.name: s.shape.workers for s in stages if (g := state.group_of(s)) and g.shape.suits(s.shape)}
    afresh = _hand_out(room, stages, least)
    if not _fit(room, stages, least | running):
        return afresh
    grown = _grow_where_it_pays(room, stages, least | running, running)
    finish = _finish(stages, grown, running)
    restart = max((stage.restart_seconds for stage in stages if stage.name in running), default=0)
    return afresh if finish - _finish(stages, afresh, running) > max(_MARGIN * finish, _RESTARTS * restart) else grown


def _fit(room: FreeResources, stages: Sequence[Stage], workers: Mapping[str, int]) -> bool:
    return room.copy().allocate_all(stage.shape.of(workers[stage.name]) for stage in stages)


def _finish_of(stage: Stage, workers: int, running: Mapping[str, int]) -> float:
    restart = 0 if running.get(stage.name, workers) == workers else stage.restart_seconds
    return stage.seconds_left(workers) + restart


def _finish(stages: Sequence[Stage], workers: Mapping[str, int], running: Mapping[str, int]) -> float:
    return max(_finish_of(stage, workers[stage.name], running) for stage in stages)


def _hand_out(room: FreeResources, stages: Sequence[Stage], workers: Workers, frozen: Sequence[str] = ()) -> Workers:
    """Repeatedly adds workers to the stage that would finish last, until no stage can grow."""
    growing = [stage for stage in stages if stage.name not in frozen]
    while rungs := list(_ladder(growing, workers, room.most_workers(GroupShape(1)))):
        fitting = bisect.bisect_left(rungs, True, key=lambda rung: not _fit(room, stages, rung[1]))
        workers = rungs[fitting - 1][1] if fitting else workers
        if fitting < len(rungs):
            growing.remove(rungs[fitting][0])
    return workers


def _ladder(stages: Sequence[Stage], workers: Workers, gpus: int) -> Iterator[tuple[Stage, Workers]]:
    """Yields ever larger divisions, each with the stage that grew, by just enough to reduce its per-GPU batch."""
    while sum(workers.values()) <= gpus and (able := [s for s in stages if workers[s.name] < s.batch_size]):
        last = max(able, key=lambda stage: stage.seconds_left(workers[stage.name]))
        share = math.ceil(last.batch_size / workers[last.name])
        workers = workers | {last.name: math.ceil(last.batch_size / (share - 1))}
        yield last, workers


def _grow_where_it_pays(room: FreeResources, stages: Sequence[Stage], workers: Workers, running: Workers) -> Workers:
    """Gives idle GPUs to the stages that gain more than their restart costs, and shrinks none."""
    frozen: list[str] = []
    while True:
        grown = _hand_out(room, stages, workers, frozen)
        losers = [
            stage.name
            for stage in stages
            if grown[stage.name] != running.get(stage.name, grown[stage.name])
            and _finish_of(stage, grown[stage.name], running) >= stage.seconds_left(running[stage.name])
        ]
        if not losers:
            return grown
        frozen += losers


@dataclass(frozen=True)
class Phase:
    """A period of a forecast in which the world sizes stay the same. It ends when a stage finishes."""

    seconds: float
    workers: dict[str, int]
    in_turns: bool
    finishing: list[str]


def forecast(pools: Sequence[Pool], stages: Sequence[Stage]) -> list[Phase]:
    """Simulates the rest of the run on these pools, and returns its phases in order."""
    state = State(pools, [replace(stage) for stage in stages])
    phases = []
    while active := state.active():
        workers = {stage.name: stage.shape.workers for stage in active} | divide(state)
        shapes = [stage.shape.of(workers[stage.name]) for stage in active]
        in_turns = not FreeResources(pools).allocate_all(shapes)
        pace = {stage.name: stage.seconds_per_step(workers[stage.name]) for stage in active}
        if in_turns:  # a round lasts as long as all of its jobs
            jobs = {stage.name: float(stage.plan.steps_per_job) for stage in active}
            slot_seconds = [jobs[s.name] * pace[s.name] * shape.slots for s, shape in zip(active, shapes, strict=True)]
            # A stage whose nodes have left is assumed to get them back.
            capacity = max(sum(pool.slots for pool in pools), *(shape.slots for shape in shapes))
            round_seconds = max(sum(slot_seconds) / capacity, *(jobs[name] * pace[name] for name in jobs))
            pace = {name: round_seconds / steps for name, steps in jobs.items()}

        seconds = min((stage.plan.steps - stage.committed) * pace[stage.name] for stage in active)
        for stage in active:
            stage.committed = min(stage.committed + round(seconds / pace[stage.name]), stage.plan.steps)
        phases.append(Phase(seconds, workers, in_turns, [stage.name for stage in active if stage.finished]))
    return phases


def time_left(pools: Sequence[Pool], stages: Sequence[Stage]) -> dict[str, float]:
    """Returns the seconds until each unfinished stage ends, including the turns that other stages take meanwhile."""
    phases = forecast(pools, stages)
    ends = itertools.accumulate(phase.seconds for phase in phases)
    return {name: end for phase, end in zip(phases, ends, strict=True) for name in phase.finishing}


def first_workers(phases: Sequence[Phase]) -> dict[str, int]:
    """Returns the world size with which each stage begins."""
    return {name: workers for phase in reversed(phases) for name, workers in phase.workers.items()}
