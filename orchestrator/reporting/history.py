"""Summarizes each stage's checkpoints and scores for the report and the trackers."""

import contextlib
from collections.abc import Sequence

from pydantic import TypeAdapter, ValidationError

from schemas.config.evaluation import ScoreKind
from schemas.records.checkpoints import StepMetrics, Version, VersionId, WorkerInfo
from schemas.records.run import Record
from schemas.records.scores import Evaluation, Score
from workers.store import DamagedCheckpoint, RunStore, StageStore

# The first checkpoints are drawn large while the run is short, so they keep more points of their curve.
_DETAILED_CHECKPOINTS = 64
_POINTS, _LATER_POINTS = 20, 2
_BASIS_DIGITS = 8
_MAX_PLACES = 8
_MAX_PENDING_EVALUATIONS = 4
_MAX_CUSTOM_METRICS = 12


class JobSpan(Record):
    """Says when a job ran, and on which GPUs or hosts."""

    started: float
    finished: float
    places: list[str]


class EvaluationSummary(JobSpan):
    scores: list[Score]


class HistoryEntry(JobSpan):
    """Summarizes one checkpoint, the job that trained it, and its evaluations."""

    id: VersionId
    kind: str
    start: int
    from_step: int
    step: int
    train_seconds: float
    leader: int
    """This is the process id of rank 0, which changes when the workers are restarted."""
    curve: list[tuple[int, float | None, float | None, float]]
    """Each point is (step, loss, gradient norm, learning rate). Loss and norm are means since the point before."""
    own: dict[str, list[float | None]] = {}
    """These are a custom stage's metrics, at the points of `curve`."""
    due: list[ScoreKind]
    scored: dict[ScoreKind, EvaluationSummary] = {}

    def scores(self) -> list[Score]:
        return [score for kind in self.due if kind in self.scored for score in self.scored[kind].scores]


_ENTRIES = TypeAdapter(list[HistoryEntry])


def step_metrics(stage: StageStore, version: Version | None) -> list[StepMetrics]:
    """Returns the checkpoint's step metrics, or none if they are damaged, which `verify` reports."""
    with contextlib.suppress(DamagedCheckpoint):
        return stage.metrics(version) if version else []
    return []


class MetricHistory:
    """Holds an entry for each checkpoint in a stage's lineage, oldest first. `update` reads only what is new."""

    def __init__(self, store: RunStore, name: str) -> None:
        self.name = name
        self.stage = store.stage(name)
        self._files = store.reports
        self.entries: list[HistoryEntry] = []
        with contextlib.suppress(ValidationError):
            self.entries = _ENTRIES.validate_json(self._files.read_state(name, "history") or b"")
        self.unsaved: list[HistoryEntry] = []
        """These entries were added, changed or removed since `save`."""

    def update(self) -> None:
        indexes = {entry.id: index for index, entry in enumerate(self.entries)}
        new = []
        kept = 0
        for version in self.stage.lineage():
            if version.id in indexes:
                kept = indexes[version.id] + 1
                break
            new.append(version)
        fresh = [self._entry(version, kept + index) for index, version in enumerate(reversed(new))]
        self.unsaved += [*self.entries[kept:], *fresh]
        self.entries[kept:] = fresh

        pending = [index for index in range(kept) if self.entries[index].due][-_MAX_PENDING_EVALUATIONS:]
        for index in [*pending, *range(kept, len(self.entries))]:
            entry = self.entries[index]
            found = (self.stage.evaluation(entry.id, kind) for kind in entry.due if kind not in entry.scored)
            if scored := {evaluation.kind: _summary(evaluation) for evaluation in found if evaluation}:
                self.entries[index] = entry.model_copy(update={"scored": entry.scored | scored})
                self.unsaved.append(entry)

    def save(self) -> None:
        if self.unsaved:
            self._files.write_state(self.name, "history", _ENTRIES.dump_json(self.entries, exclude_defaults=True))
        self.unsaved = []

    def _entry(self, version: Version, index: int) -> HistoryEntry:
        steps = step_metrics(self.stage, version)
        count = min(_POINTS if index < _DETAILED_CHECKPOINTS else _LATER_POINTS, len(steps))
        parts = [steps[len(steps) * part // count : len(steps) * (part + 1) // count] for part in range(count)]
        names = list(dict.fromkeys(name for step in steps for name in step.metrics))[:_MAX_CUSTOM_METRICS]
        copied = {"kind", "start", "from_step", "step", "started", "finished", "train_seconds"}
        return HistoryEntry(
            **version.model_dump(include=copied),
            id=version.id,
            places=_places(version.workers),
            leader=version.workers[0].pid if version.workers else 0,
            curve=list(map(_point, parts)),
            own={name: [rounded_mean([s.metrics.get(name) for s in part]) for part in parts] for name in names},
            due=version.due,
        )


def _point(steps: Sequence[StepMetrics]) -> tuple[int, float | None, float | None, float]:
    loss = rounded_mean([step.loss for step in steps])
    return steps[-1].step, loss, rounded_mean([step.grad_norm for step in steps]), steps[-1].lr


def rounded_mean(values: Sequence[float | None]) -> float | None:
    finite = [value for value in values if value is not None]
    return float(f"{sum(finite) / len(finite):.5g}") if finite else None


def _summary(evaluation: Evaluation) -> EvaluationSummary:
    dropped = {"data_basis": "", "standing": None}
    return EvaluationSummary(
        started=evaluation.started,
        finished=evaluation.finished,
        places=_places(evaluation.workers),
        scores=[s.model_copy(update=dropped | {"basis": s.basis[:_BASIS_DIGITS]}) for s in evaluation.scores],
    )


def _places(workers: Sequence[WorkerInfo]) -> list[str]:
    """Returns the workers' GPUs, or their hosts if those are too many, or nothing if the hosts are too many as well."""
    gpus = sorted({f"{worker.host} GPU {gpu}" for worker in workers for gpu in worker.gpu_ids})
    hosts = sorted({worker.host for worker in workers}) if gpus else []
    return next((places for places in (gpus, hosts) if len(places) <= _MAX_PLACES), [])
