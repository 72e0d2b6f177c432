"""Computes FID, KID and the CLIP score of a stage alone, and of the whole cascade that ends with it."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, cast

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor
from torch.nn import functional

from schemas.config.evaluation import CASCADE_PREFIX, CLIP_SCORE
from schemas.config.shapes import Shape, scaled
from schemas.errors import StoreError, UsageError
from schemas.jobs import StageSpec
from schemas.records.checkpoints import VersionId
from schemas.records.run import digest
from schemas.records.scores import Score
from workers.data.batches import Batch, to_pixels
from workers.encoders.prompts import encode_prompts
from workers.evaluation.context import EvalContext, finite
from workers.evaluation.distances import DISTANCES
from workers.evaluation.features import FeatureNetwork, text_and_image_network
from workers.runtime.keyed_random import derive
from workers.sampling.sample import TrainedStage

_CHUNK_SIZE = 32
_MAX_BUFFERED_PIXELS = 2**26  # held on the host, while the models take turns on the device
_MAX_BUFFERED_CHUNKS = 32

Features = dict[int, Tensor]
"""Maps the first position of each chunk to the features of its images."""


@dataclass
class LocalFeatures:
    """The features that one rank has extracted."""

    real: Features
    """It is empty if the store has cached the real images' features."""
    inputs: dict[str, VersionId]
    generated: dict[str, Features] = field(default_factory=dict)
    similarities: dict[str, Features] = field(default_factory=dict)
    """How well each sample fits its caption. Here and in `generated`, the keys are prefixes of the scores' names."""


