"""What an evaluation stores."""

from collections.abc import Iterable

from schemas.evaluation import ScoreKind
from schemas.records import Record, VersionId, WorkerInfo

NOISE_PREFIX = "loss_at_"


class Standing(Record):
    """A score among those of its version's ancestors, so that the newest alone tells the best and the patience."""

    best: VersionId
    best_step: int
    best_value: float
    mark: float
    """The value of the last improvement that counted."""
    waited: int
    """Evaluations since then."""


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
        standing = Standing(best=version, best_step=step, best_value=self.value, mark=self.value, waited=0)
        if old:
            sign = 1 if higher_is_better else -1
            if sign * (self.value - old.best_value) <= 0:
                standing = old.model_copy(update={"mark": self.value, "waited": 0})
            if sign * (self.value - old.mark) <= min_delta or not counts:
                standing = standing.model_copy(update={"mark": old.mark, "waited": old.waited + counts})
        return self.model_copy(update={"standing": standing})


def find_score(scores: Iterable[Score], metric: str) -> Score | None:
    """Without a set's name, it is the first set's."""
    name, _, data = metric.partition("/")
    return next((score for score in scores if score.name == name and data in ("", score.data)), None)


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
