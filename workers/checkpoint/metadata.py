"""Builds the commit record of a new checkpoint, and detects conflicts with other writers.

The record carries the trend of the training loss, which tells when it has blown up and whether it has recovered.
"""

import math
import time
from collections.abc import Mapping, Sequence

from schemas.config.evaluation_schedule import evaluation_schedules
from schemas.config.stage import StageConfig
from schemas.config.stored_defaults import without_newer_keys
from schemas.records.checkpoints import (
    MIN_LOSS_EXAMPLES,
    Best,
    BlowUp,
    LossTrend,
    NeededWeights,
    Position,
    StepMetrics,
    Version,
    VersionId,
    WorkerInfo,
    recent_losses,
)
from schemas.records.run import Start, digest

# The moving average spans this many examples, and at least this many steps.
_AVERAGED_EXAMPLES, _AVERAGED_STEPS = 512, 8
# A stage's initial loss is taken from so few examples that the first updates have hardly changed it.
_INITIAL_EXAMPLES = 8
# A single spike counts at most this many times the limit, so that the average soon forgets it.
_MAX_SPIKE = 30
_RISE_FROM_SCRATCH, _RISE, _UNMISTAKABLE_RISE = 1.25, 2, 10
# An untrained denoiser's loss is at least this. A trained one's can be near zero in one step, by chance.
_UNTRAINED_LOSS = 0.5
_HEALTHY_RATIO, _RECOVERY_RATIO = 1.15, 0.75


def _mean_loss(metrics: list[StepMetrics]) -> float | None:
    losses = [step.loss for step in metrics if step.loss is not None]
    return sum(losses) / len(losses) if losses else None


def checkpoint_metadata(
    start: Start,
    stage: str,
    identity: VersionId,
    parent: Version | None,
    position: Position,
    metrics: list[StepMetrics],
    *,
    precision: str,
    micro_batch_size: int | None,
    started: float,
    train_seconds: float,
    data_seconds: float = 0,
    workers: list[WorkerInfo],
    needs: Mapping[str, NeededWeights] | None = None,
    frozen_in: VersionId | None = None,
) -> Version:
    """Returns the record of a checkpoint that is about to be uploaded. One without any step is an import."""
    plan = start.plans[stage]
    loss = _mean_loss(metrics)
    rounds = plan.rounds_done(position.step)
    ends_round = bool(metrics) and position.step == plan.end_of_round(rounds)
    # Only whole rounds compete: the few steps before a stop can have any loss.
    best = parent.best if parent else None
    if ends_round and loss is not None and (best is None or loss < best.loss):
        best = Best(version=identity, loss=loss)
    last_due = dict(parent.last_due) if parent else {}
    for kind, schedule in evaluation_schedules(start.config, stage, plan.steps_per_job).items():
        if ends_round and (position.step >= plan.steps or schedule.is_due(rounds)):
            last_due[kind] = identity
    spared = parent.spared if parent else []
    if not metrics:  # imported weights are kept and validated, so that training must beat them to be the best
        spared = [*spared, identity]
        if start.config.evaluation:
            last_due["validation"] = identity
        if start.config.evaluation and start.config.stage(stage).model.pretrained_model:
            last_due |= dict.fromkeys(start.config.evaluation.intervals(), identity)
    return Version(
        **position.model_dump(),
        **identity.model_dump(),
        kind="train" if metrics else "import",
        stage=stage,
        parent=parent.id if parent else None,
        frozen_in=frozen_in,
        start=start.number,
        recipe=start.recipe(stage),
        from_step=position.step - len(metrics),
        loss=loss,
        recent_losses=recent_losses(parent, metrics),
        round=rounds if ends_round else None,
        best=best,
        spared=spared,
        trend=update_loss_trend(start, stage, parent, metrics),
        last_due=last_due,
        needs=dict(needs or {}),
        precision=precision,
        micro_batch_size=micro_batch_size,
        started=started,
        finished=time.time(),
        train_seconds=train_seconds,
        data_seconds=data_seconds,
        workers=workers,
    )


def describe_writer(version: Version) -> str:
    return f"process {version.workers[0].pid} on {version.workers[0].host}"


