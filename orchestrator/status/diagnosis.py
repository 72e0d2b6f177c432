"""Diagnoses a stage from its losses and scores, in plain words. Every verdict shows its numbers."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel

from schemas.config.evaluation import TRAINING_SET
from schemas.config.stage import StageConfig
from schemas.events import Failure
from schemas.records.checkpoints import MIN_LOSS_EXAMPLES, Version
from schemas.records.run import Start
from schemas.records.scores import CLEAR_GAIN, Score, find_score, main_score_name
from workers.store import RunStore
from workers.store.scores import latest_evaluation

Kind = Literal[
    "failed",
    "diverging",
    "overfitting",
    "untrained",
    "stalled",
    "ignoring_captions",
    "no_better_than_plain",
    "waiting_for_data",
]

DIVERGED = "it diverged: "

_UNTRAINED_SHARE = 0.5
_DIVERGED_RISE = 2
_CLEAR_RISE, _SEVERE_RISE = 1.05, 1.25
_STALLED_SHARE, _STALLED_EVALUATIONS = 1 / 4, 2
# A rate is unusual beyond this factor from the built-in model's own, or for another model outside these bounds.
_UNUSUAL_FACTOR, _USUAL_RATES = 5, (1e-6, 1e-2)
_MIN_CAPTION_GAP = 0.002
_CLEAR_CAPTION_GAP = 0.05
_WAITING_SHARE = 0.1
_MIN_SECONDS_WAITED = 5
_RECENT_CHECKPOINTS = 3
_EARLY_SHARE, _MAX_EARLY_STEPS = 1 / 2, 10_000


class Verdict(BaseModel):
    """One finding about a stage. Its `text` continues a sentence that begins with the stage's name."""

    kind: Kind
    text: str


@dataclass(frozen=True)
class Evidence:
    """A summary of a stage's curves. Each checkpoint and score sums up the earlier ones, so few are read."""

    stage: StageConfig
    recent: Sequence[Version]
    """The last checkpoints, newest first."""
    scores: Sequence[Score]
    best_loss: float | None
    """The lowest training loss of a round on the same data."""
    at_best_score: Version | None = None
    """The checkpoint with the lowest validation loss."""
    failure: Failure | None = None
    validated: Sequence[Version] = ()
    """The checkpoint that was validated last and those before it, if it is not the newest."""
    is_early: bool = False
    """Whether it is no fault yet that the stage has learnt little."""

    def value(self, name: str) -> float | None:
        score = find_score(self.scores, name)
        return score.value if score else None

    @property
    def validation(self) -> Score | None:
        return find_score(self.scores, "validation_loss")

    @property
    def training_loss(self) -> float | None:
        return _training_loss(self.stage, self.recent)

    @property
    def training_loss_when_validated(self) -> float | None:
        return _training_loss(self.stage, self.validated or self.recent)


def has_just_begun(step: int, steps: int) -> bool:
    return step <= min(_EARLY_SHARE * steps, _MAX_EARLY_STEPS)


def gather_evidence(
    store: RunStore, start: Start, name: str, latest: Version | None, scores: Sequence[Score], failure: Failure | None
) -> Evidence:
    stage = store.stage(name)
    recent = list(itertools.islice(stage.lineage(latest), _RECENT_CHECKPOINTS)) if latest else []
    config = start.config.stage(name)
    best_loss = None
    if latest and latest.best and not config.loss_may_rise:
        best = stage.version(latest.best.version.number)
        if best and _training_loss(config, [best]):
            # Losses are comparable only on the same data and under the same diffusion settings.
            then, now = (start if v.start == start.number else store.start(v.start) for v in (best, latest))
            same = then and now and then.dataset == now.dataset
            if same and then and now and then.config.stage(name).diffusion == now.config.stage(name).diffusion:
                best_loss = latest.best.loss
    score = find_score(scores, "validation_loss")
    at_best_score = stage.version(score.standing.best.number) if score and score.standing else None
    validated = []
    if latest and (evaluation := latest_evaluation(stage, latest, "validation")) and evaluation.step < latest.step:
        validated = list(itertools.islice(stage.lineage(stage.version(evaluation.version.number)), _RECENT_CHECKPOINTS))
        if 2 * evaluation.step < latest.step:  # it says little about a stage that has trained for longer since
            scores = []
    return Evidence(config, recent, scores, best_loss, at_best_score, failure, validated)


