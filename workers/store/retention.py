"""Decides which checkpoints keep their blobs, by the `keep` settings and by what other stages need.

It decides from the store alone, so any process may apply it at any time.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from schemas.config.evaluation import kind_of_score
from schemas.config.stage import KeepConfig
from schemas.records.checkpoints import RetentionState, Version, VersionId
from schemas.records.run import Start, digest
from workers.store.checkpoints import StageStore
from workers.store.run_store import RunStore
from workers.store.scores import best_to_keep, latest_evaluation, pending_evaluations

IsNeeded = Callable[[Version], bool]  # tells whether another stage needs the checkpoint

_MAX_GUIDE_AGE = 32


@dataclass(frozen=True)
class Garbage:
    """A folder of blobs that may be deleted. `version` is None if they were never committed."""

    blobs: VersionId
    version: Version | None


def is_milestone(version: Version, keep: KeepConfig) -> bool:
    return bool(keep.every and version.round and version.round % keep.every == 0)


def is_kept_as_guide(version: Version, newest: Version, keep: KeepConfig) -> bool:
    """The first checkpoint past each power of 4 is kept for a while, so one always lies near an eighth of the way."""
    passes_a_power = (version.step.bit_length() + 1) // 2 > (version.from_step.bit_length() + 1) // 2
    return keep.guide and passes_a_power and _MAX_GUIDE_AGE * version.step > newest.step


def recent_checkpoints(stage: StageStore, newest: Version, keep: KeepConfig) -> list[Version]:
    return list(itertools.islice(stage.lineage(newest), None if keep.last == "all" else max(keep.last, 2)))


def keeps_at_least(keep: KeepConfig, earlier: KeepConfig) -> bool:
    """Returns whether `keep` spares every checkpoint that the earlier settings do."""
    if keep.last == "all":
        return True
    last = earlier.last != "all" and max(keep.last, 2) >= earlier.last
    every = earlier.every is None or (keep.every is not None and earlier.every % keep.every == 0)
    return last and every and keep.best == earlier.best and keep.guide >= earlier.guide


class Verdicts(NamedTuple):
    """Sorts blob folders. Those in neither list keep their blobs for as long as the settings stay the same."""

    garbage: list[Garbage]
    held: list[VersionId]  # these are needed now, but may not be later


def judge(
    stage: StageStore, newest: Version, keep: KeepConfig, candidates: Sequence[VersionId], needed: IsNeeded | None
) -> Verdicts:
    """Decides which of these blob folders may be deleted."""
    recent = [] if keep.last == "all" else recent_checkpoints(stage, newest, keep)
    known = {version.number: version for version in [newest, *recent]}
    # A rollback can be undone for as long as it is among the recent checkpoints itself.
    undoable = [range(v.parent.number, v.number) for v in recent if v.kind == "rollback" and v.parent]

    @functools.cache
    def best_or_pending() -> list[VersionId | None]:
        # The order matters: a checkpoint that is scored between the two reads is then found as the best.
        waiting = [item.version.id for item in pending_evaluations(stage, newest, newest.last_due)]
        best = best_to_keep(stage, newest, keep, candidates)
        return [*waiting, best.id if best else None]

    def is_held(version: Version) -> bool:
        return bool(
            version.number >= newest.number
            or version.number in known
            or (newest.trend and newest.trend.last_healthy == version.id)
            or is_kept_as_guide(version, newest, keep)
            or any(version.number in numbers for numbers in undoable)
            or version.id in best_or_pending()
            or (needed and needed(version))
        )

    garbage, held, for_good = [], [], []
    for blobs in candidates:
        if (version := known.get(blobs.number) or stage.version(blobs.number)) is None:
            continue  # its record is damaged, or another writer is about to commit it
        if version.id != blobs:
            garbage.append(Garbage(blobs, None))
        elif keep.last == "all" or is_milestone(version, keep):
            for_good.append(version)
        elif is_held(version):
            held.append(version)
        else:
            garbage.append(Garbage(blobs, version))

    # A checkpoint that holds the frozen parameters of another stays for as long as that one does.
    lasting = {version.frozen_in for version in for_good}
    holders = {version.frozen_in for version in [*known.values(), *held]}
    staying = [*(version.id for version in held), *(item.blobs for item in garbage if item.blobs in holders)]
    return Verdicts(
        [item for item in garbage if item.blobs not in holders | lasting],
        [blobs for blobs in staying if blobs not in lasting],
    )


def remove(stage: StageStore, garbage: list[Garbage]) -> None:
    for item in garbage:
        if item.version:
            stage.delete_blobs(item.blobs)
        else:
            stage.discard(item.blobs)


def prune(
    stage: StageStore, newest: Version, keep: KeepConfig, needed: IsNeeded | None = None, pinned: int = 0
) -> None:
    """Deletes the garbage during training. Only `gc` deletes spared checkpoints, and those up to the number `pinned`.

    It looks only at what is new or was held last time, so that its cost does not grow with the run.
    """
    settings = digest([keep.model_dump(mode="json"), pinned])
    state = stage.retention_state()
    if state is None or state.settings != settings or state.checked > newest.number:
        state = RetentionState(settings=settings, checked=pinned, held=[])
    candidates = [*state.held, *stage.with_blobs(range(state.checked + 1, newest.number + 1))]
    garbage, held = judge(stage, newest, keep, candidates, needed)
    remove(stage, [item for item in garbage if item.blobs not in newest.spared])
    held += [item.blobs for item in garbage if item.blobs in newest.spared]
    # This comes last, so that deletions that a kill interrupts are repeated.
    stage.save_retention_state(RetentionState(settings=settings, checked=max(newest.number, pinned), held=held))


def collect_garbage(
    stage: StageStore, keep: KeepConfig, needed: IsNeeded | None = None, *, dry_run: bool = False
) -> list[Garbage]:
    """Deletes all garbage. It counts from the newest undamaged checkpoint, so a run can still fall back to that."""
    _, sound = stage.load(stage.check)
    garbage = judge(stage, sound.version, keep, stage.with_blobs(), needed).garbage if sound else []
    if not dry_run:
        remove(stage, garbage)
    return garbage


# A dependent stage may fall back by one checkpoint after damage, and its evaluations may lag by one more.
_ROUNDS_BACK = 2


def checkpoints_from_step(stage: StageStore, step: int) -> list[Version]:
    """Returns the checkpoints with weights from `step` on, earliest first. For step 0, that needs an import."""
    later = list(itertools.takewhile(lambda version: version.step >= step, stage.lineage()))
    if step == 0 and not (later and later[-1].kind == "import"):
        return []
    with_blobs = set(stage.with_blobs(range(later[-1].number, later[0].number + 1))) if later else set()
    return sorted((version for version in later if version.id in with_blobs), key=lambda version: version.step)


def still_needed(store: RunStore, start: Start, name: str) -> IsNeeded:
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
