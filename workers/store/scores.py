"""Finds a stage's latest scores, pending evaluations and best checkpoint, without reading its whole history."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from schemas.config.evaluation import TRAINING_LOSS, ScoreKind, kind_of_score
from schemas.config.stage import KeepConfig
from schemas.records.checkpoints import Version, VersionId
from schemas.records.scores import Evaluation, Score, find_score, main_score_name
from workers.store.checkpoints import StageStore

# Training continues while a checkpoint uploads, so scores can lag by one checkpoint. Older missing ones have failed.
_MAX_PENDING = 2
# An evaluation that outlasts or kills every start must not keep its stage from training.
MAX_ATTEMPTS = 3


class PendingEvaluation(NamedTuple):
    """An evaluation that is due for a checkpoint and has not been stored yet."""

    version: Version
    kind: ScoreKind


def _due_checkpoints(stage: StageStore, version: Version | None, kind: ScoreKind) -> Iterator[Version]:
    """Yields `version` and its ancestors, newest first, if they were due for this kind of evaluation."""
    while version and (due := version.last_due.get(kind)):
        if due == version.id:
            yield version
        elif due.number < version.number and (found := stage.version(due.number)) and found.id == due:
            version = found
            continue
        version = stage.parent_of(version)


def latest_evaluation(stage: StageStore, newest: Version | None, kind: ScoreKind) -> Evaluation | None:
    return next(filter(None, (stage.evaluation(v.id, kind) for v in _due_checkpoints(stage, newest, kind))), None)


def pending_evaluations(
    stage: StageStore, newest: Version | None, kinds: Iterable[ScoreKind]
) -> list[PendingEvaluation]:
    """Returns the evaluations that are due and can still be run, oldest first."""
    waiting = []
    for kind in kinds:
        for version in itertools.islice(_due_checkpoints(stage, newest, kind), _MAX_PENDING):
            if stage.evaluation(version.id, kind):
                break
            if len(stage.attempts(version.id, kind)) <= MAX_ATTEMPTS:
                waiting.append(PendingEvaluation(version, kind))
    return sorted((item for item in waiting if stage.has_blobs(item.version.id)), key=lambda item: item.version.number)


def deciding_metric(stage: StageStore, newest: Version, keep: KeepConfig) -> str:
    """Returns the metric by which a stage's best checkpoint is chosen."""
    if keep.best:
        return keep.best
    evaluation = latest_evaluation(stage, newest, "validation")
    return (evaluation and main_score_name(evaluation.scores)) or TRAINING_LOSS


def best_checkpoint(stage: StageStore, newest: Version, metric: str) -> VersionId | None:
    """Returns the best among `newest` and its ancestors, whether or not its weights were kept."""
    if metric == TRAINING_LOSS:
        return newest.best.version if newest.best else None
    score = _latest_score(stage, newest, metric)
    return score.standing.best if score and score.standing else None


def best_with_weights(
    stage: StageStore, newest: Version, metric: str, among: Iterable[VersionId] | None = None
) -> Version | None:
    """Returns the best checkpoint, or if its weights are gone, as after a rollback, the best of those that are left.

    `among` narrows the search for those.
    """
    if (best := best_checkpoint(stage, newest, metric)) is None:
        return None
    if stage.has_blobs(best):
        return stage.version(best.number)

    left = stage.with_blobs() if among is None else filter(stage.has_blobs, among)
    kept = (version for blobs in left if (version := stage.version(blobs.number)) and version.id == blobs)
    candidates = [version for version in kept if version.step <= newest.step]
    if metric == TRAINING_LOSS:
        return min((v for v in candidates if v.round and v.loss is not None), key=lambda v: v.loss or 0, default=None)
    latest = _latest_score(stage, newest, metric)
    assert latest and latest.standing
    gaps = []
    for version in candidates:
        evaluation = stage.evaluation(version.id, kind_of_score(metric))
        score = find_score(evaluation.scores, metric) if evaluation else None
        if score and score.value is not None and score.basis == latest.basis:
            # Only a custom stage's code knows if higher is better, but the nearest to the best wins either way.
            gaps.append((abs(score.value - latest.standing.best_value), version))
    return min(gaps, key=lambda pair: pair[0])[1] if gaps else None


def best_to_keep(
    stage: StageStore, newest: Version, keep: KeepConfig, among: Iterable[VersionId] | None = None
) -> Version | None:
    return best_with_weights(stage, newest, deciding_metric(stage, newest, keep), among)


def _latest_score(stage: StageStore, newest: Version, metric: str) -> Score | None:
    evaluation = latest_evaluation(stage, newest, kind_of_score(metric))
    return find_score(evaluation.scores, metric) if evaluation else None
