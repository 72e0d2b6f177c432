"""Which of a stage's versions are scored, and which still wait for it. Found without reading the whole history."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from schemas.evaluation import TRAINING_LOSS, ScoreKind, kind_of_score
from schemas.records import Version, VersionId
from schemas.scores import Evaluation, find_score
from workers.store.versions import StageStore

# A stage trains on while a version uploads, so its scores can be one version behind. Older ones have failed.
_MOST_WAITING = 2
# An evaluation that outlasts or kills every start must not keep its stage from training.
MOST_ATTEMPTS = 3


class Unscored(NamedTuple):
    version: Version
    kind: ScoreKind


def _due_versions(stage: StageStore, version: Version | None, kind: ScoreKind) -> Iterator[Version]:
    """Among `version` and its ancestors, newest first."""
    while version and (due := version.last_due.get(kind)):
        if due == version.id:
            yield version
        elif due.number < version.number and (found := stage.version(due.number)) and found.id == due:
            version = found
            continue
        version = stage.parent_of(version)


def latest_evaluation(stage: StageStore, newest: Version | None, kind: ScoreKind) -> Evaluation | None:
    return next(filter(None, (stage.evaluation(v.id, kind) for v in _due_versions(stage, newest, kind))), None)


def unscored(stage: StageStore, newest: Version | None, kinds: Iterable[ScoreKind]) -> list[Unscored]:
    """Oldest first."""
    waiting = []
    for kind in kinds:
        for _, version in zip(range(_MOST_WAITING), _due_versions(stage, newest, kind), strict=False):
            if stage.evaluation(version.id, kind):
                break
            if len(stage.attempts(version.id, kind)) <= MOST_ATTEMPTS:
                waiting.append(Unscored(version, kind))
    with_blobs = stage.with_blobs() if waiting else []
    return sorted((item for item in waiting if item.version.id in with_blobs), key=lambda item: item.version.number)


def best_version(stage: StageStore, newest: Version, metric: str) -> VersionId | None:
    if metric == TRAINING_LOSS:
        return newest.best.version if newest.best else None
    evaluation = latest_evaluation(stage, newest, kind_of_score(metric))
    score = find_score(evaluation.scores, metric) if evaluation else None
    return score.standing.best if score and score.standing else None
