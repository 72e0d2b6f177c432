"""Decides which checkpoints a stage gets through `needs`, and which must be kept for it."""

import functools
import itertools
from collections.abc import Callable, Iterator

from schemas.config.evaluation import kind_of_score
from schemas.records.run import Start, Version
from workers.store.run_store import RunStore
from workers.store.scores import best_to_keep, latest_evaluation
from workers.store.versions import StageStore

# A dependent stage may fall back by one checkpoint after damage, and its evaluations may lag by one more.
_ROUNDS_BACK = 2


def versions_from(stage: StageStore, step: int) -> list[Version]:
    """Returns the checkpoints with weights from `step` on, earliest first. For step 0, that needs an import."""
    later = list(itertools.takewhile(lambda version: version.step >= step, stage.lineage()))
    if step == 0 and not (later and later[-1].kind == "import"):
        return []
    with_blobs = set(stage.with_blobs())
    return sorted((version for version in later if version.id in with_blobs), key=lambda version: version.step)


def still_needed(store: RunStore, start: Start, name: str) -> Callable[[Version], bool]:
    """Returns a test for whether other stages need a checkpoint of `name`. It reads those stages on first use."""

    @functools.cache
    def spans() -> list[range]:
        dependents = (stage.name for stage in start.config.stages if name in stage.needed)
        return [span for dependent in dependents for span in _needed_steps(store, start, dependent, name)]

    def is_needed(version: Version) -> bool:
        if version.kind == "import":  # an import stands in for every earlier step
            return any(span.start <= version.step for span in spans())
        saved_mid_job = version.kind == "train" and version.round is None
        return not saved_mid_job and any(version.step in span for span in spans())

    return is_needed


def _needed_steps(store: RunStore, start: Start, dependent: str, name: str) -> Iterator[range]:
    """Yields the ranges of steps of the stage `name` that the stage `dependent` may still load."""
    plan = start.plans[dependent]
    stage = store.stage(dependent)
    latest = stage.latest()
    done = plan.rounds_done(latest.step) if latest else 0
    last = done if latest and _stopped_early(store, start, latest) else plan.rounds_done(plan.steps)
    first, final = (start.needed_step(dependent, round_, name) for round_ in (max(done - _ROUNDS_BACK, 0) + 1, last))
    # Its latest job may have got a step outside that range: an import, or the nearest checkpoint that was kept.
    given = latest.needs[name].step if latest and name in latest.needs else final
    yield range(min(first, given), max(final, given) + 1)
    best = best_to_keep(stage, latest, start.config.stage(dependent).keep) if latest else None
    if best and name in best.needs:
        yield range(best.needs[name].step, best.needs[name].step + 1)


def _stopped_early(store: RunStore, start: Start, latest: Version) -> bool:
    stopping = start.config.stage(latest.stage).early_stopping
    if stopping is None:
        return False
    evaluation = latest_evaluation(store.stage(latest.stage), latest, kind_of_score(stopping.metric))
    return bool(evaluation and evaluation.out_of_patience(stopping))