class QualityMeasurement:
    """Extracts features of real and generated images on each rank, and computes the distances from all of them."""

    def __init__(self, context: EvalContext, networks: Callable[[str], FeatureNetwork]) -> None:
        self._context = context
        settings = context.settings
        self._distances = [metric for metric in dict.fromkeys(settings.metrics) if metric in DISTANCES]
        self._network = networks(settings.network) if self._distances else None
        has_clip_score = CLIP_SCORE in settings.metrics and context.spec.encoder
        self._judge = text_and_image_network(settings.network, networks) if has_clip_score else None
        self._examples = context.examples(settings.reference)
        self._real = range(min(settings.reference_samples or 5 * settings.samples, self._examples.count))
        if len(self._real) < 2 and self._network:
            raise UsageError(f"evaluation.reference: '{settings.reference}' has only one image. Name a larger set.")
        # Captions and inputs come from other examples than the reference's, as far as the set has any.
        self._generated = range(self._real.stop, self._real.stop + settings.samples)
        self._key = digest([self._examples.source, len(self._real), self._network and self._network.revision])

    @functools.cached_property
    def _chain(self) -> list[str]:
        """The stages of the cascade that ends with this one, or none unless all of them are trained and can sample."""
        start, name = self._context.spec.start, self._context.spec.name
        chain = [stage.name for stage in start.config.chain(name)]
        can_sample = self._context.weights.keys() - set(start.without_samples)
        return chain if start.config.ends_cascade(name) and can_sample.issuperset(chain) else []

    def _cached_real_features(self) -> Tensor | None:
        stored = self._context.store.prepared.features(self._key)
        try:
            return cast(Tensor, safetensors.torch.load(stored or b"")["features"])
        except SafetensorError:
            return None

    def measure(self, stage: TrainedStage) -> LocalFeatures:
        context = self._context
        earlier = [context.load(name) for name in self._chain[:-1]]  # first, before retention deletes them
        local = LocalFeatures({}, {other.config.name: other.version.id for other in earlier})
        if self._network and self._cached_real_features() is None:
            with self._network.on_device(context.device, context.before_forward) as extract:
                for chunk in self._examples.of_one_shape(context.local_chunks(self._real, _CHUNK_SIZE)):
                    local.real[chunk.start] = extract(self._examples.stream.batch(chunk, self._examples.readers).pixels)
        if self._network or self._judge:
            self._measure_samples([stage], "", local)
            if earlier:
                self._measure_samples([*earlier, stage], CASCADE_PREFIX, local)
        return local

    def _measure_samples(self, stages: Sequence[TrainedStage], prefix: str, local: LocalFeatures) -> None:
        context = self._context
        features, similarities = local.generated.setdefault(prefix, {}), local.similarities.setdefault(prefix, {})
        chunks = context.local_chunks(self._generated, _CHUNK_SIZE)
        chunk_pixels = _CHUNK_SIZE * stages[-1].config.side ** 2
        size = min(max(_MAX_BUFFERED_PIXELS // chunk_pixels, 1), _MAX_BUFFERED_CHUNKS)
        for first in range(0, len(chunks), size):
            batches = list(map(self._examples.batch, self._examples.of_one_shape(chunks[first : first + size])))
            drawn = list(zip(batches, map(to_pixels, self._sample(stages, batches)), strict=True))
            if self._network:
                with self._network.on_device(context.device, context.before_forward) as extract:
                    features |= {batch.positions.start: extract(pixels) for batch, pixels in drawn}
            if self._judge:
                with self._judge.on_device(context.device, context.before_forward) as extract:
                    for batch, pixels in drawn:
                        captions = list(map(self._examples.stream.label, batch.positions))
                        cosines = self._judge.similarities(extract(pixels), captions)
                        similarities[batch.positions.start] = cosines[[bool(caption) for caption in captions]]

    def _sample(self, stages: Sequence[TrainedStage], batches: Sequence[Batch]) -> list[Tensor]:
        """Draws an image for each example, from its caption and, if the first stage is an upsampler, its input."""
        context, last = self._context, stages[-1].config
        images: list[Any] = [batch.low_resolution if stages[0].config.is_upsampler else None for batch in batches]
        for stage in stages:
            config = stage.config
            texts, empty = self._texts(context.spec.sibling(config.name), batches)
            if config.scale and stage is not stages[-1]:  # its real inputs are smaller than those of the last stage
                factor = Fraction(config.shape[0], last.shape[0] * config.scale)
                images = [_reduced(batch.images, scaled(batch.size, factor)) for batch in batches]
            with stage.on_device(context.device):
                for index, (batch, (captions, text)) in enumerate(zip(batches, texts, strict=True)):
                    seeds = [derive(seed, config.name) for seed in batch.seeds]
                    size = scaled(batch.size, Fraction(config.shape[0], last.shape[0]))
                    images[index] = stage.sample(
                        seeds, captions, text, empty, images[index], context.overrides, size=size
                    )
        return images

    def _texts(
        self, spec: StageSpec, batches: Sequence[Batch]
    ) -> tuple[list[tuple[Sequence[str], Tensor | None]], Tensor | None]:
        """Returns each batch's captions and embeddings for a stage, and the embedding of the empty caption."""
        if spec.encoder == self._examples.encoder:
            return [(batch.captions, batch.text) for batch in batches], self._examples.empty_text()
        captions = [list(map(self._examples.stream.label, batch.positions)) for batch in batches]
        if spec.encoder is None:
            return [(each, None) for each in captions], None
        encoded = encode_prompts(spec.encoder, ["", *itertools.chain(*captions)], self._context.device)
        return list(zip(captions, encoded[1:].split(list(map(len, captions))), strict=True)), encoded[:1]

    def _about(self, network: FeatureNetwork, real: int, generated: int, sampling: list[Any]) -> dict[str, Any]:
        """Returns the fields of a score that say what it was measured on."""
        data = [self._examples.identity, real, network.revision, generated]
        bases = {"basis": digest([*data, sampling]), "data_basis": digest(data)}
        return {"data": self._examples.name, "network": network.source, **bases}

    def scores(self, results: Sequence[LocalFeatures]) -> list[Score]:
        context = self._context
        scores = []
        real = self._real_features(results) if self._network else None
        for prefix in results[0].generated:
            sampling = [context.sampling(name) for name in (self._chain if prefix else [context.spec.name])]
            if self._network and real is not None:
                generated = _concatenate([result.generated[prefix] for result in results])
                count = len(generated)
                about = self._about(self._network, len(real), count, sampling)
                for metric in self._distances:
                    value = finite(DISTANCES[metric](generated, real))
                    scores.append(
                        Score(name=prefix + metric, value=value, count=count, reference_count=len(real), **about)
                    )
            if self._judge and (count := len(cosines := _concatenate([each.similarities[prefix] for each in results]))):
                about = self._about(self._judge, len(self._real), count, sampling)
                scores.append(
                    Score(name=prefix + CLIP_SCORE, value=finite(100 * float(cosines.mean())), count=count, **about)
                )
        return scores

    def _real_features(self, results: Sequence[LocalFeatures]) -> Tensor:
        if (real := self._cached_real_features()) is None:
            real = _concatenate([result.real for result in results])
            with contextlib.suppress(StoreError):  # a run that may only be read can still be evaluated
                self._context.store.prepared.add_features(self._key, safetensors.torch.save({"features": real}))
        return real


def _reduced(images: Tensor, size: Shape) -> Tensor:
    return functional.interpolate(images, size, mode="bicubic", antialias=True).clamp(-1, 1)


def _concatenate(parts: Sequence[Features]) -> Tensor:
    chunks = {first: rows for part in parts for first, rows in part.items()}
    return torch.cat([chunks[first] for first in sorted(chunks)])
