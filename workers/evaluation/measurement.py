"""One kind of measurement, in two halves: each worker's share, and the scores that all shares add up to."""

from collections.abc import Callable, Sequence
from typing import Any

from schemas.evaluation import ScoreKind
from schemas.records import VersionId
from schemas.scores import Score
from workers.evaluation import validation
from workers.evaluation.bench import Bench
from workers.evaluation.features import FeatureNetwork
from workers.evaluation.quality import Quality
from workers.sampling import TrainedStage


class Measurement:
    def __init__(
        self, bench: Bench, kind: ScoreKind, sets: Sequence[str], network: Callable[[str], FeatureNetwork]
    ) -> None:
        """`sets` are those to validate on."""
        self._bench = bench
        self._sets = [bench.examples(name) for name in sets if kind == "validation"]
        has_quality = kind == "quality" and bench.draws_like_its_data
        self._quality = Quality(bench, network(bench.settings.network)) if has_quality else None

    def share(self, stage: TrainedStage) -> Any:
        if self._quality:
            return self._quality.measure(stage)
        return [validation.measure(self._bench, stage, examples) for examples in self._sets]

    def scores(self, shares: Sequence[Any]) -> list[Score]:
        if self._quality:
            return self._quality.scores(shares)
        by_set = zip(self._sets, zip(*shares, strict=True), strict=True)
        return [score for examples, found in by_set for score in validation.scores(self._bench, examples, found)]

    def inputs(self, shares: Sequence[Any]) -> dict[str, VersionId]:
        return dict(shares[0].inputs) if self._quality else {}
