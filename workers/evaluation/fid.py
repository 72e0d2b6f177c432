"""Computes FID and KID of a stage alone, and of the whole cascade that ends with it."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from schemas.config.evaluation import CASCADE_PREFIX
from schemas.errors import StoreError, UsageError
from schemas.records.run import VersionId, digest
from schemas.records.scores import Score
from workers.data.batches import to_pixels
from workers.evaluation.context import EvalContext, finite
from workers.evaluation.features import FeatureNetwork
from workers.runtime.keyed_random import derive
from workers.sampling.sample import TrainedStage

_CHUNK_SIZE = 32
_MAX_BUFFERED_PIXELS = 2**26  # held on the host, while the models take turns on the device
_MAX_BUFFERED_CHUNKS = 32
_MAX_KERNEL_ROWS = 10_000
_KERNEL_BLOCK_ROWS = 1000

Features = dict[int, Tensor]
"""Maps the first position of each chunk to the features of its images."""


@dataclass
class LocalFeatures:
    """The features that one rank has extracted."""

    real: Features
    """It is empty if the store has cached the real images' features."""
    generated: dict[str, Features]
    """The keys are the prefixes of the scores' names."""
    inputs: dict[str, VersionId]


class QualityMeasurement:
    """Extracts features of real and generated images on each rank, and computes the distances from all of them."""

    def __init__(self, context: EvalContext, network: FeatureNetwork) -> None:
        self._context, self._network = context, network
        settings = context.settings
        self._examples = context.examples(settings.reference)
        self._real = range(min(settings.reference_samples or 5 * settings.samples, self._examples.count))
        if len(self._real) < 2:
            raise UsageError(f"evaluation.reference: '{settings.reference}' has only one image. Name a larger set.")
        # Captions and inputs come from other examples than the reference's, as far as the set has any.
        self._generated = range(self._real.stop, self._real.stop + settings.samples)
        self._key = digest([self._examples.source, len(self._real), network.revision])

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
        real = Features()
        earlier = [context.load(name) for name in self._chain[:-1]]  # first, before retention deletes them
        if self._cached_real_features() is None:
            with self._network.on_device(context.device, context.before_forward) as extract:
                for chunk in context.local_chunks(self._real, _CHUNK_SIZE):
                    real[chunk.start] = extract(self._examples.stream.batch(chunk, self._examples.readers).pixels)
        generated = {"": self._sample_features([stage])}
        if earlier:
            generated[CASCADE_PREFIX] = self._sample_features([*earlier, stage])
        return LocalFeatures(real, generated, {other.config.name: other.version.id for other in earlier})

    def _sample_features(self, stages: Sequence[TrainedStage]) -> Features:
        context = self._context
        features = Features()
        empty = self._examples.empty_text()
        chunks = context.local_chunks(self._generated, _CHUNK_SIZE)
        chunk_pixels = _CHUNK_SIZE * stages[-1].config.image_size ** 2
        size = min(max(_MAX_BUFFERED_PIXELS // chunk_pixels, 1), _MAX_BUFFERED_CHUNKS)
        for first in range(0, len(chunks), size):
            batches = [self._examples.batch(chunk) for chunk in chunks[first : first + size]]
            images = [batch.low_resolution if stages[0].config.upsamples else None for batch in batches]
            for stage in stages:
                with stage.on_device(context.device):
                    for index, (batch, low) in enumerate(zip(batches, images, strict=True)):
                        seeds = [derive(seed, stage.config.name) for seed in batch.seeds]
                        images[index] = stage.sample(seeds, batch.captions, batch.text, empty, low, context.overrides)
            with self._network.on_device(context.device, context.before_forward) as extract:
                for batch, samples in zip(batches, images, strict=True):
                    assert samples is not None
                    features[batch.positions.start] = extract(to_pixels(samples))
        return features

    def scores(self, results: Sequence[LocalFeatures]) -> list[Score]:
        context = self._context
        scores = []
        if (real := self._cached_real_features()) is None:
            real = _concatenate([result.real for result in results])
            with contextlib.suppress(StoreError):  # a run that may only be read can still be evaluated
                context.store.prepared.add_features(self._key, safetensors.torch.save({"features": real}))
        for prefix in results[0].generated:
            generated = _concatenate([result.generated[prefix] for result in results])
            count = len(generated)
            sampling = [context.sampling(name) for name in (self._chain if prefix else [context.spec.name])]
            basis = digest([self._examples.identity, len(real), self._network.revision, count, sampling])
            about = {"data": self._examples.name, "network": context.settings.network, "basis": basis}
            for metric in dict.fromkeys(context.settings.metrics):
                value = finite(_DISTANCES[metric](generated, real))
                scores.append(Score(name=prefix + metric, value=value, count=count, reference_count=len(real), **about))
        return scores


def _concatenate(parts: Sequence[Features]) -> Tensor:
    chunks = {first: rows for part in parts for first, rows in part.items()}
    return torch.cat([chunks[first] for first in sorted(chunks)])


def frechet_distance(first: Tensor, second: Tensor) -> float:
    """Returns the Fréchet distance between two sets of features (Heusel et al. 2017, equation 6).

    With covariances AᵀA and BᵀB, the trace of the root of their product is the sum of the singular values of ABᵀ.
    That needs no root of a matrix, which is unstable with fewer images than features.
    """
    first, second = first.double(), second.double()
    a, b = (torch.linalg.qr((x - x.mean(0)) / (len(x) - 1) ** 0.5, mode="r").R for x in (first, second))
    spread = a.square().sum() + b.square().sum() - 2 * torch.linalg.svdvals(a @ b.T).sum()
    return max(float((first.mean(0) - second.mean(0)).square().sum() + spread), 0.0)


def kernel_distance(first: Tensor, second: Tensor) -> float:
    """Returns the unbiased squared MMD with a cubic kernel (Bińkowski et al. 2018), over all pairs and not subsets."""
    x, y = (features[:_MAX_KERNEL_ROWS].double() for features in (first, second))

    def kernel(products: Tensor) -> float:
        return float((products / x.shape[1] + 1).pow(3).sum())

    def total(rows: Tensor, columns: Tensor) -> float:
        return sum(kernel(block @ columns.T) for block in rows.split(_KERNEL_BLOCK_ROWS))

    within = sum((total(z, z) - kernel(z.square().sum(1))) / (len(z) * (len(z) - 1)) for z in (x, y))
    return within - 2 * total(x, y) / (len(x) * len(y))


_DISTANCES = {"fid": frechet_distance, "kid": kernel_distance}
