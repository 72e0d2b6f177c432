"""What a run stores as JSON. Readers ignore fields that they do not know."""

import hashlib
import json
import math
from collections.abc import Container, Mapping
from fractions import Fraction
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from schemas.config.evaluation import ScoreKind
from schemas.config.model_base import ExampleSpec
from schemas.config.run import Cascade, DeviceKind
from schemas.config.stage import local_batch_size
from schemas.config.stored_defaults import without_newer_keys

STORE_FORMAT = 1
NO_DATASET = "0"
MIN_LOSS_EXAMPLES = 256  # the mean loss of fewer is mostly noise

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
    | {"micro_batch_size", "gradient_checkpointing", "compile", "shard_optimizer", "sampling", "keep", "save_every"}
)


def digest(value: Any) -> str:
    """A short, stable name for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="ignore")


class RunRecord(Record):
    format: int
    id: str
    created: float


class Encoder(Record):
    """The text encoder, pinned."""

    source: str
    """Empty if the data bring their own embeddings, and nothing can encode a prompt."""
    revision: str
    """A commit on the Hub, or a digest of a folder's files."""
    dim: int
    max_tokens: int
    lowercase: bool = True

    @property
    def identity(self) -> list[str | int]:
        """All that an embedding depends on, beside its caption."""
        return [self.revision, self.max_tokens] if self.lowercase else [self.revision, self.max_tokens, "cased"]


def example_spec(config: Cascade, name: str, encoder: Encoder | None) -> ExampleSpec:
    stage = config.stage(name)
    size = config.stage(stage.upsamples).image_size if stage.upsamples else None
    low_resolution = (size, size) if size else None
    text = (encoder.max_tokens, encoder.dim) if encoder else None
    return ExampleSpec(config.data.channels, stage.image_size, stage.image_size, low_resolution, text)


class StagePlan(Record):
    """A stage's settings that depend on the data or the machine, as they were resolved."""

    steps: int
    steps_per_job: Fraction
    """A fraction when it comes from epochs, so that rounding never adds up over jobs."""
    devices: int
    """At the start. `devices: auto` may change them later."""
    threads: int
    """0 if the start only imported weights."""
    epoch_offset: int = 0
    """The examples drawn so far that do not count towards `epochs`, since the data have shrunk."""

    def ending_at(self, step: int) -> "StagePlan":
        return self.model_copy(update={"steps": min(step, self.steps)})

    def end_of_round(self, round_: int) -> int:
        return min(math.ceil(round_ * self.steps_per_job), self.steps)

    def rounds_done(self, step: int) -> int:
        return (self.steps - 1) // self.steps_per_job + 1 if step >= self.steps else step // self.steps_per_job


def rounds_before(config: Cascade, plans: Mapping[str, StagePlan], name: str) -> int:
    """The rounds of the stages that it comes after."""
    earlier = config.stage(name).waits_for
    return max((rounds_before(config, plans, o) + plans[o].rounds_done(plans[o].steps) for o in earlier), default=0)


class Start(Record):
    """One invocation of `train`. The newest defines the cascade."""

    number: int = 0
    time: float
    host: str
    pid: int
    backend: str
    device: DeviceKind
    config: Cascade
    encoder: Encoder | None
    dataset: Hex
    """`NO_DATASET` if no stage reads prepared data, or if the start only imported weights."""
    embedding_mode: EmbeddingMode | None = "cached"
    plans: dict[str, StagePlan]
    changes: list[str] = []
    """How it differs from the start before it."""
    command: list[str] = []
    """Without secrets."""
    versions: dict[str, str] = {}
    """Of Python, this package and its main dependencies."""
    commit: str | None = None
    """Of the git repository that the config lies in."""
    own_examples: dict[str, int] = {}
    """The length of each stage's `dataset`."""
    without_samples: list[str] = []
    """The stages that draw no images."""
    sources: dict[str, Hex] = {}
    """A digest of each module of the user's code."""
    writer: Hex | None = None
    """The id under which it holds its stages' locks, on a store that needs them."""
    pinned: dict[str, int] = {}
    """For each stage, the number up to which earlier `keep` settings spared checkpoints. Only `gc` deletes those."""

    def rounds_before(self, name: str) -> int:
        return rounds_before(self.config, self.plans, name)

    def needed_step(self, name: str, round_: int, other: str) -> int:
        """Where `other` stands during this round of the stage, if all take turns in the order of their list."""
        names = [stage.name for stage in self.config.stages]
        in_the_run = self.rounds_before(name) + round_ - (names.index(other) > names.index(name))
        return self.plans[other].end_of_round(max(in_the_run - self.rounds_before(other), 0))

    def recipe(self, stage: str) -> str:
        """Equal for two starts whose jobs may continue each other's work on this stage."""
        config = self.config.stage(stage)
        ignored = _NOT_IN_RECIPE if config.data else _NOT_IN_RECIPE | {"data"}
        paths = [source.path for source in self.config.sources_of(stage).training]
        return digest([self.config.seed, paths, without_newer_keys(config.model_dump(mode="json", exclude=ignored))])


class VersionId(Record):
    number: int
    nonce: Hex


