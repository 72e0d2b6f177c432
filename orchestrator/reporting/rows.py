"""A version's metrics as rows, from which every tracker's files are made."""

from typing import Any, NamedTuple

from orchestrator.reporting.history import Entry, MetricHistory, step_metrics
from schemas.config.data import VALIDATION
from schemas.records.scores import Score


class Row(NamedTuple):
    step: int
    time: float
    values: dict[str, Any]


def step_rows(history: MetricHistory, entry: Entry) -> list[Row]:
    """Their times are spread evenly over the job."""
    steps = step_metrics(history.stage, history.stage.version(entry.id.number))
    pace = entry.train_seconds / max(len(steps), 1)
    return [
        Row(
            s.step,
            entry.finished - (entry.step - s.step) * pace,
            {"loss": s.loss, "grad_norm": s.grad_norm, "lr": s.lr} | {f"train/{k}": v for k, v in s.metrics.items()},
        )
        for s in steps
    ]


def score_rows(entry: Entry) -> list[Row]:
    """One for each kind of evaluation."""
    found = (entry.scored[kind] for kind in entry.due if kind in entry.scored)
    return [Row(entry.step, scored.finished, {_tag(s): s.value for s in scored.scores}) for scored in found]


def _tag(score: Score) -> str:
    if score.network:
        return f"{score.name}/{score.data}, {score.network.rstrip('/').rpartition('/')[2]}, {score.count} samples"
    return score.name if score.data == VALIDATION else f"{score.name}/{score.data}"
