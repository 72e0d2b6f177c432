"""What a driver asks of a group of workers."""

from typing import Any

from pydantic import Field

from schemas.config import Cascade, DeviceKind
from schemas.records import Encoder, Record, Start


class Workplace(Record):
    """What a worker needs for all of its jobs."""

    store: str
    storage_options: dict[str, Any] = Field(repr=False)
    device: DeviceKind


class PrepareJob(Record):
    dataset: str
    """The id under which the prepared data are stored."""
    config: Cascade
    encoder: Encoder | None


class TrainJob(Record):
    """Reload the stage's latest version, train it up to `to_step`, publish. Repeating it is harmless."""

    start: Start
    stage: str
    to_step: int
    resumed_version: int
    """The stage's latest version when the command began. A later one with another recipe is a rival's."""


class PreviewJob(Record):
    start: Start
    round: int
    threads: int


Job = PrepareJob | TrainJob | PreviewJob
