"""What the scheduler knows, and what it can decide."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from orchestrator.scheduler.resources import Allocation, GroupShape, NewGroup, Pool
from schemas.records.run import StagePlan


@dataclass(frozen=True)
class EarlyStopGate:
    """Early stopping. Waiting for the scores makes it end at the same steps, whatever the timing."""

    every: int
    followers: Sequence[str]
    """These begin no round beyond one whose score is not in."""
    sources: Sequence[str] = ()
    """The score uses these stages too, so it waits until they have ended the round."""


@dataclass
class Stage:
    name: str
    plan: StagePlan
    shape: GroupShape
    committed: int = 0
    uploading: int | None = None
    """The step of a version that is not committed yet. Until it is, only `group` can continue from it."""
    under_way: int = 0
    """The step that its running job last reported."""
    group: int | None = None
    """The group that ran its last job."""
    busy: bool = False
    resting: bool = False
    """It is backing off after a failure."""
    after: Sequence[str] = ()
    lacks: Mapping[str, int] = field(default_factory=dict)
    """The steps of other stages that its next job needs, and that are not committed yet."""
    rounds_before: int = 0
    """The rounds of the stages that it comes after. Its own are counted on from there."""
    served_in_round: int | None = None
    """The run's round when it last got a job."""
    elastic: bool = False
    """The scheduler chooses its number of workers."""
    batch_size: int = 1
    seconds_per_example: float = 1
    """On one worker."""
    restart_seconds: float = 0
    """What it loses by changing groups."""
    evaluated: bool = False
    unscored_step: int | None = None
    """That of its oldest committed version that waits for a score."""
    watch: EarlyStopGate | None = None

    @property
    def reached(self) -> int:
        return max(self.uploading or 0, self.committed)

    @property
    def finished(self) -> bool:
        return self.reached >= self.plan.steps

    @property
    def rounds_done(self) -> int:
        return self.rounds_before + self.plan.rounds_done(self.reached)

    @property
    def owes_scores(self) -> bool:
        return self.unscored_step is not None or (self.evaluated and self.uploading is not None)

    def end_of_round(self, round_: int) -> int:
        return self.plan.end_of_round(max(round_ - self.rounds_before, 0))

    def next_watched_round(self, every: int) -> int | None:
        if self.unscored_step is not None:
            return self.rounds_before + self.plan.rounds_done(self.unscored_step)
        if self.committed >= self.plan.steps:
            return None
        due = (self.plan.rounds_done(self.committed) // every + 1) * every
        return self.rounds_before + min(due, self.plan.rounds_done(self.plan.steps))

    def seconds_per_step(self, workers: int) -> float:
        """A step lasts as long as the largest share of the batch."""
        return math.ceil(self.batch_size / workers) * self.seconds_per_example

    def seconds_left(self, workers: int) -> float:
        return max(self.plan.steps - max(self.reached, self.under_way), 0) * self.seconds_per_step(workers)


@dataclass
class Group:
    id: int
    shape: GroupShape
    allocation: Allocation
    busy: bool = False
    closing: bool = False


@dataclass
class State:
    pools: Sequence[Pool]
    stages: Sequence[Stage]
    """Those in training, in the config's order."""
    groups: Sequence[Group] = field(default_factory=list)
    preview_every: int | None = None
    previewed_round: int = 0
    previewing: int | None = None
    """The group that is making a preview."""

    def awaited_by(self, stage: Stage) -> list[str]:
        return [s.name for s in self.stages if s.name in stage.after and s.committed < s.plan.steps]

    def active(self) -> list[Stage]:
        """The stages that have steps left, and wait for no other."""
        return [stage for stage in self.stages if not stage.finished and not self.awaited_by(stage)]

    def waits_for_a_score(self, stage: Stage) -> bool:
        watched = (
            s.next_watched_round(s.watch.every) for s in self.stages if s.watch and stage.name in s.watch.followers
        )
        return any(round_ is not None and stage.rounds_done >= round_ for round_ in watched)

    def can_be_scored(self, stage: Stage) -> bool:
        if stage.unscored_step is None:
            return False
        round_ = stage.rounds_before + stage.plan.rounds_done(stage.unscored_step)
        sources = (s for s in self.stages if stage.watch and s.name in stage.watch.sources)
        return all(source.committed >= source.end_of_round(round_) for source in sources)

    def group_of(self, stage: Stage) -> Group | None:
        return next((group for group in self.groups if group.id == stage.group and not group.closing), None)


@dataclass(frozen=True)
class Train:
    group: int | NewGroup
    stage: str
    to_step: int


@dataclass(frozen=True)
class Evaluate:
    group: int | NewGroup
    stage: str


@dataclass(frozen=True)
class MakePreview:
    group: int | NewGroup
    round: int


@dataclass(frozen=True)
class StopGroup:
    """A job that the group is running saves the step that it has reached."""

    group: int


@dataclass(frozen=True)
class Resize:
    stage: str
    workers: int


Action = Train | Evaluate | MakePreview | StopGroup | Resize