def diagnose(evidence: Evidence) -> list[Verdict]:
    verdicts: dict[Kind, str | None] = {}
    if evidence.failure and evidence.failure.kind != "diverged":
        verdicts["failed"] = f"failed: {evidence.failure.message}"
    # The first of these that holds explains the others, and its remedy is the one to follow.
    if cause := describe_divergence(evidence):
        verdicts["diverging"] = f"has diverged: {cause.removeprefix(DIVERGED)}"
    elif text := _overfitting(evidence):
        verdicts["overfitting"] = text
    elif text := _getting_worse(evidence):
        verdicts["diverging"] = text
    elif evidence.recent or not verdicts:
        verdicts["untrained"] = _untrained(evidence)
        verdicts["stalled"] = None if verdicts["untrained"] else _stalled(evidence)
    # Such a stage would fail both of these checks too.
    if not (verdicts.get("diverging") or verdicts.get("untrained") or evidence.is_early):
        verdicts["ignoring_captions"] = _ignoring_captions(evidence)
        verdicts["no_better_than_plain"] = _no_better_than_plain(evidence)
    verdicts["waiting_for_data"] = _waiting_for_data(evidence)
    return [Verdict(kind=kind, text=text) for kind, text in verdicts.items() if text]


def describe_divergence(evidence: Evidence) -> str | None:
    """Returns a message that says how to recover if the stage has diverged, and otherwise None."""
    if evidence.failure and evidence.failure.kind == "diverged":
        return evidence.failure.message
    if evidence.recent and (text := describe_blow_up(evidence.stage, evidence.recent[0])):
        return text
    score = evidence.validation
    untrained = evidence.value("untrained_loss")
    if not score or not untrained or _overfitting(evidence):
        return None
    best = score.standing if score.standing and score.standing.best_value < untrained else None
    limit = _DIVERGED_RISE * untrained
    if best and evidence.training_loss is not None:  # it has given up half of its progress
        limit = max(_SEVERE_RISE * best.best_value, (best.best_value + untrained) / 2)
    if score.value is not None and score.value <= limit:
        return None
    value = "not finite" if score.value is None else f"{score.value:.4g}"
    return (
        f"{DIVERGED}its validation loss is {value}, where an untrained one has {untrained:.4g}. "
        f"{_rollback_advice(evidence.stage, best.best_step if best else None)}"
    )


def describe_blow_up(stage: StageConfig, version: Version) -> str | None:
    if version.trend is None or (blow_up := version.blow_up) is None:
        return None
    return (
        f"{DIVERGED}near step {blow_up.step:,} its training loss blew up from {blow_up.loss_before:.4g} to "
        f"{blow_up.peak:.4g}, and it has not recovered. {_rollback_advice(stage, version.trend.last_healthy_step)}"
    )


def _rollback_advice(stage: StageConfig, step: int | None) -> str:
    lower = f"Lower `optimizer.lr` (now {stage.optimizer.lr:g})"
    if step is None:
        return f"{lower}, and train anew under another `store` or stage name."
    return f"{lower}, go back with `cascade rollback RUN --stage {stage.name} --step {step}`, and train again."


def _training_loss(stage: StageConfig, versions: Sequence[Version]) -> float | None:
    """Returns the training loss around the first of these checkpoints that has seen enough examples to tell."""
    for version in versions:
        if version.trend and version.trend.lowest is not None:
            return version.trend.recent
        if (version.step - version.from_step) * stage.batch_size >= MIN_LOSS_EXAMPLES:
            return version.loss
    return None


