"""Defines the records of a run and of its starts, which the store holds as JSON."""

import hashlib
import json
import math
import operator
import posixpath
import time
from collections.abc import Mapping
from fractions import Fraction
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, computed_field

from schemas.config.evaluation import ScoreKind
from schemas.config.evaluation_schedule import Schedule, evaluation_schedules
from schemas.config.model_base import ExampleSpec
from schemas.config.run import Cascade, DeviceKind
from schemas.config.stage import StageConfig
from schemas.config.stored_defaults import without_newer_keys

STORE_FORMAT = 2
NO_DATASET = "0"

StageState = Literal["waiting", "running", "stopped", "failed", "done"]
FailureKind = Literal["input", "store", "diverged", "other"]
EmbeddingMode = Literal["cached", "computed"]

# These become parts of paths, so a record must not be able to point outside its run.
Hex = Annotated[str, Field(pattern=r"^[0-9a-f]+$")]
FileName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]

# Two starts that differ only in these stage keys may continue each other's checkpoints.
_NOT_IN_RECIPE = (
    {"steps", "epochs", "steps_per_job", "epochs_per_job", "early_stopping", "after", "init_from"}
    | {"devices", "threads", "gpu_type", "resources", "retries", "watchdog"}
    | {"micro_batch_size", "gradient_checkpointing", "compile", "shard_optimizer", "shard_model"}
    | {"sampling", "keep", "save_every"}
)


def digest(value: Any) -> str:
    """Returns a short, stable hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


class Record(BaseModel):
    """The base class of immutable records. Reading one ignores unknown fields."""

    model_config = ConfigDict(frozen=True, extra="ignore")


class RunRecord(Record):
    """The record that marks a folder as a run."""

    format: int
    id: str
    created: float


class Origin(Record):
    """Says which run a fork was taken from. The fork needs nothing of that run."""

    location: str
    run_id: str
    steps: dict[str, int]
    numbers: dict[str, int]
    """The checkpoint from which each stage goes on. The fork has the weights of only some earlier ones."""
    starts: int
    """The starts up to this number are the parent's."""


class Encoder(Record):
    """A text encoder at a pinned revision."""

    source: str
    """It is empty if the data bring their own embeddings, in which case no prompt can be encoded."""
    revision: str
    """A commit on the Hub, or a digest of a folder's files."""
    dim: int
    max_tokens: int
    lowercase: bool = True
    pipeline_folder: str | None = None
    """It is set if the encoder is part of a diffusers pipeline, and is relative to `source`."""
    classes: tuple[str, ...] = Field(default=(), exclude_if=operator.not_)
    """If there are any, the embeddings are one-hot, and a prompt names a class."""

    @property
    def folder(self) -> str:
        """The subfolder of `source` that holds the weights."""
        return "" if self.pipeline_folder is None else posixpath.join(self.pipeline_folder, "text_encoder")

    @property
    def identity(self) -> list[str | int]:
        """The values that an embedding depends on, beside its caption."""
        return [self.revision, self.max_tokens] if self.lowercase else [self.revision, self.max_tokens, "cased"]


class Encoders(NamedTuple):
    """The text encoders of a run."""

    main: Encoder | None
    """The run's encoder or, if no stage uses that, the first of the stages' own."""
    own: Mapping[str, Encoder] = {}
    """The encoders that stages name under their own `text`."""

    def of(self, stage: StageConfig) -> Encoder | None:
        return self.own.get(stage.name) if stage.has_own_text else self.main

    def all(self) -> list[Encoder]:
        return list(filter(None, [self.main, *self.own.values()]))

    def distinct(self) -> list[Encoder]:
        """Returns one of each that gives other embeddings, beginning with the main one."""
        by_identity: dict[str, Encoder] = {}
        for encoder in self.all():
            by_identity.setdefault(digest(encoder.identity), encoder)
        return list(by_identity.values())


def example_spec(config: Cascade, name: str, encoder: Encoder | None) -> ExampleSpec:
    stage = config.stage(name)
    latents = stage.autoencoder and stage.autoencoder.latents
    text = (encoder.max_tokens, encoder.dim) if encoder else None
    latent_shape = (latents.channels, latents.factor) if latents else None
    return ExampleSpec(config.data.channels, *stage.shape, config.input_shape(name), text, latent_shape)


class StagePlan(Record):
    """A stage's settings that depend on the data or the machine, as they were resolved."""

    steps: int
    steps_per_job: Fraction
    """It is a fraction when it comes from epochs, so that rounding errors never add up over jobs."""
    devices: int
    """The world size at the start. `devices: auto` may change it later."""
    threads: int
    """It is 0 if the start only imported weights."""
    epoch_offset: int = 0
    """The number of examples seen so far that do not count towards `epochs`, because the data have shrunk."""
    forward_flops: int | None = None
    """The FLOPs of one example's forward pass, if they were counted."""

    def ending_at(self, step: int) -> "StagePlan":
        return self.model_copy(update={"steps": min(step, self.steps)})

    def end_of_round(self, round_: int) -> int:
        return min(math.ceil(round_ * self.steps_per_job), self.steps)

    def rounds_done(self, step: int) -> int:
        return (self.steps - 1) // self.steps_per_job + 1 if step >= self.steps else step // self.steps_per_job


