"""Builds the commit record of a new checkpoint, and detects conflicts with other writers."""

import time
from collections.abc import Mapping

from schemas.records.run import Best, Needed, Position, Start, StepMetrics, Version, VersionId, WorkerInfo
from workers.checkpoint.loss_trend import update_loss_trend


def mean_loss(metrics: list[StepMetrics]) -> float | None:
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
    needs: Mapping[str, Needed] | None = None,
) -> Version:
    """Returns the record of a checkpoint that is about to be uploaded. One without any step is an import."""
    plan = start.plans[stage]
    loss = mean_loss(metrics)
    rounds = plan.rounds_done(position.step)
    ends_round = bool(metrics) and position.step == plan.end_of_round(rounds)
    # Only whole rounds compete: the few steps before a stop can have any loss.
    best = parent.best if parent else None
    if ends_round and loss is not None and (best is None or loss < best.loss):
        best = Best(version=identity, loss=loss)
    last_due = dict(parent.last_due) if parent else {}
    if ends_round and (evaluation := start.config.evaluation):
        is_last = position.step >= plan.steps
        last_due |= {kind: identity for kind, every in evaluation.intervals().items() if is_last or rounds % every == 0}
    spared = parent.spared if parent else []
    if not metrics:  # imported weights are kept and validated, so that training must beat them to be the best
        spared = [*spared, identity]
        if start.config.evaluation:
            last_due["validation"] = identity
    return Version(
        **position.model_dump(),
        **identity.model_dump(),
        kind="train" if metrics else "import",
        stage=stage,
        parent=parent.id if parent else None,
        start=start.number,
        recipe=start.recipe(stage),
        from_step=position.step - len(metrics),
        loss=loss,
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
