"""What workers and backends tell the driver."""

from schemas.records.run import FailureKind, Preview, Record, Version
from schemas.records.scores import Evaluation


class Notice(Record):
    text: str
    warning: bool = False


class Progress(Record):
    stage: str
    step: int
    loss: float | None
    seconds_per_step: float


class Working(Record):
    """A sign of life for the watchdog, from a job that has no steps to report."""


class Uploading(Record):
    """A job has reached `step`. `Committed`, `CommitLost` or `StageFailed` follows."""

    stage: str
    step: int


class Committed(Record):
    version: Version


class Resumed(Record):
    """A job has read the stage from the store. After damage, `step` is lower than the driver knew."""

    stage: str
    step: int


class CommitLost(Record):
    """Another writer took the version's number first, and the work was dropped."""

    stage: str
    winner: Version | None


class Failure(Record):
    message: str
    kind: FailureKind = "other"


class StageFailed(Record):
    stage: str
    failure: Failure


class PreviewSaved(Record):
    preview: Preview
    location: str


class Evaluated(Record):
    evaluation: Evaluation


class JobEnded(Record):
    """The group is free again. A training job's upload may still be in flight."""

    failure: Failure | None = None
    fatal: bool = False
    """The failure also ends the group."""


class GroupReady(Record):
    """All of the group's workers have started."""


class GroupBroken(Record):
    """The group cannot go on, through no fault of its job. `GroupEnded` follows."""

    cause: str


class Draining(Record):
    """A node is about to be taken away: one of the group's, or without a group, the driver's own."""

    host: str


class GroupEnded(Record):
    """The group's workers are gone, and so is anything that they had not committed."""

    error: str | None = None
    unplaced: bool = False
    """It never began, since the cluster gave its devices to another job."""


Event = (
    Notice
    | Progress
    | Working
    | Uploading
    | Committed
    | Resumed
    | CommitLost
    | StageFailed
    | PreviewSaved
    | Evaluated
    | JobEnded
    | GroupReady
    | GroupBroken
    | Draining
    | GroupEnded
)

# An event, and the group that it comes from.
Message = tuple[int | None, Event]
