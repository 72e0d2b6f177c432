"""The steps of one job."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from schemas.errors import RunError
from schemas.events import Event, Progress
from schemas.records import StepMetrics
from schemas.stage import StageConfig
from workers.data.batches import Batch, ExampleStream
from workers.training.trainer import Trainer

_REPORT_SECONDS = 0.5


def mean_loss(metrics: list[StepMetrics]) -> float | None:
    losses = [step.loss for step in metrics if step.loss is not None]
    return sum(losses) / len(losses) if losses else None


def train_up_to(
    to_step: int,
    trainer: Trainer,
    stream: ExampleStream,
    stage: StageConfig,
    wants_stop: Callable[[], bool],
    emit: Callable[[Event], None],
) -> list[StepMetrics]:
    """Trains until `to_step`, or until a worker wants to stop, and returns each step's metrics."""

    def load(cursor: int) -> list[Batch]:
        return [stream.batch(positions) for positions in trainer.micro_batches(cursor)]

    metrics: list[StepMetrics] = []
    began = reported = time.monotonic()
    stop = False
    with ThreadPoolExecutor(1) as loader:
        upcoming = loader.submit(load, trainer.position.cursor)
        while trainer.position.step < to_step and not stop:
            batches = upcoming.result()
            if trainer.position.step + 1 < to_step:
                upcoming = loader.submit(load, trainer.position.cursor + stage.batch_size)
            step, stop = trainer.step(batches, wants_stop=wants_stop())
            metrics.append(step)

            if trainer.position.nonfinite_streak >= stage.max_skipped_steps:
                raise RunError(_divergence(trainer, stage))
            if (now := time.monotonic()) - reported >= _REPORT_SECONDS or step.step == to_step:
                reported = now
                pace = (now - began) / len(metrics)
                emit(Progress(stage=stage.name, step=step.step, loss=mean_loss(metrics[-50:]), seconds_per_step=pace))
    return metrics


def _divergence(trainer: Trainer, stage: StageConfig) -> str:
    position = trainer.position
    precision = ", or use `precision: bf16` or `fp32`" if trainer.precision == "fp16" else ""
    return (
        f"it diverged: the loss or its gradient was not finite for {position.nonfinite_streak} steps in a row, "
        f"up to step {position.step}. Those steps changed no weights. "
        f"Lower `optimizer.lr` (now {stage.optimizer.lr:g}), or lengthen `optimizer.warmup_steps`{precision}."
    )