def conflict_with(version: Version, start: Start) -> str | None:
    """Returns why this start cannot continue from another writer's checkpoint, or None if it can."""
    writer = describe_writer(version)
    if version.kind == "rollback":
        return f"it was rolled back to step {version.step:,} by {writer}. Train again to go on from there."
    if version.recipe != start.recipe(version.stage):
        return (
            f"another writer ({writer}) is training it with different settings, and has published "
            f"checkpoint {version.number}. Stop that command, or give this one a store of its own."
        )
    return None


def update_loss_trend(start: Start, name: str, parent: Version | None, steps: Sequence[StepMetrics]) -> LossTrend:
    """Returns the parent's trend, carried through these steps."""
    config = start.config.stage(name)
    settings = config.model_dump(mode="json", include={"model", "diffusion", "crop_size", "dataset", "needs"})
    basis = digest([start.dataset, without_newer_keys(settings)])
    trend = parent.trend if parent and parent.trend else LossTrend(basis=basis)
    if parent and _is_healthy(parent):
        trend = trend.model_copy(update={"last_healthy": parent.id, "last_healthy_step": parent.step})
    if trend.basis != basis:
        trend = trend.model_copy(update={"basis": basis, "examples": 0, "lowest": None})
    for step in steps:
        # Losses that compete, as a GAN's do, or that can be negative have no level to rise from.
        if any(metric.endswith("/loss") for metric in step.metrics) or (step.loss is not None and step.loss <= 0):
            trend = LossTrend(basis=basis)
        elif step.loss is not None:
            trend = _after_step(trend, config, step.step, step.loss)
    return trend


def _is_healthy(version: Version) -> bool:
    trend = version.trend
    if trend is None or trend.lowest is None:
        return not version.blow_up
    # The average lags, so the job's own mean counts too.
    return not version.blow_up and max(trend.recent, version.loss or 0) <= _HEALTHY_RATIO * trend.lowest


def _limit(trend: LossTrend, config: StageConfig) -> float:
    """Returns the average loss above which the stage counts as blown up."""
    # The loss of a residual follows the detail in the images, of which the first few crops may have had none.
    is_early = trend.examples < 4 * _INITIAL_EXAMPLES or (config.is_upsampler and config.diffusion.residual_scale)
    if config.loss_may_rise or (trend.lowest is None and is_early):
        return _UNMISTAKABLE_RISE * max(trend.first, trend.lowest or _UNTRAINED_LOSS / 2)
    if trend.lowest is None:
        return max(_RISE * trend.first, _UNTRAINED_LOSS)
    # The loss must have lost half of its progress. A stage that began from trained weights has little to lose.
    rise = _RISE_FROM_SCRATCH if trend.first >= _UNTRAINED_LOSS else _RISE
    halfway = (trend.first + trend.lowest) / 2
    if config.diffusion.prediction == "x":  # its first loss is several times that of a network that has collapsed
        halfway = math.sqrt(trend.first * trend.lowest)
    return max(rise * trend.lowest, halfway)


def _after_step(trend: LossTrend, config: StageConfig, step: int, loss: float) -> LossTrend:
    if not trend.examples:
        trend = trend.model_copy(update={"first": loss})
    batch = config.batch_size
    limit = _limit(trend, config)
    examples = trend.examples + batch
    weight = max(batch / examples, min(batch / _AVERAGED_EXAMPLES, 1 / _AVERAGED_STEPS))
    recent = trend.recent + weight * (min(loss, _MAX_SPIKE * limit) - trend.recent)

    blow_up, lowest = trend.blow_up, trend.lowest
    if blow_up and not blow_up.recovered:
        # Without a healthy checkpoint, the loss before was that of no training, which a dead network reaches too.
        goal = blow_up.loss_before * (_HEALTHY_RATIO if trend.last_healthy else _RECOVERY_RATIO)
        recovered = examples >= MIN_LOSS_EXAMPLES and recent <= goal
        blow_up = blow_up.model_copy(update={"peak": max(blow_up.peak, loss), "recovered": recovered})
    elif recent > limit:
        blow_up = BlowUp(step=step, loss_before=lowest or trend.first, peak=loss)
    elif examples >= MIN_LOSS_EXAMPLES:
        lowest = min(lowest or recent, recent)
    if trend.examples < _INITIAL_EXAMPLES and recent <= limit:
        trend = trend.model_copy(update={"first": recent})
    return trend.model_copy(update={"examples": examples, "recent": recent, "lowest": lowest, "blow_up": blow_up})
