"""Gives out jobs. The stage that is furthest behind in rounds goes first, unless another has waited too long."""

from collections.abc import Sequence

from orchestrator.scheduler.allocation import divide
from orchestrator.scheduler.resources import FreeResources, GroupShape, NewGroup
from orchestrator.scheduler.state import Action, Evaluate, Group, MakePreview, Resize, Stage, State, StopGroup, Train

# Stages that are in step get a job every round. One that is ahead lets the others catch up, but does not starve.
_ROUNDS_WITHOUT_A_JOB = 2


def current_round(stages: Sequence[Stage]) -> int:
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
    """One decision can allow the next, so apply the actions and ask again until there are none."""
    return _resizes(state) or _jobs(state)


def _resizes(state: State) -> list[Action]:
    division, actions = divide(state), list[Action]()
    # A finished stage holds its devices until its last scores are in, so a restart for them would only wait.
    lingers = any(stage.finished and stage.owes_scores for stage in state.stages)
    for stage in state.stages:
        if lingers and state.group_of(stage):
            continue
        if (workers := division.get(stage.name, stage.shape.workers)) != stage.shape.workers:
            actions.append(Resize(stage.name, workers))
            if (group := state.group_of(stage)) and (stage.busy or not group.busy):
                actions.append(StopGroup(group.id))
    return list(dict.fromkeys(actions))


def _evaluations(state: State, offer: "_Offer", whole: FreeResources) -> list[Evaluate]:
    """They come first, so that none falls behind. A stage that trains on and has no group gets one as if to train."""
    actions = []
    for stage in (stage for stage in state.stages if not stage.busy and not stage.resting):
        if state.can_be_scored(stage):
            place: int | NewGroup | None = offer.take_own(stage)
            if place is None and stage.finished and stage.uploading is None:
                place = offer.take_any(state.stages, [stage] if whole.fits(stage.shape) else [])
            if place is not None:
                actions.append(Evaluate(place, stage.name))
        elif stage.finished and stage.owes_scores and stage.uploading is not None:
            offer.take_own(stage)  # kept for its last version
    return actions


def _jobs(state: State) -> list[Action]:
    offer, whole = _Offer(state), FreeResources(state.pools)
    ready = [stage for stage in state.active() if not stage.busy and not stage.resting and whole.fits(stage.shape)]
    overdue = current_round(state.stages) - _ROUNDS_WITHOUT_A_JOB
    ready.sort(key=lambda stage: (stage.served_in_round is None or stage.served_in_round > overdue, stage.rounds_done))
    evaluations = _evaluations(state, offer, whole)
    ready = [stage for stage in ready if all(stage.name != action.stage for action in evaluations)]
    actions = list[Action](evaluations)

    held = [s for s in ready if (s.lacks or state.waits_for_a_score(s)) and not state.can_be_scored(s)]
    if (round_ := due_preview(state)) is not None:
        # The slowest stages wait until the preview has begun, so that no round goes unseen.
        held += [stage for stage in ready if stage.rounds_done == round_ and stage not in held]
        committed = all(stage.committed >= stage.end_of_round(round_) for stage in state.stages)
        place = offer.take_for_preview(state.stages, held)
        if place is not None and committed and state.previewing is None:
            actions.append(MakePreview(place, round_))

    ready = [stage for stage in ready if stage not in held]
    for position, stage in enumerate(ready):
        place = offer.take_for(stage, others=held + ready[position + 1 :])
        if place is not None and state.can_be_scored(stage):
            actions.append(Evaluate(place, stage.name))
        elif place is not None:
            actions.append(Train(place, stage.name, stage.end_of_round(stage.rounds_done + 1)))
        elif stage.uploading is None and not offer.will_free_group_for(stage):
            actions += offer.make_room(stage.shape)
        else:
            held.append(stage)

    unwanted = [group for group in offer.idle if not any(group.shape.suits(stage.shape) for stage in held)]
    return actions + [StopGroup(group.id) for group in unwanted]


class _Offer:
    """The groups and the room that this round of decisions has not given away yet."""

    def __init__(self, state: State) -> None:
        self.idle = [group for group in state.groups if not group.busy and not group.closing]
        self._pools = state.pools
        self._now = FreeResources(state.pools, (stage.shape for stage in state.stages if not stage.finished))
        self._soon = self._now.copy()  # once the closing groups have gone
        for group in state.groups:
            for room in (self._now,) if group.closing else (self._now, self._soon):
                room.occupy(group.shape, group.allocation)
        self._taken = [group.shape for group in state.groups if group.busy and not group.closing]
        self._previewing = state.previewing

    def _take(self, group: Group) -> int:
        self.idle.remove(group)
        self._taken.append(group.shape)
        return group.id

    def _start(self, shape: GroupShape) -> NewGroup | None:
        # Room that is free now may be promised to a stage that waits for more to join it.
        new = self._now.allocate(shape) if self._soon.fits(shape) else None
        if new:
            self._soon.occupy(shape, new.allocation)
            self._taken.append(shape)
        return new

    def take_own(self, stage: Stage) -> int | None:
        return next((self._take(group) for group in self.idle if group.id == stage.group), None)

    def take_for_preview(self, stages: Sequence[Stage], held: list[Stage]) -> int | NewGroup | None:
        place = self.take_any(stages, held)
        if isinstance(place, int) and self._previewing is None:
            self._previewing = place
        return place

    def take_any(self, stages: Sequence[Stage], held: list[Stage]) -> int | NewGroup | None:
        if not self.idle:
            # At the shape of a stage, the group can train it afterwards.
            shapes = sorted((stage.shape for stage in held), key=lambda shape: shape.slots)
            shapes.append(GroupShape(1, min(stage.shape.slots_each for stage in stages)))
            return None if self._taken else next(filter(None, map(self._start, shapes)), None)
        needed = {stage.group for stage in stages if not stage.finished}
        paused = {stage.group for stage in held}
        return self._take(min(self.idle, key=lambda group: (group.id in needed, group.id not in paused)))

    def take_for(self, stage: Stage, others: list[Stage]) -> int | NewGroup | None:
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

    def make_room(self, shape: GroupShape) -> list[Action]:
        """Keeps room for the shape from the stages behind it in the queue, which would take it again and again."""
        pools = [pool for pool in self._pools if pool.serves(shape)]
        in_the_way = [group for group in self.idle if any(pool.name in group.allocation for pool in pools)]
        room, stopped = self._soon.copy(), list[Group]()
        for group in in_the_way:
            if not room.fits(shape):
                room.vacate(group.shape, group.allocation)
                stopped.append(group)
        if room.allocate(shape):
            self._soon = room
            self.idle = [group for group in self.idle if group not in stopped]
            return [StopGroup(group.id) for group in stopped]

        # Busy groups are in the way too, so the idle ones wait for them.
        self.idle = [group for group in self.idle if group not in in_the_way]
        for room in (self._now, self._soon):
            room.occupy(GroupShape(1), {pool.name: pool.slots for pool in pools})
        return []
