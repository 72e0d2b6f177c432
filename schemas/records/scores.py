"""What an evaluation stores."""

from collections.abc import Iterable
from typing import Any

from schemas.config.evaluation import EarlyStopping, ScoreKind
from schemas.records.run import Record, VersionId, WorkerInfo

NOISE_PREFIX = "loss_at_"
CLEAR_GAIN = 0.005


class Standing(Record):
    """A score among those of its version's ancestors, so that the newest alone tells the best and the patience."""

    best: VersionId
    best_step: int
    best_value: float
    mark: float
    """The value of the last improvement that counted."""
    waited: int
    """Evaluations since then."""
    gain_step: int | None = None
    gain_value: float | None = None
    """The last score that was better by `CLEAR_GAIN` than the one recorded here before it."""
    since_gain: int = 0
    """Evaluations since that one."""


class Figure(Record):
    name: str
    data: str
    """The validation set, or `train`."""
    value: float | None
    """Null if it was not finite."""
    count: int
    """The examples or samples behind it."""
    error: float | None = None
    """The standard error."""
    network: str | None = None
    reference_count: int | None = None


class Score(Figure):
    basis: str = ""
    """A digest of the data and settings behind it. Only scores of one basis are compared."""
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
        """One that does not count can be the best, but leaves the patience as it is."""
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
    """Without a set's name, it is the first set's."""
    name, _, data = metric.partition("/")
    return next((score for score in scores if score.name == name and data in ("", score.data)), None)


def main_score_name(scores: Iterable[Score]) -> str | None:
    """Returns `validation_loss`, or for a custom stage without one, the first of its goals."""
    ranked = [score.name for score in scores if score.standing]
    return "validation_loss" if "validation_loss" in ranked else next(iter(ranked), None)


class Evaluation(Record):
    stage: str
    version: VersionId
    step: int
    kind: ScoreKind
    scores: list[Score]
    inputs: dict[str, VersionId] = {}
    """The versions of the stages before it that the cascade's scores used."""
    start: int
    started: float
    finished: float
    workers: list[WorkerInfo]

    def out_of_patience(self, stopping: EarlyStopping) -> Standing | None:
        """Returns the standing of the early-stopping metric if its patience has run out, and otherwise None."""
        score = find_score(self.scores, stopping.metric)
        return score.standing if score and score.standing and score.standing.waited >= stopping.patience else None
