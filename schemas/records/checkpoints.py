"""Defines the commit record of a checkpoint, and the records that are stored beside it."""

import statistics
from collections.abc import Container, Sequence
from typing import Literal

from schemas.config.evaluation import ScoreKind
from schemas.config.stage import local_batch_size
from schemas.records.run import FileName, Hex, Record, digest

MIN_LOSS_EXAMPLES = 256  # the mean loss of fewer is mostly noise
RECENT_STEPS = 50  # wherever one training loss is shown for a stage, it is the mean of this many steps


class VersionId(Record):
    """Identifies a checkpoint. The nonce tells apart writers that tried to commit the same number."""

    number: int
    nonce: Hex


class StoredFile(Record):
    """One tensor file of a checkpoint."""

    file: FileName
    size: int
    sha256: Hex


def file_key(blob: str, rank: int) -> str:
    """Returns the name of a rank's file of a blob. Unless the model is sharded, only rank 0 has one."""
    return f"{blob}.{rank}" if rank else blob


class WorkerInfo(Record):
    """Says where a worker ran."""

    host: str
    pid: int
    gpu_ids: list[int | str]
    node: str | None = None
    """Ray's id of the node. GPU ids are local to a node."""
    gpu_name: str | None = None


class Position(Record):
    """The part of a stage's training state that is not a tensor."""

    step: int = 0
    cursor: int = 0
    """The number of examples seen so far."""
    ema_updates: int = 0
    skipped_steps: int = 0
    nonfinite_streak: int = 0
    update_streaks: dict[str, int] = {}
    """The non-finite streak of each `Update` that runs in only some steps, counted over those steps."""
    scaler: dict[str, float | int] | None = None

    def blob_to_sample(self, blobs: Container[str], *, raw: bool = False) -> str:
        """Returns `ema` if the EMA is among the blobs and has been updated, unless `raw` is set; or else `weights`."""
        return "ema" if "ema" in blobs and self.ema_updates and not raw else "weights"


class Best(Record):
    """The checkpoint with the lowest training loss."""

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
    """A digest of the data and settings that the loss depends on. When it changes, the averages restart."""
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


class NeededWeights(Record):
    """Says which weights of another stage a job was given."""

    version: VersionId | None
    """It is None for the stage's initial weights."""
    step: int


class Version(Position):
    """The commit record of one checkpoint."""

    kind: Literal["train", "rollback", "import"] = "train"
    stage: str
    number: int
    nonce: Hex
    parent: VersionId | None
    frozen_in: VersionId | None = None
    """The earlier checkpoint whose `weights` hold the frozen parameters that this one leaves out."""
    start: int
    recipe: str
    from_step: int
    loss: float | None
    """The mean training loss over the job's finite steps."""
    recent_losses: list[float] = []
    """The losses of the last `RECENT_STEPS` finite steps, which may reach back into earlier jobs."""
    round: int | None = None
    """The round that this checkpoint ends. It is None for one saved by a stop or by `save_every`."""
    best: Best | None = None
    """The lowest training loss among this checkpoint and its ancestors, counting those that end a round."""
    spared: list[VersionId] = []
    """Checkpoints that only `gc` deletes: imported weights, and the best that a rollback has left behind."""
    trend: LossTrend | None = None
    last_due: dict[ScoreKind, VersionId] = {}
    """For each kind of evaluation, the newest among this checkpoint and its ancestors that was due for it."""
    needs: dict[str, NeededWeights] = {}
    precision: str
    micro_batch_size: int | None = None
    started: float
    finished: float
    train_seconds: float
    data_seconds: float | None = None
    """The part of `train_seconds` that rank 0 spent waiting for batches."""
    workers: list[WorkerInfo]
    files: dict[str, StoredFile] = {}
    """The keys come from `file_key`."""
    seal: str = ""
    """A digest of the fields that resuming relies on, since an altered digit would still parse."""

    def _expected_seal(self) -> str:
        position = [self.step, self.cursor, self.ema_updates, self.skipped_steps, self.nonfinite_streak, self.scaler]
        files = {name: file.sha256 for name, file in self.files.items()}
        parent = self.parent and [self.parent.number, self.parent.nonce]
        frozen_in = [self.frozen_in.number, self.frozen_in.nonce] if self.frozen_in else []
        return digest([self.number, self.nonce, parent, position, self.micro_batch_size, files, *frozen_in])

    def sealed(self) -> "Version":
        return self.model_copy(update={"seal": self._expected_seal()})

    @property
    def is_sealed(self) -> bool:
        return self.seal == self._expected_seal()

    @property
    def id(self) -> VersionId:
        return VersionId(number=self.number, nonce=self.nonce)

    @property
    def recent_loss(self) -> float | None:
        return statistics.fmean(self.recent_losses) if self.recent_losses else None

    @property
    def blobs(self) -> list[str]:
        return [key for key in self.files if "." not in key]

    def files_of(self, blob: str) -> list[str]:
        """Returns the keys of the blob's files, in the order of the ranks that saved them."""
        return [file_key(blob, rank) for rank in range(len(self.files) // len(self.blobs))]

    @property
    def due(self) -> list[ScoreKind]:
        return [kind for kind, version in self.last_due.items() if version == self.id]

    @property
    def blow_up(self) -> BlowUp | None:
        """The blow-up that the training loss has not recovered from, if any."""
        found = self.trend and self.trend.blow_up
        return found if found and not found.recovered else None

    def local_batch_size(self, batch_size: int) -> int:
        return local_batch_size(batch_size, max(len(self.workers), 1))


class RetentionState(Record):
    """Says how far a stage's old checkpoints have been pruned. If it is lost, pruning looks at all of them once."""

    settings: str
    """A digest of the settings that it was done under."""
    checked: int
    """Up to this number, every checkpoint has lost its blobs, keeps them for good, or is `held`."""
    held: list[VersionId]
    """The checkpoints that keep their blobs for a reason that may pass, such as being recent or the best."""


class StepMetrics(Record):
    """The metrics of one optimizer step. The loss and the norm are null if they were not finite."""

    step: int
    loss: float | None
    grad_norm: float | None
    lr: float
    metrics: dict[str, float | None] = {}
    """The further metrics that a custom stage has logged."""


def recent_losses(parent: Version | None, steps: Sequence[StepMetrics]) -> list[float]:
    """Returns the `recent_losses` of a stage that has taken these steps since the checkpoint `parent`."""
    new = [float(f"{step.loss:.6g}") for step in steps[-RECENT_STEPS:] if step.loss is not None]
    return [*(parent.recent_losses if parent else []), *new][-RECENT_STEPS:]
