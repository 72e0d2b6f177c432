"""Presents stored scores to users, as records and as text."""

from collections.abc import Callable, Iterable, Sequence

from orchestrator.console.text import counted
from schemas.records.checkpoints import VersionId
from schemas.records.scores import NOISE_PREFIX, Figure, Score, find_score

_DETAILS = ("untrained_loss", "psnr_averaged")


def format_score(name: str, value: float | None) -> str:
    if value is None:
        return "not finite"
    if name == "caption_gap":
        return f"{value:+,.{0 if abs(value) >= 1 else 2}%}"
    if name.startswith("psnr"):
        return f"{value:.1f} dB"
    return f"{value:,.0f}" if 1000 <= value < 1e7 else f"{value:.4g}"


class StageScore(Figure):
    """A score of a stage at one step, with the best value so far."""

    stage: str
    step: int
    best_step: int | None = None
    best_value: float | None = None
    best_is_kept: bool | None = None
    """Whether the weights of `best_step` are still there."""
    sampling: dict[str, float] = {}
    """The settings of a sweep."""

    def figure(self, value: float | None) -> str:
        return format_score(self.name, value)

    def best(self) -> str:
        if self.best_step is None:
            return ""
        deleted = " (not kept)" if self.best_is_kept is False else ""
        return f"{self.figure(self.best_value)} at {self.best_step:,}{deleted}"

    def behind(self) -> str:
        """Describes the examples on which the score was measured."""
        if self.network and self.reference_count is None:
            return f"{self.count:,} samples for captions of {self.data}, {self.network}"
        if self.network:
            return f"{self.count:,} samples against {self.reference_count:,} of {self.data}, {self.network}"
        return f"{counted(self.count, 'image' if self.name.startswith('psnr') else 'example')} of {self.data}"


def stage_scores(
    stage: str, step: int, scores: Iterable[Score], is_kept: Callable[[VersionId], bool] | None = None
) -> list[StageScore]:
    return [
        StageScore(
            stage=stage,
            step=step,
            **score.model_dump(include=set(Figure.model_fields)),
            best_step=score.standing and score.standing.best_step,
            best_value=score.standing and score.standing.best_value,
            best_is_kept=is_kept(score.standing.best) if is_kept and score.standing else None,
        )
        for score in scores
    ]


def is_headline(name: str) -> bool:
    return name not in _DETAILS and not name.startswith(NOISE_PREFIX)


def headlines(scores: Iterable[StageScore]) -> list[StageScore]:
    return [score for score in scores if is_headline(score.name)]


def format_score_line(stage: str, step: int, scores: Sequence[Score]) -> str:
    """Formats the main scores on the first validation set as one line of the log."""
    shown = headlines(stage_scores(stage, step, (score for score in scores if score is find_score(scores, score.name))))
    behind = [f"({score.behind()})" for score in shown[:1] if score.network]
    return "  ".join([stage, f"step {step:,}", *(f"{s.name} {s.figure(s.value)}" for s in shown), *behind])
