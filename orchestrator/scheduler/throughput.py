"""Estimates the training time of an example in each stage."""

import statistics
from collections import deque
from collections.abc import Mapping

from schemas.config.run import Cascade
from schemas.records.run import Version

# Only the ratio between the stages matters before any of them has been measured.
_SECONDS_PER_FORWARD_FLOP = 3 / 100e12
_FLOPS_OF_AN_UNKNOWN_MODEL = 1e11
_RECENT_JOBS = 3
_MIN_TIMED_STEPS = 10


class ThroughputEstimator:
    """Times each stage by its recent checkpoints. Until it has any, its forward `flops` an example give a guess."""

    def __init__(self, config: Cascade, flops: Mapping[str, int]) -> None:
        self._config = config
        usual = statistics.geometric_mean(flops.values()) if flops else _FLOPS_OF_AN_UNKNOWN_MODEL
        self._flops = {stage.name: flops.get(stage.name, usual) for stage in config.stages}
        self._measured: dict[str, deque[float]] = {}

    def is_measured(self, name: str) -> bool:
        return name in self._measured

    def record(self, version: Version) -> None:
        steps = version.step - version.from_step
        is_too_short = version.round is None and steps < _MIN_TIMED_STEPS
        if version.kind != "train" or version.train_seconds <= 0 or is_too_short:
            return
        local_batch_size = version.local_batch_size(self._config.stage(version.stage).batch_size)
        recent = self._measured.setdefault(version.stage, deque(maxlen=_RECENT_JOBS))
        recent.append(version.train_seconds / steps / local_batch_size)

    def seconds_per_example(self, name: str) -> float:
        if name in self._measured:
            return min(self._measured[name])  # warming up and busy neighbours only ever slow a job
        rates = [min(recent) / self._flops[other] for other, recent in self._measured.items()]
        return self._flops[name] * (statistics.geometric_mean(rates) if rates else _SECONDS_PER_FORWARD_FLOP)