class StoredFile(Record):
    file: FileName
    size: int
    sha256: Hex


class WorkerInfo(Record):
    host: str
    pid: int
    gpu_ids: list[int | str]
    node: str | None = None
    """Ray's id of the node. GPU ids count within it."""


class Position(Record):
    """Where a stage stands in its training: all of its state that is not a tensor."""

    step: int = 0
    cursor: int = 0
    """Examples drawn so far."""
    ema_updates: int = 0
    skipped_steps: int = 0
    nonfinite_streak: int = 0
    update_streaks: dict[str, int] = {}
    """The same for each `Update` that takes part in only some steps, counted in its own turns."""
    scaler: dict[str, float | int] | None = None

    def blob_to_sample(self, blobs: Container[str], *, raw: bool = False) -> str:
        """Returns `ema` if the EMA is among the blobs and has been updated, unless `raw` is set; or else `weights`."""
        return "ema" if "ema" in blobs and self.ema_updates and not raw else "weights"


class Best(Record):
    version: VersionId
    loss: float


class BlowUp(Record):
    """A rise of the training loss far above where it had been, while it stayed finite."""

    step: int
    loss_before: float
    peak: float
    recovered: bool = False


class LossTrend(Record):
    """A summary of the training loss up to a checkpoint, so that judging the curve needs no other record."""

    basis: str
    """A digest of the data and settings that the loss depends on. With another, the means begin anew."""
    examples: int = 0
    first: float = 0
    """The mean training loss of the first few examples, before the updates had changed it much."""
    recent: float = 0
    """An exponential moving average of the training loss, up to the checkpoint's step."""
    lowest: float | None = None
    """The lowest that `recent` has been, once it had enough examples."""
    last_healthy: VersionId | None = None
    """The newest earlier checkpoint at which the loss was still near its lowest."""
    last_healthy_step: int | None = None
    blow_up: BlowUp | None = None


class Needed(Record):
    """The weights of another stage that a job was given."""

    version: VersionId | None
    """None for those that the stage begins with."""
    step: int


class Version(Position):
    """The commit record of one published state of a stage."""

    kind: Literal["train", "rollback", "import"] = "train"
    stage: str
    number: int
    nonce: Hex
    parent: VersionId | None
    start: int
    recipe: str
    from_step: int
    loss: float | None
    """The mean over the job's finite steps."""
    round: int | None = None
    """The round that this version ends, unless a stop or the clock made it."""
    best: Best | None = None
    """Among it and its ancestors that end a round, the one of the lowest loss."""
    spared: list[VersionId] = []
    """Checkpoints that only `gc` deletes: imported weights, and the best that a rollback has left behind."""
    trend: LossTrend | None = None
    last_due: dict[ScoreKind, VersionId] = {}
    """Among it and its ancestors, the newest that was due for each kind of evaluation."""
    needs: dict[str, Needed] = {}
    precision: str
    micro_batch_size: int | None = None
    started: float
    finished: float
    train_seconds: float
    data_seconds: float | None = None
    """The part of `train_seconds` that the leader spent waiting for batches."""
    workers: list[WorkerInfo]
    files: dict[str, StoredFile] = {}
    seal: str = ""
    """A digest of the fields that resuming relies on, since an altered digit would still parse."""

    def _expected_seal(self) -> str:
        position = [self.step, self.cursor, self.ema_updates, self.skipped_steps, self.nonfinite_streak, self.scaler]
        files = {name: file.sha256 for name, file in self.files.items()}
        parent = self.parent and [self.parent.number, self.parent.nonce]
        return digest([self.number, self.nonce, parent, position, self.micro_batch_size, files])

    def sealed(self) -> "Version":
        return self.model_copy(update={"seal": self._expected_seal()})

    @property
    def is_sealed(self) -> bool:
        return self.seal == self._expected_seal()

    @property
    def id(self) -> VersionId:
        return VersionId(number=self.number, nonce=self.nonce)

    @property
    def due(self) -> list[ScoreKind]:
        return [kind for kind, version in self.last_due.items() if version == self.id]

    @property
    def blow_up(self) -> BlowUp | None:
        """The one that its training loss has not recovered from, if any."""
        found = self.trend and self.trend.blow_up
        return found if found and not found.recovered else None

    def local_batch_size(self, batch_size: int) -> int:
        return local_batch_size(batch_size, max(len(self.workers), 1))

    @property
    def sampling_blob(self) -> str:
        return self.blob_to_sample(self.files)


class StepMetrics(Record):
    """One optimizer step. The loss and the norm are null when they were not finite."""

    step: int
    loss: float | None
    grad_norm: float | None
    lr: float
    metrics: dict[str, float | None] = {}
    """A custom stage's own."""


class Heartbeat(Record):
    """What a driver last said about a stage. Only `status` reads it; no safety rests on it."""

    state: StageState
    time: float
    host: str
    pid: int
    error: str | None = None
    error_kind: FailureKind | None = None
    waiting_for: str | None = None


class Preview(Record):
    round: int
    versions: dict[str, VersionId]
    steps: dict[str, int]
    prompts: list[str]
