"""Defines the records that an evaluation stores, and how a score is ranked against earlier ones."""

from collections.abc import Iterable
from typing import Any

from schemas.config.evaluation import EarlyStopping, ScoreKind
from schemas.records.checkpoints import VersionId, WorkerInfo
from schemas.records.run import Record

NOISE_PREFIX = "loss_at_"
CLEAR_GAIN = 0.005


class Standing(Record):
    """Ranks a score among those of its checkpoint's ancestors, so the newest score alone tells the best so far."""

    best: VersionId
    best_step: int
    best_value: float
    mark: float
    """The value at the last improvement that counted for early stopping."""
    waited: int
    """The number of evaluations since then, which is compared with `patience`."""
    gain_step: int | None = None
    gain_value: float | None = None
    """The last score that beat the previous `gain_value` by the share `CLEAR_GAIN`."""
    since_gain: int = 0
    """The number of evaluations since `gain_step`."""


class Figure(Record):
    """A measured value, and what it was measured on."""

    name: str
    data: str
    """The name of the validation set, or `train`."""
    value: float | None
    """It is None if the value was not finite."""
    count: int
    """The number of examples or samples behind the value."""
    error: float | None = None
    """This is the standard error of `value`."""
    network: str | None = None
    reference_count: int | None = None


class Score(Figure):
    """A measured value that can be ranked against those of other checkpoints."""

    basis: str = ""
    """A digest of the data and settings behind the value. Only scores with the same basis are compared."""
    data_basis: str = ""
    """For a score of samples, the `basis` without the sampling settings, which count as part of a run's recipe."""
    standing: Standing | None = None

    def ranked(
        self,
        version: VersionId,
        step: int,
        before: "Score | None",
        min_delta: float,
        *,
        counts: bool = True,
        higher_is_better: bool = False,
    ) -> "Score":
        """Returns a copy with its `standing`. Unless it `counts`, it can be the best but does not affect patience."""
        old = before.standing if before and before.basis == self.basis else None
        if self.value is None:
            return self.model_copy(update={"standing": old and old.model_copy(update={"waited": old.waited + counts})})
        fields: dict[str, Any] = {"best": version, "best_step": step, "best_value": self.value}
        fields |= {"mark": self.value, "waited": 0, "gain_step": step, "gain_value": self.value}
        if old:
            sign = 1 if higher_is_better else -1
            if sign * (self.value - old.best_value) <= 0:
                fields.update(best=old.best, best_step=old.best_step, best_value=old.best_value)
            if sign * (self.value - old.mark) <= min_delta or not counts:
                fields.update(mark=old.mark, waited=old.waited + counts)
            if old.gain_value is not None and sign * (self.value - old.gain_value) <= CLEAR_GAIN * abs(old.gain_value):
                fields.update(gain_step=old.gain_step, gain_value=old.gain_value, since_gain=old.since_gain + 1)
        return self.model_copy(update={"standing": Standing(**fields)})


def find_score(scores: Iterable[Score], metric: str) -> Score | None:
    """Returns the score for `name` or `name/set`. Without a set's name, it is that of the first set."""
    name, _, data = metric.partition("/")
    return next((score for score in scores if score.name == name and data in ("", score.data)), None)


def main_score_name(scores: Iterable[Score]) -> str | None:
    """Returns `validation_loss`, or for a custom stage without one, the first of its goals."""
    ranked = [score.name for score in scores if score.standing]
    return "validation_loss" if "validation_loss" in ranked else next(iter(ranked), None)


class Evaluation(Record):
    """The scores of one checkpoint from one evaluation job."""

    stage: str
    version: VersionId
    step: int
    kind: ScoreKind
    scores: list[Score]
    inputs: dict[str, VersionId] = {}
    """The checkpoints of the earlier stages that the cascade's scores used."""
    start: int
    started: float
    finished: float
    workers: list[WorkerInfo]

    def out_of_patience(self, stopping: EarlyStopping) -> Standing | None:
        """Returns the standing of the early-stopping metric if its patience has run out, and otherwise None."""
        score = find_score(self.scores, stopping.metric)
        return score.standing if score and score.standing and score.standing.waited >= stopping.patience else None
