"""Holds the inputs of an evaluation, and divides its examples among the ranks."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from schemas.config.evaluation import EvaluationConfig
from schemas.config.stored_defaults import without_newer_keys
from schemas.jobs import StageSpec
from workers.data.eval_sets import EvalSet
from workers.sampling.sample import TrainedStage, WeightsSource
from workers.store import RunStore


@dataclass(frozen=True)
class EvalContext:
    """The inputs of one rank's part in evaluating a stage."""

    store: RunStore
    spec: StageSpec
    settings: EvaluationConfig
    examples: Callable[[str], EvalSet]
    """Returns the stage's evaluation set of a given name."""
    weights: Mapping[str, WeightsSource]
    """The checkpoints to use for the stage, and for the trained stages before it."""
    device: torch.device
    before_forward: Callable[[], None] = lambda: None
    rank: int = 0
    world_size: int = 1
    overrides: Mapping[str, Any] = field(default_factory=dict)
    """These keys of `sampling` replace those of every stage."""

    @property
    def has_comparable_samples(self) -> bool:
        return self.spec.name not in self.spec.start.without_samples and self.spec.config.has_image_batches

    @property
    def psnr_images(self) -> int:
        return self.settings.psnr_images if self.spec.config.is_upsampler and self.has_comparable_samples else 0

    def load(self, stage: str) -> TrainedStage:
        return TrainedStage(self.store, self.spec.sibling(stage), self.weights[stage], self.before_forward)

    def local_chunks(self, positions: range, size: int) -> list[range]:
        """Returns this rank's chunks. Their boundaries do not depend on the world size, so neither do the scores."""
        chunks = [positions[first : first + size] for first in range(0, len(positions), size)]
        return chunks[self.rank :: self.world_size]

    def sampling(self, stage: str) -> dict[str, Any]:
        """Returns the settings under which scores of samples can be compared."""
        settings = self.spec.sibling(stage).config.sampling.model_dump(mode="json") | dict(self.overrides)
        return without_newer_keys(settings, "stages.sampling.")


def finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
