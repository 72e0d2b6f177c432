"""Validates a stage: its loss at fixed noise, the caption gap, an upsampler's PSNR, and a custom stage's scores."""

import itertools
import math
import re
import statistics
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from schemas.config.diffusion import TIMESTEPS
from schemas.errors import UsageError
from schemas.records.run import digest
from schemas.records.scores import NOISE_PREFIX, Score
from workers.data.batches import Batch, to_device
from workers.data.eval_sets import EvalSet
from workers.evaluation.context import EvalContext, finite
from workers.runtime.global_rng import HOST
from workers.runtime.keyed_random import derive
from workers.sampling.sample import LoadedStage

_NOISE_BAND = 200
_MIN_SQUARED_ERROR = 1e-10
_READ_AHEAD = 2

CustomScores = dict[str, tuple[float, int]]
"""Maps the name of each score of one batch to its sum and its number of terms."""


class ExampleLoss(NamedTuple):
    """The losses of one example at one timestep."""

    example: tuple[int, int]
    timestep: int
    loss: float
    untrained: float
    """The loss of an output of zeros, which is how the built-in networks begin."""
    wrong_caption: float | None
    """The loss with another example's caption. It is None if that caption was the same."""


@dataclass
class LocalResults:
    """What one rank has measured on one set."""

    losses: list[ExampleLoss] = field(default_factory=list)
    psnr: list[tuple[float, float, float]] = field(default_factory=list)
    custom: list[CustomScores] = field(default_factory=list)


def measure(context: EvalContext, stage: LoadedStage, examples: EvalSet) -> LocalResults:
    local = LocalResults()
    count = context.settings.validation_examples
    with stage.on_device(context.device):
        denoises = stage.stage.defines("denoising_errors") and stage.config.has_image_batches
        if not denoises or stage.stage.defines("validate"):
            local.custom = validate(context, stage, examples)
        if denoises:
            crop = stage.config.crop_size
            size = stage.batch_size((crop, crop) if crop else None)
            # The order is random, so the next example's caption is a shuffled one.
            longer = [range(chunk.start, chunk.stop + 1) for chunk in context.local_chunks(range(count), size)]
            for batches in _read_ahead(examples, longer):
                for batch, swapped in _with_next_captions(batches):
                    local.losses += _example_losses(stage, examples, batch, swapped, count)
        if all(math.isfinite(row.loss) for row in local.losses):
            images = range(min(context.psnr_images, examples.count))
            for chunk in examples.of_one_shape(context.local_chunks(images, stage.batch_size())):
                local.psnr += _upsampling_psnr(context, stage, examples.batch(chunk), examples.empty_text())
    return local


def _read_ahead(examples: EvalSet, chunks: Sequence[range]) -> Iterator[list[Batch]]:
    """Yields each chunk's batches. If examples are slow to read, the next ones are read while the network runs."""
    if examples.readers is None:
        yield from (list(map(examples.batch, examples.of_one_shape([chunk]))) for chunk in chunks)
        return

    def read(chunk: range) -> list[Batch]:
        return [examples.stream.batch(part, examples.readers) for part in examples.of_one_shape([chunk])]

    with ThreadPoolExecutor(_READ_AHEAD) as threads:
        reads = (threads.submit(read, chunk) for chunk in chunks)
        ahead = deque(itertools.islice(reads, _READ_AHEAD))
        while ahead:
            batches = ahead.popleft().result()
            ahead.extend(itertools.islice(reads, 1))
            yield [batch.encoded(examples.encode).to(HOST) for batch in batches]


def _with_next_captions(batches: list[Batch]) -> Iterator[tuple[Batch, Batch]]:
    """Yields each batch, and a copy with each example's successor's caption. The last example only lends its own."""
    columns: dict[str, Any] = {"captions": [caption for batch in batches for caption in batch.captions]}
    for name in ("text", "caption_mask"):
        if getattr(batches[0], name) is not None:
            columns[name] = torch.cat([getattr(batch, name) for batch in batches])
    first = 1
    for batch in [*batches[:-1], batches[-1].part(slice(-1))]:
        if count := len(batch.seeds):
            yield batch, replace(batch, **{name: values[first : first + count] for name, values in columns.items()})
        first += count


def _example_losses(
    stage: LoadedStage, examples: EvalSet, batch: Batch, others: Batch, count: int
) -> list[ExampleLoss]:
    chunk = batch.positions
    # The tiny addition keeps a quantile that lies on a timestep from being rounded to the one below.
    timesteps = stage.stage.validation_timesteps([(position + 0.5) / count + 1e-12 for position in chunk])

    def errors(batch: Batch) -> tuple[Tensor, Tensor]:
        with stage.computing(batch.seeds[0]):
            return stage.stage.denoising_errors(stage.model, batch.to(stage.device), timesteps)

    losses, untrained = errors(batch)
    wrong: list[float | None] = [None] * len(chunk)
    if batch.text is not None and others.text is not None:
        swapped, _ = errors(others)
        differs = (batch.text != others.text).flatten(1).any(1).tolist()
        wrong = [loss if differ else None for loss, differ in zip(swapped.tolist(), differs, strict=True)]
    columns = (map(examples.stream.locate, chunk), timesteps, losses.tolist(), untrained.tolist(), wrong)
    return [ExampleLoss(*row) for row in zip(*columns, strict=True)]


