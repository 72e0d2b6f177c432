"""Defines the config's `evaluation` and `early_stopping` sections, and the names of the metrics."""

from collections.abc import Iterable
from typing import Annotated, Literal, get_args

from pydantic import Field

from schemas.config.fields import Count, Natural, NonNegative, RecordedPath, Section, one_or_many
from schemas.errors import suggest

# Each kind is a job of its own, so that a failure of one loses nothing of the other.
ScoreKind = Literal["validation", "quality"]
QualityMetric = Literal["fid", "kid", "clip_score"]

TRAINING_SET = "train"
INCEPTION = "inception"
CASCADE_PREFIX = "cascade_"
CLIP_SCORE = "clip_score"

# The checkpoints of any stage can be ranked by these scores. A custom stage adds its `goals`.
RANKED: dict[str, ScoreKind] = {
    "validation_loss": "validation",
    "caption_gap": "validation",
    "psnr": "validation",
    **{prefix + name: "quality" for prefix in ("", CASCADE_PREFIX) for name in get_args(QualityMetric)},
}
HIGHER_IS_BETTER = {"caption_gap", "psnr", CLIP_SCORE, CASCADE_PREFIX + CLIP_SCORE}
TRAINING_LOSS = "loss"


def metric_name(metric: str) -> str:
    """Returns the score's name from a metric such as `psnr`, or `psnr/birds` with a validation set."""
    return metric.partition("/")[0]


def kind_of_score(metric: str) -> ScoreKind:
    return RANKED.get(metric_name(metric), "validation")


def unknown_metric(metric: str, also: Iterable[str] = ()) -> str | None:
    known = [*RANKED, *also]
    if metric_name(metric) in known:
        return None
    return f"there is no metric '{metric}'. {suggest(metric_name(metric), known)}"


Metric = Annotated[str, Field(min_length=1)]
Interval = Count | Literal["auto"]


class EvaluationConfig(Section):
    """Says what is measured during training, and how often."""

    every: Interval = "auto"
    """A stage is evaluated once in this many rounds, and always in its last round. `auto` follows from the cost."""
    validation_every: Interval | None = None
    """Replaces `every` for validation, which costs far less than `metrics`."""
    validation_examples: Count = 512
    psnr_images: Natural = 8
    metrics: Annotated[list[QualityMetric], one_or_many] = []
    samples: Annotated[Count, Field(ge=2)] = 2000
    network: RecordedPath = "facebook/dinov2-small"
    reference: str = TRAINING_SET
    reference_samples: Annotated[Count, Field(ge=2)] | None = None

    def intervals(self) -> dict[ScoreKind, Interval]:
        validation: dict[ScoreKind, Interval] = {"validation": self.validation_every or self.every}
        return validation | ({"quality": self.every} if self.metrics else {})


class EarlyStopping(Section):
    """Stops a stage, or the whole run, once a metric no longer improves."""

    metric: Metric = "validation_loss"
    patience: Count = 5
    """It counts evaluations, which may be several rounds apart."""
    min_delta: NonNegative = 0.0
    stops: Literal["stage", "run"] = "stage"
