"""All scores of a stage on request, at one or several sampling settings."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from schemas.evaluation import ScoreKind
from schemas.scores import Score
from workers.evaluation.bench import Bench
from workers.evaluation.features import FeatureNetwork
from workers.evaluation.measurement import Measurement

Sampling = dict[str, float]


def sweep(
    bench: Bench,
    sets: Sequence[str],
    points: Sequence[Sampling],
    network: Callable[[str], FeatureNetwork],
    say: Callable[[str], None],
) -> Iterator[tuple[int, Sampling, list[Score]]]:
    """Yields scores with their step and settings. The losses do not depend on how one samples, and come once."""
    stage, settings = bench.load(bench.stage), bench.settings

    def measured(kind: ScoreKind, sampling: Sampling, **changes: int) -> list[Score]:
        point = replace(bench, overrides=sampling, settings=settings.model_copy(update=changes))
        measurement = Measurement(point, kind, sets, network)
        return measurement.scores([measurement.share(stage)])

    say(f"Measuring '{bench.stage}' at step {stage.version.step:,}")
    yield stage.version.step, {}, measured("validation", {}, psnr_images=0)
    for sampling in points:
        scores = []
        if sampling:
            say("  with " + ", ".join(f"{key} {value:g}" for key, value in sampling.items()))
        if stage.config.upsamples and bench.draws_like_its_data and settings.psnr_images:
            scores = [s for s in measured("validation", sampling, validation_examples=1) if s.name.startswith("psnr")]
        yield stage.version.step, sampling, scores + (measured("quality", sampling) if settings.metrics else [])
