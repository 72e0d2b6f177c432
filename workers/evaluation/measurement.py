"""Runs one kind of evaluation of a checkpoint, or a sweep over sampling settings."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from schemas.config.evaluation import ScoreKind
from schemas.log import logger
from schemas.records.checkpoints import VersionId
from schemas.records.scores import Score
from workers.evaluation import validation
from workers.evaluation.context import EvalContext
from workers.evaluation.features import FeatureNetwork
from workers.evaluation.fid import QualityMeasurement
from workers.sampling.sample import TrainedStage


class Measurement:
    """Validation on `sets`, or sample quality. Each rank calls `measure`, and one calls `reduce` on all results."""

    def __init__(
        self, context: EvalContext, kind: ScoreKind, sets: Sequence[str], network: Callable[[str], FeatureNetwork]
    ) -> None:
        self._context = context
        self._sets = [context.examples(name) for name in sets if kind == "validation"]
        has_quality = kind == "quality" and context.has_comparable_samples
        self._quality = QualityMeasurement(context, network) if has_quality else None

    def measure(self, stage: TrainedStage) -> Any:
        if self._quality:
            return self._quality.measure(stage)
        return [validation.measure(self._context, stage, examples) for examples in self._sets]

    def reduce(self, results: Sequence[Any]) -> tuple[list[Score], dict[str, VersionId]]:
        """Returns the scores from all ranks' results, and the checkpoints of the earlier stages that were sampled."""
        if self._quality:
            return self._quality.scores(results), results[0].inputs
        by_set = zip(self._sets, zip(*results, strict=True), strict=True)
        return [score for examples, parts in by_set for score in validation.scores(self._context, examples, parts)], {}


Sampling = dict[str, float]


def sweep(
    context: EvalContext, sets: Sequence[str], points: Sequence[Sampling], network: Callable[[str], FeatureNetwork]
) -> Iterator[tuple[int, Sampling, list[Score]]]:
    """Yields scores with their step and settings. The losses do not depend on sampling, so they come only once."""
    stage = context.load(context.spec.name)
    settings = context.settings

    def measured(kind: ScoreKind, sampling: Sampling, **changes: int) -> list[Score]:
        point = replace(context, overrides=sampling, settings=settings.model_copy(update=changes))
        measurement = Measurement(point, kind, sets, network)
        return measurement.reduce([measurement.measure(stage)])[0]

    logger.info(f"Measuring '{context.spec.name}' at step {stage.version.step:,}")
    yield stage.version.step, {}, measured("validation", {}, psnr_images=0)
    for sampling in points:
        scores = []
        if sampling:
            logger.info("  with " + ", ".join(f"{key} {value:g}" for key, value in sampling.items()))
        if context.psnr_images:
            scores = [s for s in measured("validation", sampling, validation_examples=1) if s.name.startswith("psnr")]
        yield stage.version.step, sampling, scores + (measured("quality", sampling) if settings.metrics else [])
