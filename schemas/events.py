"""What workers and backends tell the driver."""

from typing import Literal

from schemas.records import Preview, Record, Version


class Notice(Record):
    text: str
    warning: bool = False


class Preparing(Record):
    what: str
    done: int
    total: int


class Progress(Record):
    stage: str
    step: int
    loss: float | None
    seconds_per_step: float


class Uploading(Record):
    """A job has reached `step`. `Committed`, `Outrun` or `StageFailed` follows."""

    stage: str
    step: int


class Committed(Record):
    version: Version


class Resumed(Record):
    """A job has read the stage from the store. After damage, `step` is lower than the driver knew."""

    stage: str
    step: int


class Outrun(Record):
    """Another writer took the version's number first, and the work was dropped."""

    stage: str
    winner: Version | None


class Failure(Record):
    message: str
    kind: Literal["input", "store", "other"] = "other"


class StageFailed(Record):
    stage: str
    failure: Failure


class PreviewSaved(Record):
    preview: Preview
    location: str


class JobEnded(Record):
    """The group is free again. A training job's upload may still be in flight."""

    group: int
    failure: Failure | None = None
    fatal: bool = False
    """The failure also ends the group."""


class GroupReady(Record):
    group: int


class GroupEnded(Record):
    """The group's workers are gone, and so is anything that they had not committed."""

    group: int
    error: str | None = None


Event = (
    Notice
    | Preparing
    | Progress
    | Uploading
    | Committed
    | Resumed
    | Outrun
    | StageFailed
    | PreviewSaved
    | JobEnded
    | GroupReady
    | GroupEnded
)
