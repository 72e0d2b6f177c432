"""`devices: auto`: divides the GPUs so that the stages finish together, and only restarts when that pays."""

import bisect
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from orchestrator.scheduler.resources import FreeResources, GroupShape, Pool
from orchestrator.scheduler.state import Stage, State

Workers = dict[str, int]

# A stage that ends early hands its GPUs on, so a small imbalance loses nothing, while every restart does.
# GPUs are only taken from a running stage to bring the end nearer by this share, and by this many restarts.
_MARGIN = 0.15
_RESTARTS = 10


def divide(state: State) -> Workers:
    """The number of workers for each active stage that leaves it to the scheduler."""
    active = state.active()
    whole = FreeResources(state.pools, (stage.shape for stage in active))
    room = whole.copy()
    fixed = sorted((stage.shape for stage in active if not stage.elastic), key=lambda shape: -shape.workers)
    seated = list(filter(None, map(room.allocate, fixed)))

    sharing, in_turns = list[Stage](), Workers()
    for stage in sorted((stage for stage in active if stage.elastic), key=lambda stage: not stage.shape.is_choosy):
        if _fit(room, [*sharing, stage], {other.name: 1 for other in active}):
            sharing.append(stage)
            continue
        # At the size of the largest stage in its way, a turn leaves no GPU idle and needs no restart.
        pools = {pool.name for pool in state.pools if pool.serves(stage.shape)}
        size = max((new.shape.workers for new in seated if pools & new.allocation.keys()), default=1)
        in_turns[stage.name] = max(min(size, stage.batch_size, whole.most_workers(stage.shape)), 1)
    return in_turns | (_share(room, sharing, state) if sharing else {})


def _share(room: FreeResources, stages: Sequence[Stage], state: State) -> Workers:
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
    restarts = running.get(stage.name, workers) != workers
    return stage.seconds_left(workers) + restarts * stage.restart_seconds


def _finish(stages: Sequence[Stage], workers: Mapping[str, int], running: Mapping[str, int]) -> float:
    return max(_finish_of(stage, workers[stage.name], running) for stage in stages)


def _hand_out(room: FreeResources, stages: Sequence[Stage], workers: Workers, frozen: Sequence[str] = ()) -> Workers:
    """Gives more workers to the stage that would finish last, again and again, until none can have more."""
    growing, gpus = [stage for stage in stages if stage.name not in frozen], room.most_workers(GroupShape(1))
    while rungs := list(_ladder(growing, workers, gpus)):
        fitting = bisect.bisect_left(rungs, True, key=lambda rung: not _fit(room, stages, rung[1]))
        workers = rungs[fitting - 1][1] if fitting else workers
        if fitting < len(rungs):
            growing.remove(rungs[fitting][0])
    return workers


def _ladder(stages: Sequence[Stage], workers: Workers, gpus: int) -> Iterator[tuple[Stage, Workers]]:
    """Ever larger divisions, each with the stage that grew: by just enough to shorten its step."""
    while sum(workers.values()) <= gpus and (able := [s for s in stages if workers[s.name] < s.batch_size]):
        last = max(able, key=lambda stage: stage.seconds_left(workers[stage.name]))
        share = math.ceil(last.batch_size / workers[last.name])
        workers = workers | {last.name: math.ceil(last.batch_size / (share - 1))}
        yield last, workers


def _grow_where_it_pays(room: FreeResources, stages: Sequence[Stage], workers: Workers, running: Workers) -> Workers:
    """Hands out the idle GPUs, and takes none from a running stage."""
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
        in_turns = not FreeResources(pools).allocate_all(shapes)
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
