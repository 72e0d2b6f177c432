"""Computes the status of each stage from the store alone."""

import dataclasses
import functools
from typing import get_args

from pydantic import BaseModel

from orchestrator.status.diagnosis import Verdict, describe_divergence, diagnose, gather_evidence, has_just_begun
from orchestrator.status.early_stopping import EarlyStop, early_stop_steps, stored_early_stops
from orchestrator.status.heartbeat import is_alive
from orchestrator.status.scores import StageScore, stage_scores
from schemas.config.evaluation import TRAINING_SET, ScoreKind
from schemas.events import Failure
from schemas.gpus import utilisation
from schemas.records.checkpoints import Version
from schemas.records.run import StageState, Start
from workers.store import RunStore
from workers.store.scores import latest_evaluation


class StageStatus(BaseModel):
    """A stage's progress, scores and diagnosis. Its fields are the keys of `status --json`."""

    name: str
    step: int
    """The step of its latest checkpoint."""
    steps: int | None
    """This is None while a stage measured in epochs waits for its data to be prepared."""
    state: StageState
    loss: float | None = None
    """The mean training loss of the job that saved that checkpoint."""
    recent_loss: float | None = None
    """The mean training loss of the last 50 steps before it."""
    mfu: float | None = None
    """The model FLOPs utilisation of the steps that led to its latest checkpoint, from 0 to 1, on known GPUs."""
    error: str | None = None
    waiting_for: str | None = None
    """What the stage waits for, unless that is only its turn."""
    stopped_early: str | None = None
    """The reason why it is done before its `steps`."""
    scores: list[StageScore] = []
    """The latest value of each score."""
    diagnosis: list[Verdict] = []

    @property
    def is_early(self) -> bool:
        return self.state != "done" and has_just_begun(self.step, self.steps or 0)

    def without_a_verdict(self) -> str:
        """Returns what can be said of a stage with scores and an empty diagnosis."""
        if self.is_early:
            return "is early in its training, so expect poor scores and rough samples for now."
        if all(score.data == TRAINING_SET for score in self.scores):
            text = "has no held-out examples, so its measurements cannot show overfitting. They show no other fault."
        else:
            text = "shows no fault in its measurements. Look at its samples too."
        first_values = {score.name: score.value or 0 for score in reversed(self.scores)}
        if (own := first_values.get("psnr", 0)) < (plain := first_values.get("psnr_plain", 0)):
            return (
                f"has a PSNR of {own:.1f} dB, below the {plain:.1f} dB of bicubic enlargement. That is because it "
                f"invents detail, which costs up to 3 dB: the mean of two of its samples has "
                f"{first_values.get('psnr_averaged', 0):.1f} dB. Otherwise it {text}"
            )
        return text


def run_status(store: RunStore, start: Start) -> list[StageStatus]:
    latest = {stage.name: store.stage(stage.name).latest() for stage in start.config.stages}
    ends = early_stop_steps(start.config, start.plans, stored_early_stops(store, start.config, latest))
    return [_stage_status(store, start, name, version, ends.get(name)) for name, version in latest.items()]


def _mfu(store: RunStore, latest: Start, version: Version) -> float | None:
    gpu_names = [worker.gpu_name for worker in version.workers]
    if version.kind != "train" or version.train_seconds <= 0 or not any(gpu_names):
        return None
    # A later start may have another batch size, or may not have counted this stage's FLOPs.
    start = latest if latest.number == version.start else store.start(version.start)
    if start is None:
        return None
    examples = (version.step - version.from_step) * start.config.stage(version.stage).batch_size
    flops = start.plans[version.stage].forward_flops
    return utilisation(flops, examples / version.train_seconds, gpu_names, version.precision)


def _stage_status(
    store: RunStore, start: Start, name: str, version: Version | None, early_end: tuple[int, EarlyStop] | None
) -> StageStatus:
    stage = store.stage(name)
    heartbeat = stage.heartbeat()
    step = version.step if version else 0
    steps = start.plans[name].steps
    state: StageState
    if step >= (early_end[0] if early_end else steps):
        state = "done"
    elif heartbeat is None:
        state = "stopped" if step else "waiting"
    elif heartbeat.state == "failed" or (heartbeat.state in ("running", "waiting") and is_alive(heartbeat)):
        state = heartbeat.state
    else:
        state = "stopped"
    error = heartbeat.error if heartbeat and state == "failed" else None
    failure = Failure(message=error, kind=heartbeat.error_kind or "other") if heartbeat and error else None
    evaluations = list(filter(None, (latest_evaluation(stage, version, kind) for kind in get_args(ScoreKind))))
    scores = [score for evaluation in evaluations for score in evaluation.scores]
    is_kept = functools.cache(stage.has_blobs)
    evidence = gather_evidence(store, start, name, version, scores, failure)
    if state == "done" and (error := describe_divergence(evidence)):
        state = "failed"
    # A stage that no command has taken up is not about to learn.
    is_early = state not in ("done", "failed") and bool(heartbeat or version) and has_just_begun(step, steps)
    return StageStatus(
        name=name,
        step=step,
        steps=steps,
        state=state,
        loss=version and version.loss,
        recent_loss=version and version.recent_loss,
        mfu=_mfu(store, start, version) if version else None,
        error=error,
        waiting_for=heartbeat.waiting_for if heartbeat and state == "waiting" else None,
        stopped_early=early_end[1].reason if early_end and state == "done" and step < steps else None,
        scores=[score for found in evaluations for score in stage_scores(name, found.step, found.scores, is_kept)],
        diagnosis=diagnose(dataclasses.replace(evidence, is_early=is_early)),
    )
