"""What a driver asks of a group of workers."""

from typing import Any

from pydantic import Field

from schemas.config import Cascade, Config, DeviceKind
from schemas.records import Encoder, Record, Start


class Workplace(Record):
    """What a worker needs for all of its jobs."""

    store: str
    storage_options: dict[str, Any] = Field(repr=False)
    retry_for: float
    device: DeviceKind
    credentials: dict[str, str] = Field(default={}, repr=False)
    """Environment variables, for workers that do not inherit the driver's."""

    @classmethod
    def of(cls, config: Config, device: DeviceKind) -> "Workplace":
        return cls(
            store=config.store, storage_options=config.storage_options, retry_for=config.retry_for, device=device
        )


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
    """The stage's highest number when the command began. A later rollback or other recipe is a rival's."""
    elastic: bool = False
    """The number of workers may change from job to job, and each one's share of the batch with it."""


class PreviewJob(Record):
    start: Start
    round: int
    threads: int


Job = PrepareJob | TrainJob | PreviewJob
