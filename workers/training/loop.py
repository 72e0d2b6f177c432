"""The loop of steps in one job, which reports progress and fails a stage that keeps skipping steps."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from schemas.config.stage import StageConfig
from schemas.errors import Diverged, RunError
from schemas.events import Event, Progress
from schemas.jobs import StageSpec
from schemas.log import logger
from schemas.records.checkpoints import StepMetrics, Version, recent_losses
from workers.data.loader import Loader
from workers.runtime.devices import cpu_threads, kernels
from workers.training.trainer import Trainer

_REPORT_SECONDS = 0.5


@contextlib.contextmanager
def training_kernels(spec: StageSpec, device: torch.device) -> Iterator[None]:
    """Sets the number of threads, and chooses the kernels, that the stage trains with."""
    tf32 = device.type == "cuda" and spec.config.precision != "fp32"
    config = spec.start.config
    chosen = kernels(deterministic=config.deterministic, tf32=tf32, shapes_vary=config.data.fit == "buckets")
    with cpu_threads(spec.plan.threads), chosen:
        yield


def train_up_to(
    to_step: int,
    trainer: Trainer,
    parent: Version | None,
    loader: Loader,
    wants_stop: Callable[[], bool],
    emit: Callable[[Event], None],
) -> list[StepMetrics]:
    """Trains from the checkpoint `parent` until `to_step`, or until a worker wants to stop. Returns the metrics."""

    def next_batches() -> list[Any]:
        return loader.step(lambda ahead: trainer.micro_batches(ahead, loader.examples))

    stage = trainer.config
    metrics: list[StepMetrics] = []
    began = reported = time.monotonic()
    stop = False
    while trainer.state.position.step < to_step and not stop:
        step, stop = trainer.step(next_batches(), wants_stop=wants_stop())
        metrics.append(step)
        _check_streak(trainer, stage)

        if (now := time.monotonic()) - reported >= _REPORT_SECONDS or step.step == to_step:
            reported = now
            pace = (now - began) / len(metrics)
            losses = recent_losses(parent, metrics)
            emit(
                Progress(
                    stage=stage.name,
                    step=step.step,
                    loss=statistics.fmean(losses) if losses else None,
                    seconds_per_step=pace,
                    gpu_name=trainer.group.info.gpu_name,
                    precision=trainer.state.precision,
                )
            )

    # Finite weights can still give nothing but NaN. Before they are saved during a streak of skipped steps,
    # check that the streak ends. Skipped steps change no weight, so a dry run predicts the real steps exactly.
    with trainer.dry_run():
        while trainer.state.position.nonfinite_streak or trainer.state.position.update_streaks:
            trainer.step(next_batches())
            _check_streak(trainer, stage)

    # fp16 skips a step now and then by design, as its scaler probes for the largest safe scale.
    if (skipped := sum(step.loss is None for step in metrics)) and trainer.state.precision != "fp16":
        text = f"{stage.name}: skipped {skipped} of {len(metrics)} steps, whose loss or gradient was not finite."
        logger.warning(text)
    return metrics


def _check_streak(trainer: Trainer, stage: StageConfig) -> None:
    position = trainer.state.position
    update, streak = max(position.update_streaks.items(), key=lambda item: item[1], default=("", 0))
    if position.nonfinite_streak >= stage.max_skipped_steps:
        cause = (
            f"from step {position.step - position.nonfinite_streak + 1:,}, the loss or its gradient was "
            f"not finite for {position.nonfinite_streak} steps in a row"
        )
    elif streak >= stage.max_skipped_steps:
        cause = f"the loss or gradient of its update '{update}' was not finite {streak} times in a row"
    else:
        return
    precision = ", or use `precision: bf16` or `fp32`" if trainer.state.precision == "fp16" else ""
    if position.nonfinite_streak == position.step:  # no update was made, so the rate cannot be the cause
        raise RunError(f"{cause}. Check its data, its initial weights and any loss of your own{precision}.")
    raise Diverged(
        f"it diverged: {cause}. Lower `optimizer.lr` (now "
        f"{stage.optimizer.lr:g}) or lengthen `optimizer.warmup_steps`{precision}, and train again. "
        "If it diverges at once, `cascade rollback` goes further back."
    )
