"""Estimates each stage's `StepCost`: first from its model, and then from the steps that have been timed."""

import itertools
import math
import statistics
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from orchestrator.scheduler.step_cost import StepCost
from schemas.config.run import Cascade
from schemas.config.stage import StageConfig, local_batch_size
from schemas.footprint import Footprint
from schemas.gpus import TRAINING_FLOPS_PER_FORWARD_FLOP
from schemas.records.checkpoints import Version

# These describe a fast GPU on a fast link. A guess that is too hopeful is tried, and so gets corrected.
_SECONDS_PER_FORWARD_FLOP = TRAINING_FLOPS_PER_FORWARD_FLOP / 100e12
_SECONDS_PER_FORWARD_OPERATION = 30e-6  # for launching its kernel, and two more in the backward pass
_LINK_BYTES_PER_SECOND = 100e9
_COMPILED_OPERATIONS_RATIO = 0.5
_SHARDED_TRAFFIC_RATIO = 1.5  # the weights are gathered twice and the gradients scattered once
_FLOPS_PER_PIXEL_OF_AN_UNKNOWN_MODEL = 1e7
_PIXELS_OF_A_STAGE_WITHOUT_IMAGES = 64 * 64

_RECENT_JOBS = 3
_MIN_TIMED_STEPS = 10
# Calibration tries these multiples of the guessed fixed cost and transfer time.
_FACTORS = [2.0**exponent for exponent in range(-4, 7)]
# It departs from the guess by a factor of e only if that removes an error of about 2%, which noise does not.
_DEPARTURE_PENALTY = 0.02**2


class Timing(NamedTuple):
    """The measured time of one step."""

    seconds: float
    local_batch: int
    workers: int
    micro_batch_size: int | None = None
    """It is None if the local batch took one pass."""


class ThroughputEstimator:
    """Calibrates each stage's cost by its timings. A stage without any is scaled by those that have some."""

    def __init__(self, config: Cascade, footprints: Mapping[str, Footprint], gpus_per_node: int | None) -> None:
        """`gpus_per_node` is None off CUDA, where nothing is known of fixed costs and links."""
        self._config = config
        flops = _forward_flops(config.stages, footprints)
        self._guesses = {s.name: _guess(s, flops[s.name], footprints.get(s.name), gpus_per_node) for s in config.stages}
        self._timings: dict[str, dict[tuple[int, int], deque[Timing]]] = {}
        self._calibrated: dict[str, StepCost] = {}

    def is_measured(self, name: str) -> bool:
        return name in self._calibrated

    def record(self, version: Version) -> None:
        steps = version.step - version.from_step
        is_too_short = version.round is None and steps < _MIN_TIMED_STEPS
        if version.kind != "train" or version.train_seconds <= 0 or is_too_short:
            return
        local_batch = version.local_batch_size(self._config.stage(version.stage).batch_size)
        workers = max(len(version.workers), 1)
        self.add(version.stage, Timing(version.train_seconds / steps, local_batch, workers, version.micro_batch_size))

    def add(self, name: str, timing: Timing) -> None:
        by_size = self._timings.setdefault(name, {})
        size = (timing.local_batch, timing.workers)
        by_size[size] = by_size.pop(size, deque(maxlen=_RECENT_JOBS))  # the latest size comes last
        by_size[size].append(timing)
        # Warming up and busy neighbours only ever slow a job, so the fastest at each size counts.
        fastest = [min(recent, key=lambda each: each.seconds) for recent in by_size.values()]
        self._calibrated[name] = calibrate(self._guesses[name], fastest)

    def costs(self, running: Mapping[str, tuple[float, int]] = {}) -> dict[str, StepCost]:
        """Returns every stage's cost. `running` has the seconds of a step and the world size of jobs under way."""
        known = dict(self._calibrated)
        for name, (seconds, workers) in running.items():
            cost = known.get(name, self._guesses[name])
            local_batch = local_batch_size(self._config.stage(name).batch_size, workers)
            known[name] = cost.matching(seconds, local_batch, workers) or _scaled(cost, seconds, local_batch, workers)
        ratios = [cost.example / self._guesses[name].example for name, cost in known.items()]
        ratio = statistics.geometric_mean(ratios) if ratios else 1
        return {name: replace(guess, example=guess.example * ratio) for name, guess in self._guesses.items()} | known


def calibrate(guess: StepCost, timings: Sequence[Timing]) -> StepCost:
    """Returns the cost that matches the last timing exactly, and the others as well as it can while near the guess.

    One timing only sets the work for each example. Timings at other sizes tell the fixed cost and the link's speed.
    """
    *earlier, last = timings
    if last.micro_batch_size and last.micro_batch_size < last.local_batch:
        guess = replace(guess, micro_batch_size=last.micro_batch_size)
    candidates = []
    for fixed, transfer in itertools.product(_FACTORS, repeat=2):
        tried = replace(guess, fixed=guess.fixed * fixed, transfer=guess.transfer * transfer)
        if cost := tried.matching(last.seconds, last.local_batch, last.workers):
            error = sum(math.log(cost.seconds(t.local_batch, t.workers) / t.seconds) ** 2 for t in earlier)
            departure = math.log(fixed) ** 2 + math.log(transfer) ** 2
            candidates.append((error + _DEPARTURE_PENALTY * departure, cost))
    if not candidates:
        return _scaled(guess, last.seconds, last.local_batch, last.workers)
    return min(candidates, key=lambda candidate: candidate[0])[1]


def _scaled(cost: StepCost, seconds: float, local_batch: int, workers: int) -> StepCost:
    ratio = seconds / cost.seconds(local_batch, workers)
    return replace(cost, example=cost.example * ratio, fixed=cost.fixed * ratio, transfer=cost.transfer * ratio)


def _forward_flops(stages: Sequence[StageConfig], footprints: Mapping[str, Footprint]) -> dict[str, float]:
    """Returns each stage's FLOPs. One that was not traced is taken to cost as much for a pixel as the others."""
    pixels = {s.name: (s.crop_size or s.side) ** 2 or _PIXELS_OF_A_STAGE_WITHOUT_IMAGES for s in stages}
    traced = {name: footprint.flops for name, footprint in footprints.items() if footprint.flops}
    rates = [flops / pixels[name] for name, flops in traced.items()]
    rate = statistics.geometric_mean(rates) if rates else _FLOPS_PER_PIXEL_OF_AN_UNKNOWN_MODEL
    return {name: traced.get(name, count * rate) for name, count in pixels.items()}


def _guess(stage: StageConfig, flops: float, footprint: Footprint | None, gpus_per_node: int | None) -> StepCost:
    example = flops * _SECONDS_PER_FORWARD_FLOP
    if footprint is None or gpus_per_node is None:
        return StepCost(example)
    operations = (footprint.operations or 0) * (_COMPILED_OPERATIONS_RATIO if stage.compile else 1)
    traffic = footprint.gradients * (_SHARDED_TRAFFIC_RATIO if stage.shard_model else 1)
    return StepCost(
        example,
        fixed=operations * _SECONDS_PER_FORWARD_OPERATION,
        transfer=traffic / _LINK_BYTES_PER_SECOND,
        gpus_per_node=gpus_per_node,
        micro_batch_size=stage.micro_batch_size if isinstance(stage.micro_batch_size, int) else None,
    )