def _advice_on_rate(evidence: Evidence) -> str | None:
    """Judges the learning rate by its value, since too high and too low a rate can give the same flat curve."""
    stage = evidence.stage
    lowest, highest = _USUAL_RATES
    if default := stage.default_lr:
        lowest, highest = default / _UNUSUAL_FACTOR, default * _UNUSUAL_FACTOR
    usual = f", where {default:g} suits this model" if default else ""
    if (trend := evidence.recent[0].trend) and (blow_up := trend.blow_up):
        return f"Its loss blew up near step {blow_up.step:,}, so lower `optimizer.lr` (now {stage.optimizer.lr:g})."
    if stage.optimizer.lr > highest:
        return f"Its `optimizer.lr` is {stage.optimizer.lr:g}{usual}: lower it."
    if stage.optimizer.lr < lowest:
        return f"Its `optimizer.lr` is {stage.optimizer.lr:g}{usual}: raise it."
    return None


def _validation_rise(evidence: Evidence) -> str | None:
    score = evidence.validation
    if not (score and score.value is not None and (best := score.standing)):
        return None
    if score.value - best.best_value <= (_CLEAR_RISE - 1) * abs(best.best_value):
        return None
    return f"its validation loss has risen to {score.value:.4g} from {best.best_value:.4g} at step {best.best_step:,}"


def _ema_lags(evidence: Evidence) -> bool:
    ema = evidence.stage.ema
    return bool(ema and not ema.warmup and ema.decay ** evidence.recent[0].step > 0.1)


def _overfitting(evidence: Evidence) -> str | None:
    score, loss, stage = evidence.validation, evidence.training_loss_when_validated, evidence.stage
    if score is None or score.value is None or score.data == TRAINING_SET or loss is None:
        return None
    then = _training_loss(stage, [evidence.at_best_score]) if evidence.at_best_score else None
    # If the best checkpoint is too early to have a training loss, compare the training and validation losses.
    has_not_risen = _CLEAR_RISE * loss < score.value if then is None else loss - then <= (_CLEAR_RISE - 1) * abs(then)
    if (rise := _validation_rise(evidence)) and has_not_risen:
        went = f"is {loss:.4g}" if then is None else f"went from {then:.4g} to {loss:.4g}"
        return (
            f"is overfitting: {rise}, while its training loss {went}. Sample with `--at best`. To do better, add "
            "data; `early_stopping` ends a run at this point."
        )
    # The model may have memorised its images before the first validation.
    untrained = evidence.value("untrained_loss")
    if untrained and score.value >= _UNTRAINED_SHARE * untrained and 2 * loss < score.value:
        if stage.diffusion.min_snr_gamma or _ema_lags(evidence):  # either would explain the gap
            return None
        return (
            f"is overfitting: its training loss is {loss:.4g}, but its validation loss is {score.value:.4g}. Add "
            "data, and check that the held-out images are like the others."
        )
    return None


def _getting_worse(evidence: Evidence) -> str | None:
    loss, best = evidence.training_loss, evidence.best_loss
    remedy = f"Lower `optimizer.lr` (now {evidence.stage.optimizer.lr:g}). Until then, sample with `--at best`."
    # While the loss falls fast, its moving average lags far behind the best round, so the last job must agree.
    if loss and best and min(loss, evidence.recent[0].loss or loss) > _DIVERGED_RISE * best:
        return f"is diverging: its training loss has risen to {loss:.4g} from {best:.4g}. {remedy}"
    if loss is not None and (rise := _validation_rise(evidence)):
        return f"is diverging: {rise}, and its training loss is {loss:.4g}. {remedy}"
    return None


def _how_to_check_data(stage: StageConfig) -> str:
    """`cascade data` does not read a `dataset`."""
    return "" if stage.dataset else " with `cascade data`"


def _untrained(evidence: Evidence) -> str | None:
    if not evidence.recent:
        return None if evidence.is_early else "is untrained: it has no checkpoint yet."
    loss, untrained = evidence.value("validation_loss"), evidence.value("untrained_loss")
    if not loss or not untrained or loss < _UNTRAINED_SHARE * untrained:
        return None
    remedy = _advice_on_rate(evidence)
    if (raw := evidence.training_loss) and raw < loss / 2 and _ema_lags(evidence):
        cause = f"Its training loss is {raw:.4g}, so the EMA lags"
        remedy = f"{cause}: sample with --raw, and lower `ema.decay` or set `ema.warmup`."
    elif remedy is None and _stalled(evidence):
        how = _how_to_check_data(evidence.stage)
        remedy = f"It is not improving either. Check its images{how}, or try a larger `model`."
    if remedy is None and evidence.is_early:
        return None
    return (
        f"is undertrained: its validation loss is {loss:.4g}, {loss / untrained:.0%} of the {untrained:.4g} of "
        f"a model without any training, so expect noise from it. {remedy or 'Train it longer.'}"
    )


