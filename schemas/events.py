"""Defines the events that workers and backends send to the driver."""

from schemas.records.checkpoints import Version
from schemas.records.previews import Preview
from schemas.records.run import FailureKind, Record
from schemas.records.scores import Evaluation


class Event(Record):
    """The base class of all events."""


class Notice(Event):
    """A worker has logged a message for the user."""

    text: str
    warning: bool = False


class Progress(Event):
    """A training job has reached `step`."""

    stage: str
    step: int
    loss: float | None
    seconds_per_step: float
    gpu_name: str | None = None
    precision: str = "fp32"


class Working(Event):
    """A job that has no steps to report tells the watchdog that it is alive."""


class Uploading(Event):
    """A job has begun to upload a checkpoint. `Committed`, `CommitLost` or `StageFailed` follows."""

    stage: str
    step: int
    draft: Version
    """The checkpoint's record, which does not list its files yet."""


class Committed(Event):
    """A checkpoint has been committed to the store."""

    version: Version


class Resumed(Event):
    """A job has read the stage from the store. After damage, `step` is lower than the driver knew."""

    stage: str
    step: int


class CommitLost(Event):
    """Another writer took the checkpoint's number first, so the work was dropped."""

    stage: str
    winner: Version | None


class Failure(Record):
    message: str
    kind: FailureKind = "other"


class StageFailed(Event):
    """A stage cannot continue."""

    stage: str
    failure: Failure


class PreviewSaved(Event):
    preview: Preview
    location: str


class Evaluated(Event):
    """A checkpoint has been evaluated. If it is still being uploaded, the scores are stored once it is committed."""

    evaluation: Evaluation


class JobEnded(Event):
    """The worker group is free again. A training job's upload may still be in flight."""

    failure: Failure | None = None
    fatal: bool = False
    """If this is true, the failure also ends the group."""


class GroupReady(Event):
    """All of the group's workers have started."""


class GroupBroken(Event):
    """The group cannot go on, through no fault of its job. `GroupEnded` follows."""

    cause: str


class Draining(Event):
    """A node is about to be removed. It is one of the group's or, if there is no group, the driver's own."""

    host: str


class GroupEnded(Event):
    """The group's workers are gone, and so is anything that they had not committed."""

    error: str | None = None
    unplaced: bool = False
    """If this is true, the group never started, since the cluster gave its devices to another job."""


# A message pairs the id of a worker group with an event from it.
Message = tuple[int | None, Event]
