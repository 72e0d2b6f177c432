"""What runs next, and where: a pure function from the state of a run to actions.

Capacity is counted in slots: GPUs, or CPU cores without any. The stage that is furthest behind in
rounds goes first, so stages that share devices take turns and none starves.
"""

from dataclasses import dataclass, field

from schemas.records import StagePlan


@dataclass(frozen=True)
class Shape:
    workers: int
    slots_each: int = 1

    @property
    def slots(self) -> int:
        return self.workers * self.slots_each

    def suits(self, needed: "Shape") -> bool:
        return self.workers == needed.workers and self.slots_each >= needed.slots_each


@dataclass
class Stage:
    name: str
    plan: StagePlan
    shape: Shape
    committed: int = 0
    uploading: int | None = None
    """The step of a version that is not committed yet. Until it is, only `group` can continue from it."""
    group: int | None = None
    """The group that ran its last job."""
    busy: bool = False

    @property
    def reached(self) -> int:
        return max(self.uploading or 0, self.committed)

    @property
    def finished(self) -> bool:
        return self.reached >= self.plan.steps

    @property
    def rounds_done(self) -> int:
        return self.plan.rounds_done(self.reached)


@dataclass
class Group:
    id: int
    shape: Shape
    busy: bool = False
    closing: bool = False


@dataclass
class State:
    capacity: int
    stages: list[Stage]
    """Those in training, in the config's order."""
    groups: list[Group] = field(default_factory=list)
    preview_every: int | None = None
    previewed_round: int = 0
    previewing: int | None = None
    """The group that is making a preview."""


@dataclass(frozen=True)
class Train:
    group: int | Shape
    """An idle group, or the shape of a new one."""
    stage: str
    to_step: int


@dataclass(frozen=True)
class MakePreview:
    group: int | Shape
    round: int


@dataclass(frozen=True)
class StopGroup:
    group: int


Action = Train | MakePreview | StopGroup


def current_round(stages: list[Stage]) -> int:
    """The last round that every stage has completed."""
    unfinished = [stage.rounds_done for stage in stages if not stage.finished]
    return min(unfinished) if unfinished else max((stage.rounds_done for stage in stages), default=0)


def due_preview(state: State) -> int | None:
    if state.preview_every is None:
        return None
    round_ = current_round(state.stages)
    every = 1 if all(stage.finished for stage in state.stages) else state.preview_every
    return round_ if round_ // every > state.previewed_round // every else None


def schedule(state: State) -> list[Action]:
    pool = _Pool(state)
    ready = [stage for stage in state.stages if not stage.busy and not stage.finished]
    ready.sort(key=lambda stage: stage.rounds_done)
    actions: list[Action] = []

    held: list[Stage] = []
    if (round_ := due_preview(state)) is not None:
        # The slowest stages wait until the preview has begun, so that no round goes unseen.
        held = [stage for stage in ready if stage.rounds_done == round_]
        ready = [stage for stage in ready if stage not in held]
        committed = all(stage.committed >= stage.plan.end_of_round(round_) for stage in state.stages)
        place = pool.take_for_preview(state.stages, held)
        if place is not None and committed and state.previewing is None:
            actions.append(MakePreview(place, round_))

    for position, stage in enumerate(ready):
        place = pool.take_for(stage, others=held + ready[position + 1 :])
        if place is not None:
            actions.append(Train(place, stage.name, stage.plan.end_of_round(stage.rounds_done + 1)))
        elif stage.uploading is None and not pool.will_free_group_for(stage):
            # Stages behind it in the queue wait too, or they would take the room again and again.
            return actions + pool.make_room(stage.shape)
        else:
            held.append(stage)

    unwanted = [group for group in pool.idle if not any(group.shape.suits(stage.shape) for stage in held)]
    return actions + [StopGroup(group.id) for group in unwanted]


class _Pool:
    """The groups and the slots that this round of decisions has not given away yet."""

    def __init__(self, state: State) -> None:
        self.idle = [group for group in state.groups if not group.busy and not group.closing]
        self._free = state.capacity - sum(group.shape.slots for group in state.groups)
        self._closing = sum(group.shape.slots for group in state.groups if group.closing)
        self._taken = [group.shape for group in state.groups if group.busy]
        self._previewing = state.previewing

    def _take(self, group: Group) -> int:
        self.idle.remove(group)
        self._taken.append(group.shape)
        return group.id

    def _start(self, shape: Shape) -> Shape | None:
        if shape.slots > self._free:
            return None
        self._free -= shape.slots
        self._taken.append(shape)
        return shape

    def take_for_preview(self, stages: list[Stage], held: list[Stage]) -> int | Shape | None:
        if not self.idle:
            return None if self._taken else self._start(min((s.shape for s in stages), key=lambda s: s.slots))
        needed = {stage.group for stage in stages if not stage.finished}
        paused = {stage.group for stage in held}
        chosen = self._take(min(self.idle, key=lambda group: (group.id in needed, group.id not in paused)))
        self._previewing = chosen if self._previewing is None else self._previewing
        return chosen

    def take_for(self, stage: Stage, others: list[Stage]) -> int | Shape | None:
        suitable = [group for group in self.idle if group.shape.suits(stage.shape)]
        if own := [group for group in suitable if group.id == stage.group]:
            return self._take(own[0])
        if stage.uploading is not None:
            return None
        if spare := [group for group in suitable if all(other.group != group.id for other in others)]:
            return self._take(spare[0])
        if stage.group is not None and stage.group == self._previewing:
            return None  # a new group for every preview would cost more than the wait
        return self._start(stage.shape) or (self._take(suitable[0]) if suitable else None)

    def will_free_group_for(self, stage: Stage) -> bool:
        return any(shape.suits(stage.shape) for shape in self._taken)

    def make_room(self, shape: Shape) -> list[Action]:
        room, stops = self._free + self._closing, []
        for group in self.idle:
            if room < shape.slots:
                room += group.shape.slots
                stops.append(group.id)
        return [StopGroup(group) for group in stops] if room >= shape.slots else []
