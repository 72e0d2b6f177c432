"""Validation: the loss at fixed noise, what the right captions are worth, and an upsampler's PSNR."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from schemas.config.stage import TIMESTEPS
from schemas.records.run import digest
from schemas.records.scores import NOISE_PREFIX, Score
from workers.data.batches import Batch
from workers.data.eval_sets import FixedExamples
from workers.evaluation.context import EvalContext, finite
from workers.evaluation.custom_metrics import OwnScores, own_means, validate
from workers.runtime.keyed_random import derive
from workers.sampling.sample import LoadedStage, images_per_pass

_NOISE_BAND = 200
_MIN_SQUARED_ERROR = 1e-10


class Draw(NamedTuple):
    example: tuple[int, int]
    timestep: int
    loss: float
    untrained: float
    """The loss of an output of zeros, which is how a UNet begins."""
    miscaptioned: float | None
    """None if the other caption was the same."""


@dataclass
class Findings:
    """One worker's, on one set."""

    draws: list[Draw] = field(default_factory=list)
    psnr: list[tuple[float, float, float]] = field(default_factory=list)
    own: list[OwnScores] = field(default_factory=list)


def measure(context: EvalContext, stage: LoadedStage, examples: FixedExamples) -> Findings:
    found, count = Findings(), context.settings.validation_examples
    with stage.on(context.device):
        denoises = stage.stage.defines("denoising_errors") and stage.config.has_image_batches
        if not denoises or stage.stage.defines("validate"):
            found.own = validate(context, stage, examples)
        at_once = images_per_pass(stage.config.crop_size or stage.config.image_size)
        for chunk in context.own_chunks(range(count * denoises), at_once):
            timesteps = [(2 * position + 1) * TIMESTEPS // (2 * count) for position in chunk]
            found.draws += _draws(stage, examples, chunk, timesteps, context.device)
        if (
            stage.config.upsamples
            and context.draws_like_its_data
            and all(math.isfinite(draw.loss) for draw in found.draws)
        ):
            images = range(min(context.settings.psnr_images, examples.count))
            for chunk in context.own_chunks(images, images_per_pass(stage.config.image_size)):
                found.psnr += _enlargements(context, stage, examples.batch(chunk), examples.empty_text())
    return found


def _draws(
    stage: LoadedStage, examples: FixedExamples, chunk: range, timesteps: list[int], device: torch.device
) -> list[Draw]:
    # The order is random, so the next example's caption is a shuffled one.
    longer = examples.batch(range(chunk.start, chunk.stop + 1)).to(device)
    batch, others = longer.part(slice(-1)), longer.part(slice(1, None))

    def errors(batch: Batch) -> tuple[Tensor, Tensor]:
        with stage.computing(batch.seeds[0]):
            return stage.stage.denoising_errors(stage.model, batch, timesteps)

    losses, untrained = errors(batch)
    wrong: list[float | None] = [None] * len(chunk)
    if batch.text is not None and others.text is not None:
        swapped = errors(replace(batch, text=others.text, captions=others.captions))[0]
        differs = (batch.text != others.text).flatten(1).any(1).tolist()
        wrong = [loss if differ else None for loss, differ in zip(swapped.tolist(), differs, strict=True)]
    columns = (map(examples.stream.place, chunk), timesteps, losses.tolist(), untrained.tolist(), wrong)
    return [Draw(*row) for row in zip(*columns, strict=True)]


def psnr(images: Tensor, truth: Tensor) -> list[float]:
    """In decibels, for images in [-1, 1]."""
    squared = ((images.double() - truth) / 2).square().mean(dim=(1, 2, 3))
    return (-10 * squared.clamp(min=_MIN_SQUARED_ERROR).log10()).tolist()


def _enlargements(
    context: EvalContext, stage: LoadedStage, batch: Batch, empty: Tensor | None
) -> list[tuple[float, float, float]]:
    """Detail that is invented well still lowers PSNR. It differs between two samples, so their mean has less of it."""
    assert batch.low_resolution is not None
    truth, low = batch.images, batch.low_resolution
    first, second = (
        stage.draw(
            [derive(seed, number) for seed in batch.seeds], batch.captions, batch.text, empty, low, context.overrides
        )
        for number in range(2)
    )
    plain = functional.interpolate(low, truth.shape[-1], mode="bicubic").clamp(-1, 1)
    return list(zip(*(psnr(images, truth) for images in (first, (first + second) / 2, plain)), strict=True))


def _mean(values: Sequence[float]) -> float:
    """Exact, and so the same in any order."""
    return math.fsum(values) / len(values) if all(map(math.isfinite, values)) else math.nan


def scores(context: EvalContext, examples: FixedExamples, findings: Sequence[Findings]) -> list[Score]:
    draws = [draw for found in findings for draw in found.draws]
    config = context.spec.config
    basis = [examples.identity, len(draws), config.crop_size, config.diffusion.max_noise_level]

    def mean_of(name: str, values: Sequence[float]) -> Score:
        value = finite(_mean(values))
        return Score(name=name, data=examples.name, value=value, count=len(values), basis=digest(basis))

    result = []
    if draws:
        result.append(mean_of("validation_loss", [draw.loss for draw in draws]))
        result.append(mean_of("untrained_loss", [draw.untrained for draw in draws]))
    for first in range(0, TIMESTEPS, _NOISE_BAND):
        if band := [draw.loss for draw in draws if first <= draw.timestep < first + _NOISE_BAND]:
            result.append(mean_of(f"{NOISE_PREFIX}{first}-{first + _NOISE_BAND - 1}", band))
    # A score that cannot be had is null, and not absent, so that the best before it stays known.
    loss = (result[0].value if draws else None) or math.nan
    if gaps := [(d.example, (d.miscaptioned - d.loss) / loss) for d in draws if d.miscaptioned is not None]:
        gap = mean_of("caption_gap", [share for _, share in gaps])
        result.append(gap.model_copy(update={"error": _standard_error(gaps) if gap.value is not None else None}))
    if (
        config.upsamples
        and context.draws_like_its_data
        and (count := min(context.settings.psnr_images, examples.count))
    ):
        rows = [row for found in findings for row in found.psnr]
        rows += [(math.nan,) * 3] * (count - len(rows))
        basis = [examples.identity, count, context.sampling(context.spec.name)]
        result += map(mean_of, ("psnr", "psnr_averaged", "psnr_plain"), zip(*rows, strict=True))
    own = own_means(examples, [chunk for found in findings for chunk in found.own])
    return [score for score in result if all(score.name != other.name for other in own)] + own


def _standard_error(values: Sequence[tuple[tuple[int, int], float]]) -> float | None:
    """Over the examples, since draws of one example are not independent."""
    by_example = defaultdict(list)
    for example, value in values:
        by_example[example].append(value)
    means = [_mean(own) for own in by_example.values()]
    return statistics.stdev(means) / math.sqrt(len(means)) if len(means) > 1 else None