def _stalled(evidence: Evidence) -> str | None:
    score = find_score(evidence.scores, main_score_name(evidence.scores) or "")
    if not (score and score.value is not None and (standing := score.standing)) or standing.gain_step is None:
        return None
    step = (evidence.validated or evidence.recent)[0].step
    if evidence.is_early and step <= evidence.stage.optimizer.warmup_steps:
        return None
    if standing.since_gain < _STALLED_EVALUATIONS or step - standing.gain_step < _STALLED_SHARE * step:
        return None
    decay = ", let the rate decay," if evidence.stage.optimizer.schedule == "constant" else ""
    usual = f"More steps are unlikely to help much. Add data{decay} or use a larger `model`."
    if evidence.stage.lora or evidence.stage.model.pretrained_model:
        usual = "A fine-tuning can change its samples while its loss hardly moves, so judge it by its previews."
    remedy = _advice_on_rate(evidence) or usual
    return (
        f"has stopped improving: its {score.name} is {score.value:.4g}, and has gained less than {CLEAR_GAIN:.1%} "
        f"since step {standing.gain_step:,}. {remedy}"
    )


def _ignoring_captions(evidence: Evidence) -> str | None:
    """Upsamplers are exempt from this verdict, because their input already shows the subject."""
    gap = find_score(evidence.scores, "caption_gap")
    if evidence.stage.is_upsampler or gap is None or gap.value is None or gap.error is None:
        return None
    if gap.value > max(3 * gap.error, _MIN_CAPTION_GAP) or gap.value + 2 * gap.error > _CLEAR_CAPTION_GAP:
        return None
    how = _how_to_check_data(evidence.stage)
    return (
        f"is ignoring its captions: shuffling them changes its loss by {gap.value:+.2%} (± {gap.error:.2%}, over "
        f"{gap.count:,} examples). Check{how} that they describe their images; if so, train it longer."
    )


def _no_better_than_plain(evidence: Evidence) -> str | None:
    own, averaged, plain = (evidence.value(name) for name in ("psnr", "psnr_averaged", "psnr_plain"))
    if own is None or averaged is None or plain is None or max(own, averaged) > plain:
        return None
    # Plausible invented detail at most doubles a sample's squared error, and the mean of two samples halves that
    # part. So `2 * two - one` is the error without the invented detail.
    one, two, bicubic = (10 ** (-decibels / 10) for decibels in (own, averaged, plain))
    if 2 * two - one < bicubic and one < 2 * bicubic:
        return None
    or_else = ", or lower `sampling.noise_level`" if evidence.stage.model.backbone else ""
    return (
        f"is no better than plain enlargement: on real input its PSNR is {own:.1f} dB ({averaged:.1f} dB for the mean "
        f"of two samples), and bicubic's is {plain:.1f} dB. Train it longer{or_else}."
    )


def _waiting_for_data(evidence: Evidence) -> str | None:
    timed = [version for version in evidence.recent if version.kind == "train" and version.data_seconds is not None]
    waited, seconds = sum(v.data_seconds or 0 for v in timed), sum(v.train_seconds for v in timed)
    if waited < max(_WAITING_SHARE * seconds, _MIN_SECONDS_WAITED):
        return None
    remedy = "`data.cache_size`, or keep `data.prepared` nearer to the workers"
    if evidence.stage.dataset:
        remedy = "`dataset.workers`"
    how_long = f"{waited:,.0f} of its last {seconds:,.0f} seconds of training ({waited / seconds:.0%})"
    return f"is waiting for data: for {how_long}. Raise {remedy}."