def psnr(images: Tensor, truth: Tensor) -> list[float]:
    """Returns each image's PSNR in decibels, for images in [-1, 1]."""
    squared = ((images.double() - truth) / 2).square().mean(dim=(1, 2, 3))
    return (-10 * squared.clamp(min=_MIN_SQUARED_ERROR).log10()).tolist()


def _upsampling_psnr(
    context: EvalContext, stage: LoadedStage, batch: Batch, empty: Tensor | None
) -> list[tuple[float, float, float]]:
    """Returns each image's PSNR for one sample, for the mean of two, and for bicubic upsampling.

    Well invented detail still lowers PSNR. It differs between two samples, so their mean has less of it.
    """
    assert batch.low_resolution is not None
    truth, low = batch.images, batch.low_resolution
    seeds = ([derive(seed, number) for seed in batch.seeds] for number in range(2))
    inputs = (batch.captions, batch.text, empty, low, context.overrides)
    first, second = (stage.sample(each, *inputs, size=batch.size) for each in seeds)
    plain = functional.interpolate(low, batch.size, mode="bicubic").clamp(-1, 1)
    return list(zip(*(psnr(images, truth) for images in (first, (first + second) / 2, plain)), strict=True))


def _mean(values: Sequence[float]) -> float:
    """Returns the mean from an exact sum, which is the same in any order."""
    return math.fsum(values) / len(values) if all(map(math.isfinite, values)) else math.nan


def scores(context: EvalContext, examples: EvalSet, results: Sequence[LocalResults]) -> list[Score]:
    rows = [row for local in results for row in local.losses]
    config = context.spec.config
    basis = [examples.identity, len(rows), config.crop_size, config.diffusion.max_noise_level]

    def mean_of(name: str, values: Sequence[float]) -> Score:
        value = finite(_mean(values))
        return Score(name=name, data=examples.name, value=value, count=len(values), basis=digest(basis))

    result = []
    if rows:
        result.append(mean_of("validation_loss", [row.loss for row in rows]))
        result.append(mean_of("untrained_loss", [row.untrained for row in rows]))
    for first in range(0, TIMESTEPS, _NOISE_BAND):
        if band := [row.loss for row in rows if first <= row.timestep < first + _NOISE_BAND]:
            result.append(mean_of(f"{NOISE_PREFIX}{first}-{first + _NOISE_BAND - 1}", band))
    # A score that cannot be computed is null and not absent, so that the best earlier value stays known.
    loss = (result[0].value if rows else None) or math.nan
    if gaps := [(d.example, (d.wrong_caption - d.loss) / loss) for d in rows if d.wrong_caption is not None]:
        gap = mean_of("caption_gap", [share for _, share in gaps])
        result.append(gap.model_copy(update={"error": _standard_error(gaps) if gap.value is not None else None}))
    if count := min(context.psnr_images, examples.count):
        psnrs = [row for local in results for row in local.psnr]
        psnrs += [(math.nan,) * 3] * (count - len(psnrs))
        basis = [examples.identity, count, context.sampling(context.spec.name)]
        means = map(mean_of, ("psnr", "psnr_averaged", "psnr_plain"), zip(*psnrs, strict=True))
        result += [mean.model_copy(update={"data_basis": digest([examples.identity, count])}) for mean in means]
    custom = mean_custom_scores(examples, [chunk for local in results for chunk in local.custom])
    return [score for score in result if all(score.name != other.name for other in custom)] + custom


def _standard_error(values: Sequence[tuple[tuple[int, int], float]]) -> float | None:
    """Returns the standard error over examples, since repeated measurements of one example are not independent."""
    by_example = defaultdict(list)
    for example, value in values:
        by_example[example].append(value)
    means = [_mean(group) for group in by_example.values()]
    return statistics.stdev(means) / math.sqrt(len(means)) if len(means) > 1 else None


def validate(context: EvalContext, stage: LoadedStage, examples: EvalSet) -> list[CustomScores]:
    config, count = stage.config, context.settings.validation_examples
    if examples.count < count:  # whole epochs, so that every example counts the same
        count -= count % examples.count
    size = config.micro_batch_size if isinstance(config.micro_batch_size, int) else config.batch_size
    chunks = context.local_chunks(range(count), min(size, stage.batch_size()))
    return [validate_batch(stage, examples.batch(chunk), chunk) for chunk in examples.of_one_shape(chunks)]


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