def rounds_before(config: Cascade, plans: Mapping[str, StagePlan], name: str) -> int:
    """Returns the number of rounds that the stage waits for earlier stages to finish."""
    earlier = config.stage(name).waits_for
    return max((rounds_before(config, plans, o) + plans[o].rounds_done(plans[o].steps) for o in earlier), default=0)


class Heartbeat(Record):
    """A driver's latest report on a stage. Only `status` and the report read it, so no result depends on it."""

    state: StageState
    time: float
    host: str
    pid: int
    error: str | None = None
    error_kind: FailureKind | None = None
    waiting_for: str | None = None
    start: int = 0
    step: int = 0
    """The step that the stage has reached, of which `saved_step` is committed."""
    saved_step: int = 0


class Start(Record):
    """The record of one invocation of `train`. The newest one defines the cascade."""

    number: int = 0
    time: float
    host: str
    pid: int
    backend: str
    device: DeviceKind
    config: Cascade
    encoder: Encoder | None
    stage_encoders: dict[str, Encoder] = {}
    dataset: Hex
    """It is `NO_DATASET` if no stage reads prepared data, or if the start only imported weights."""
    embedding_mode: EmbeddingMode | None = "cached"
    plans: dict[str, StagePlan]
    changes: list[str] = []
    """How this start differs from the one before it."""
    command: list[str] = []
    """The command line, with secrets removed."""
    versions: dict[str, str] = {}
    """The versions of Python, this package and its main dependencies."""
    commit: str | None = None
    """The commit of the git repository that holds the config."""
    own_examples: dict[str, int] = {}
    """The length of each stage's `dataset`."""
    fingerprints: dict[str, dict[str, str]] = {}
    """For each stage, a digest of each of its sets that was given as a Python object."""
    without_samples: list[str] = []
    """The stages that cannot sample images."""
    sources: dict[str, Hex] = {}
    """A digest of each module of the user's code."""
    writer: Hex | None = None
    """The id under which this start holds its stages' locks, on a store that needs them."""
    pinned: dict[str, int] = {}
    """For each stage, the number up to which earlier `keep` settings spared checkpoints. Only `gc` deletes those."""
    store: str | None = None
    """Where the store was, so that folders that have moved along with it can be found."""
    self_contained: bool = False
    code_copy: Hex | None = None
    """The digest of the store's copy of the user's code."""
    from_steps: dict[str, int] | None = None
    """The step at which it took up each stage that it trains. It is None in the records of release 0.1.0."""
    earlier_heartbeats: dict[str, Heartbeat] = {}
    """The last heartbeats that it found of those stages. They tell when and how an earlier start ended."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def schedules(self) -> dict[str, dict[ScoreKind, Schedule]]:
        """The rounds in which each stage is evaluated. They are written with the record, and follow from the rest."""
        names = (stage.name for stage in self.config.stages if stage.name in self.plans)
        return {name: evaluation_schedules(self.config, name, self.plans[name].steps_per_job) for name in names}

    @classmethod
    def without_data(cls, config: Cascade, encoders: Encoders) -> "Start":
        """Returns a record that is never stored, for building a config's models outside a run."""
        plans = {stage.name: StagePlan(steps=1, steps_per_job=1, devices=1, threads=1) for stage in config.stages}
        text: dict[str, Any] = {"encoder": encoders.main, "stage_encoders": encoders.own}
        return cls(
            time=0, host="", pid=0, backend="", device="cpu", config=config, dataset=NO_DATASET, plans=plans, **text
        )

    def amended(self, **changes: Any) -> "Start":
        """Returns a record to follow this one, for a command that changes the run's settings and trains nothing."""
        idle = {"time": time.time(), "changes": [], "from_steps": {}, "earlier_heartbeats": {}}
        return self.model_copy(update=idle | changes)

    @property
    def encoders(self) -> Encoders:
        return Encoders(self.encoder, self.stage_encoders)

    def rounds_before(self, name: str) -> int:
        return rounds_before(self.config, self.plans, name)

    def needed_step(self, name: str, round_: int, other: str) -> int:
        """Returns the step of `other` during this round of the stage, if all stages take turns in config order."""
        names = [stage.name for stage in self.config.stages]
        in_the_run = self.rounds_before(name) + round_ - (names.index(other) > names.index(name))
        return self.plans[other].end_of_round(max(in_the_run - self.rounds_before(other), 0))

    def recipe(self, stage: str) -> str:
        """Returns a digest that is equal for two starts which may continue each other's checkpoints of the stage."""
        config = self.config.stage(stage)
        ignored = _NOT_IN_RECIPE if config.data else _NOT_IN_RECIPE | {"data"}
        paths = [source.path for source in self.config.sources_of(stage).training]
        return digest([self.config.seed, paths, without_newer_keys(config.model_dump(mode="json", exclude=ignored))])
