"""What a stage's measurements say about it, in plain words. Every verdict shows its numbers."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel

from schemas.evaluation import TRAINING_SET
from schemas.records import Start, Version
from schemas.scores import Score, find_score
from schemas.stage import StageConfig
from workers.store import RunStore

Kind = Literal["untrained", "diverging", "overfitting", "ignoring_captions", "no_better_than_plain", "waiting_for_data"]

_UNTRAINED_SHARE = 0.5
_DIVERGED_RISE = 2
_FEWEST_EXAMPLES = 256  # the mean loss of fewer is mostly noise
_OVERFITTED_RISE = 1.1
_SMALLEST_GAP = 0.002
_CLEAR_GAP = 0.05
_WAITING_SHARE = 0.1
_FEWEST_SECONDS_WAITED = 5
_RECENT_VERSIONS = 3


class Verdict(BaseModel):
    kind: Kind
    text: str


@dataclass(frozen=True)
class Evidence:
    stage: StageConfig
    recent: Sequence[Version]
    """Newest first."""
    scores: Sequence[Score]
    best_loss: float | None
    """The lowest training loss of a round on the same data."""
    error: str | None = None

    def value(self, name: str) -> float | None:
        score = find_score(self.scores, name)
        return score.value if score else None


def gather_evidence(
    store: RunStore, start: Start, name: str, latest: Version | None, scores: Sequence[Score], error: str | None
) -> Evidence:
    stage, best_loss = store.stage(name), None
    recent = list(itertools.islice(stage.lineage(latest), _RECENT_VERSIONS)) if latest else []
    config = start.config.stage(name)
    # A custom loss may rise by design, and so may any under a curriculum.
    if (
        latest
        and latest.best
        and not config.is_custom
        and not config.curriculum
        and (best := stage.version(latest.best.version.number))
    ):
        then, now = (
            start if version.start == start.number else store.start(version.start) for version in (best, latest)
        )
        same = then and now and then.dataset == now.dataset
        if same and then and now and then.config.stage(name).diffusion == now.config.stage(name).diffusion:
            best_loss = latest.best.loss
    return Evidence(config, recent, scores, best_loss, error)


def diagnose(evidence: Evidence) -> list[Verdict]:
    verdicts: dict[Kind, str | None]
    if text := _diverging(evidence):
        verdicts = {"diverging": text}
    elif text := _untrained(evidence):
        verdicts = {"untrained": text}
    else:  # an untrained stage would have all of these faults
        verdicts = {
            "overfitting": _overfitting(evidence),
            "ignoring_captions": _ignoring_captions(evidence),
            "no_better_than_plain": _no_better_than_plain(evidence),
        }
    verdicts["waiting_for_data"] = _waiting_for_data(evidence)
    return [Verdict(kind=kind, text=text) for kind, text in verdicts.items() if text]


def _training_loss(evidence: Evidence) -> float | None:
    batch = evidence.stage.batch_size
    return next((v.loss for v in evidence.recent if (v.step - v.from_step) * batch >= _FEWEST_EXAMPLES), None)


def _diverging(evidence: Evidence) -> str | None:
    remedy = f"Lower `optimizer.lr` (now {evidence.stage.optimizer.lr:g}); `cascade rollback` goes back."
    if evidence.error and evidence.error.startswith("it diverged: "):
        return f"is diverging: {evidence.error.removeprefix('it diverged: ').partition('. ')[0]}. {remedy}"
    loss, best = _training_loss(evidence), evidence.best_loss
    if loss and best and loss > _DIVERGED_RISE * best:
        return f"is diverging: its training loss has risen to {loss:.4g} from {best:.4g}. {remedy}"
    score, untrained = find_score(evidence.scores, "validation_loss"), evidence.value("untrained_loss")
    if score and untrained and (score.value is None or score.value > _DIVERGED_RISE * untrained):
        value = "not finite" if score.value is None else f"{score.value:.4g}"
        return f"is diverging: its validation loss is {value}, where an untrained one has {untrained:.4g}. {remedy}"
    return None


def _untrained(evidence: Evidence) -> str | None:
    if not evidence.recent:
        return "is untrained: it has published 0 steps."
    loss, untrained = evidence.value("validation_loss"), evidence.value("untrained_loss")
    if not loss or not untrained or loss < _UNTRAINED_SHARE * untrained:
        return None
    stage, raw = evidence.stage, _training_loss(evidence)
    remedy = "Train it longer, or raise `optimizer.lr`."
    if stage.ema and raw and raw < loss / 2 and not stage.diffusion.min_snr_gamma:
        remedy = (
            f"Its training loss is {raw:.4g}, so the EMA may lag: sample with --raw, and lower `ema.decay` or set "
            "`ema.warmup`."
        )
    return (
        f"is untrained: its validation loss is {loss:.4g}, {loss / untrained:.0%} of the {untrained:.4g} that it "
        f"began with, so expect noise from it. {remedy}"
    )


def _overfitting(evidence: Evidence) -> str | None:
    score, loss = find_score(evidence.scores, "validation_loss"), _training_loss(evidence)
    if not (score and score.value and score.standing and loss and evidence.best_loss) or score.data == TRAINING_SET:
        return None
    best = score.standing
    if score.value <= _OVERFITTED_RISE * best.best_value or loss > _OVERFITTED_RISE * evidence.best_loss:
        return None
    return (
        f"is overfitting: its validation loss has risen to {score.value:.4g} from {best.best_value:.4g} at step "
        f"{best.best_step:,}, while its training loss is {loss:.4g}. Add data, or use `early_stopping`."
    )


def _ignoring_captions(evidence: Evidence) -> str | None:
    """An upsampler needs no caption: its input already shows the subject."""
    gap = find_score(evidence.scores, "caption_gap")
    if evidence.stage.upsamples or gap is None or gap.value is None or gap.error is None:
        return None
    if gap.value > max(3 * gap.error, _SMALLEST_GAP) or gap.value + 2 * gap.error > _CLEAR_GAP:
        return None
    return (
        f"is ignoring its captions: shuffling them changes its loss by {gap.value:+.2%} (± {gap.error:.2%}, over "
        f"{gap.count:,} draws). Check with `cascade data` that they describe their images; if so, train it longer."
    )


def _no_better_than_plain(evidence: Evidence) -> str | None:
    own, averaged, plain = (evidence.value(name) for name in ("psnr", "psnr_averaged", "psnr_plain"))
    if own is None or averaged is None or plain is None or max(own, averaged) > plain:
        return None
    or_else = ", or lower `sampling.noise_level`" * evidence.stage.is_built_in
    return (
        f"is no better than plain enlargement: on real input its PSNR is {own:.1f} dB ({averaged:.1f} dB for the mean "
        f"of two samples), and bicubic's is {plain:.1f} dB. Train it longer{or_else}."
    )


def _waiting_for_data(evidence: Evidence) -> str | None:
    timed = [version for version in evidence.recent if version.kind == "train" and version.data_seconds is not None]
    waited, seconds = sum(v.data_seconds or 0 for v in timed), sum(v.train_seconds for v in timed)
    if waited < max(_WAITING_SHARE * seconds, _FEWEST_SECONDS_WAITED):
        return None
    remedy = (
        "`dataset.workers`"
        if evidence.stage.dataset
        else "`data.cache_size`, or keep `data.prepared` nearer to the workers"
    )
    return (
        f"is waiting for data: for {waited:,.0f} of its last {seconds:,.0f} seconds of training "
        f"({waited / seconds:.0%}). Raise {remedy}."
    )
