"""Defines the jobs that a driver sends to a group of workers."""

from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import Field

from schemas.config.code import Code
from schemas.config.evaluation import ScoreKind
from schemas.config.model_base import ExampleSpec
from schemas.config.run import Config, DeviceKind
from schemas.config.stage import StageConfig
from schemas.records.checkpoints import Version, VersionId
from schemas.records.run import Encoder, Record, StagePlan, Start, example_spec

_USUAL_PROTOCOLS = ("s3", "gs", "gcs", "az", "abfs", "hf", "http", "https", "ftp", "sftp")


class WorkerConfig(Record):
    """The settings that a worker needs for all of its jobs."""

    store: str
    storage_options: dict[str, Any] = Field(repr=False)
    retry_for: float
    device: DeviceKind
    credentials: dict[str, str] = Field(default={}, repr=False)
    """These environment variables are set in workers that do not inherit the driver's."""
    prepared: str | None = None
    data_options: dict[str, Any] = Field(default={}, repr=False)
    cache: str | None = None
    cache_size: int | None = None

    @classmethod
    def of(cls, config: Config, device: DeviceKind = "cpu") -> "WorkerConfig":
        data = config.data
        return cls(
            store=config.store,
            storage_options=config.storage_options,
            retry_for=config.retry_for,
            device=device,
            prepared=data.prepared,
            data_options=data.storage_options,
            cache=data.cache,
            cache_size=None if data.cache_size == "auto" else data.cache_size,
        )

    def data_options_for(self, url: str) -> dict[str, Any]:
        """Returns the URL's part of `data.storage_options`, or else the store's options if they suit its protocol."""
        protocols = [link.partition("://")[0] for link in url.split("::")]
        if self.data_options:
            by_protocol = self.data_options.keys() <= {*_USUAL_PROTOCOLS, *protocols}
            if by_protocol and len(protocols) == 1:
                return dict(self.data_options.get(protocols[0], {}))
            return self.data_options
        store_protocol, is_url, _ = self.store.partition("://")
        applies = protocols[-1] == store_protocol if is_url else protocols[-1] not in ("http", "https", "hf")
        if not applies:
            return {}
        return self.storage_options if len(protocols) == 1 else {protocols[-1]: self.storage_options}


@dataclass(frozen=True)
class StageSpec:
    """Everything that defines one stage for a job: the start's record, the stage's name and the user's code."""

    start: Start
    name: str
    code: Code = field(default_factory=Code)
    """The code never comes from a stored record: only code that the user has named or trusted may run."""

    @property
    def config(self) -> StageConfig:
        return self.start.config.stage(self.name)

    @property
    def plan(self) -> StagePlan:
        return self.start.plans[self.name]

    @property
    def encoder(self) -> Encoder | None:
        return self.start.encoders.of(self.config)

    @property
    def example(self) -> ExampleSpec:
        return example_spec(self.start.config, self.name, self.encoder)

    def sibling(self, name: str) -> "StageSpec":
        """Returns the spec of another stage of the same run."""
        return replace(self, name=name)


class TrainJob(Record):
    """Asks to train a stage from its latest checkpoint up to `to_step`, and publish. Repeating it is harmless."""

    start: Start
    code: Code
    stage: str
    to_step: int
    resumed_version: int
    """The highest checkpoint number when the command began. A later rollback or other recipe is a conflict."""
    needs: dict[str, int] = {}
    """Maps each stage that this one needs to the step whose weights it gets."""


class PreviewJob(Record):
    """Asks for the sample grid of a round."""

    start: Start
    code: Code
    round: int
    threads: int
    reduction: int = 1
    """The numbers of images are divided by this, in a run that is too short for whole previews."""
    newest: dict[str, VersionId] = {}
    """Each stage's newest checkpoint. A group that does not have it in memory reads the latest committed one."""


class EvaluateJob(Record):
    """Asks for one kind of scores of one checkpoint."""

    start: Start
    code: Code
    version: Version
    """It may still be uploading, from the group that gets this job."""
    kind: ScoreKind


Job = TrainJob | PreviewJob | EvaluateJob
