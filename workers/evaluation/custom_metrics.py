"""Computes the scores of a stage's own `validate`."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from schemas.errors import UsageError
from schemas.records.run import digest
from schemas.records.scores import Score
from workers.data.batches import to_device
from workers.data.eval_sets import EvalSet
from workers.evaluation.context import EvalContext, finite
from workers.runtime.keyed_random import derive
from workers.sampling.sample import LoadedStage, inference_batch_size

CustomScores = dict[str, tuple[float, int]]
"""Maps the name of each score of one batch to its sum and its number of terms."""


def validate(context: EvalContext, stage: LoadedStage, examples: EvalSet) -> list[CustomScores]:
    config, count = stage.config, context.settings.validation_examples
    if examples.count < count:  # whole epochs, so that every example counts the same
        count -= count % examples.count
    size = config.micro_batch_size if isinstance(config.micro_batch_size, int) else config.batch_size
    chunks = context.local_chunks(range(count), min(size, inference_batch_size(config.image_size)))
    return [validate_batch(stage, examples.batch(chunk), chunk) for chunk in chunks]


def validate_batch(stage: LoadedStage, batch: Any, positions: range) -> CustomScores:
    with stage.computing(derive("validation", positions.start)):
        scores = stage.stage.validate(stage.model, to_device(batch, stage.device))
    key = f"stages.{stage.config.name}.model"
    if not isinstance(scores, Mapping) or not all(re.fullmatch(r"[^/=]+", str(name)) for name in scores):
        raise UsageError(f"{key}: `validate` should give a dict of scores, with no / or = in their names. Correct it.")
    if name := min(stage.stage.goals.keys() - scores.keys(), default=None):
        raise UsageError(f"{key}: `validate` gave no '{name}', which is among its `goals`. Return it for every batch.")
    values = {str(name): torch.as_tensor(value).detach().cpu().double() for name, value in scores.items()}
    return {
        name: (value.sum().item(), value.numel()) if value.ndim else (value.item() * len(positions), len(positions))
        for name, value in values.items()
    }


def mean_custom_scores(examples: EvalSet, batches: Sequence[CustomScores]) -> list[Score]:
    """Averages the batches' scores with exact sums, so that it does not matter how the ranks divided them."""
    scores = []
    for name in dict.fromkeys(name for batch in batches for name in batch):
        sums, counts = zip(*(batch[name] for batch in batches if name in batch), strict=True)
        value = math.fsum(sums) / sum(counts) if sum(counts) and all(map(math.isfinite, sums)) else math.nan
        basis = digest([examples.identity, len(batches)])
        scores.append(Score(name=name, data=examples.name, value=finite(value), count=sum(counts), basis=basis))
    return scores
