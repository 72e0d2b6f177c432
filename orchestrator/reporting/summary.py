"""Says at a glance whether a run is done, how far each stage has come, and what its scores mean."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from orchestrator.reporting.history import HistoryEntry
from orchestrator.status.run_status import StageStatus
from orchestrator.status.scores import StageScore, headlines
from schemas.config.evaluation import CASCADE_PREFIX
from schemas.records.scores import Score

_MEANINGS = {
    "validation_loss": "The loss of the EMA weights on fixed examples of the set that is named. Lower is better.",
    "caption_gap": "How much the loss rises when images get each other's captions. Near 0%, the captions are ignored.",
    "psnr": "How near the upsampler's enlargements of real images come to the originals. Higher is nearer.",
    "psnr_plain": "The PSNR of bicubic enlargement, for comparison. Invented detail can put a good model below it.",
    "fid": "The distance between the features of samples and of real images. Lower is better.",
    "kid": "A distance like FID that a small number of samples does not bias. Lower is better.",
    "clip_score": "How well the samples fit their prompts. Higher is better.",
}
_WHOLE_CASCADE = " It is measured on samples that all the stages have drawn from noise."


def meanings(names: Iterable[str]) -> dict[str, str]:
    """Explains those of the scores that are built in."""
    known = (name for name in names if name.removeprefix(CASCADE_PREFIX) in _MEANINGS)
    return {
        name: _MEANINGS[name.removeprefix(CASCADE_PREFIX)] + (_WHOLE_CASCADE if name not in _MEANINGS else "")
        for name in known
    }


def headline(stages: Sequence[StageStatus], *, is_training: bool) -> tuple[str, str]:
    """Returns the run's state as a word, and a sentence to follow it."""
    unfinished = [stage for stage in stages if stage.state != "done"]
    if not unfinished:
        early = any(stage.stopped_early for stage in stages)
        return "Done", f"Every stage has taken all its steps{', or has stopped early' if early else ''}."
    if failed := [stage for stage in stages if stage.state == "failed"]:
        where = " and ".join(f"{stage.name} failed at step {stage.step:,}" for stage in failed)
        return "Failed", f"The stage {where}.{' The others go on.' if is_training else ''}"
    where = " and ".join(f"{100 * stage.step // (stage.steps or 1)}% of {stage.name}" for stage in unfinished)
    if is_training:
        return "Training", f"It has saved {where}."
    return "Not finished", f"It has saved {where}, and nothing is training it now."


@dataclass(frozen=True)
class StageSummary:
    status: StageStatus
    progress: str | None
    """A sentence on how far the loss has moved since the stage began."""
    scores: list[tuple[StageScore, tuple[int, Score] | None]]
    """Each main score, with the step and the value of the first that compares with it."""


def summarize_stage(status: StageStatus, entries: Sequence[HistoryEntry]) -> StageSummary:
    firsts: dict[tuple[str, str], tuple[int, Score]] = {}
    for entry in entries:
        for score in entry.scores():
            known = firsts.get((score.name, score.data))
            if known is None or (known[1].basis and known[1].basis != score.basis):
                firsts[score.name, score.data] = entry.step, score
    scores = [(score, firsts.get((score.name, score.data))) for score in headlines(status.scores)]
    return StageSummary(status, _progress(status, entries, scores), scores)


def _progress(
    status: StageStatus, entries: Sequence[HistoryEntry], scores: Sequence[tuple[StageScore, tuple[int, Score] | None]]
) -> str | None:
    now, first = next((pair for pair in scores if pair[0].name == "validation_loss"), (None, None))
    untrained = next((score.value for score in status.scores if score.name == "untrained_loss"), None)
    if now and now.value is not None:
        began_trained = entries and entries[0].kind == "import"
        if untrained and not began_trained:
            return _moved("validation", untrained, "without training", now.value)
        if first and first[1].value is not None and first[0] < now.step:
            return _moved("validation", first[1].value, f"at step {first[0]:,}", now.value)
    step, loss = next((point[:2] for entry in entries for point in entry.curve if point[1] is not None), (0, None))
    if loss is None or status.recent_loss is None:
        return None
    return _moved("training", loss, f"up to step {step:,}", status.recent_loss)


def _moved(which: str, before: float, when: str, now: float) -> str:
    share = f" by {abs(now / before - 1):.0%}," if min(before, now) > 0 else ""
    return (
        f"Its {which} loss has {'fallen' if now <= before else 'risen'}{share} from {before:.4g} {when} to {now:.4g}."
    )
