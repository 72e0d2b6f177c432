"""Samples images through a run's stages, with one stage on the device at a time."""

import contextlib
import functools
import itertools
import math
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from schemas.errors import RunError, UsageError
from schemas.jobs import StageSpec
from schemas.records.run import NeededWeights, Version
from workers.checkpoint.snapshot import Tensors
from workers.data.batches import to_pixels, to_unit_range
from workers.runtime.devices import autocast, resolve_precision
from workers.runtime.global_rng import HOST, fork_global_rng, seed_global_rng
from workers.runtime.keyed_random import derive
from workers.stages.base import FrozenStage, SampleInputs
from workers.stages.build import BuiltStage
from workers.store import RunStore
from workers.store.selection import CheckpointChoice
from workers.weights.load import LazyNeeds, frozen_stage, load_guide, read_needed, read_weights

_MAX_PIXELS_PER_FORWARD = 2**18
_MAX_IMAGES_PER_FORWARD = 32
# A batch passes through all stages before the next begins, so this bounds the memory of any number of images.
_MAX_BATCH_PIXELS, _MAX_BATCH_SIZE = 2**25, 64


def inference_batch_size(size: int) -> int:
    return min(max(_MAX_PIXELS_PER_FORWARD // max(size, 1) ** 2, 1), _MAX_IMAGES_PER_FORWARD)


class LoadedStage(BuiltStage):
    """A stage with fixed weights, which stay in host memory while it is not in use."""

    def __init__(
        self,
        spec: StageSpec,
        weights: Tensors,
        step: int,
        needed: Callable[[str], tuple[NeededWeights, Tensors | None]],
        before_forward: Callable[[], None],
    ) -> None:
        """`before_forward` is called before every module's forward pass. It may raise to abort the job."""

        this = weakref.proxy(self)  # a reference cycle would keep the model in memory until the next collection

        def load(other: str) -> FrozenStage:
            record, tensors = needed(other)
            return frozen_stage(spec.sibling(other), tensors, record.step, this.device)

        self._needs = LazyNeeds(spec, load)
        super().__init__(spec, weights, step=step, needs=self._needs)
        self.model.eval()
        self.config = spec.config
        self.device = HOST
        self._before_forward = before_forward

    @contextlib.contextmanager
    def on_device(self, device: torch.device) -> Iterator[None]:
        # Every module gets a hook, as some libraries call `forward` directly and so bypass the outermost one.
        modules = (module for module in self.model.modules() if not isinstance(module, torch.jit.ScriptModule))
        hooks = [module.register_forward_pre_hook(lambda *_: self._before_forward()) for module in modules]
        try:
            self.device = device
            self.model.to(device)
            yield
        finally:
            for hook in hooks:
                hook.remove()
            self.device = HOST
            self.model.to(HOST)
            self._needs.loaded.clear()

    @contextlib.contextmanager
    def computing(self, seed: int) -> Iterator[None]:
        precision = resolve_precision(self.config.precision, self.device) if self.device.type == "cuda" else "fp32"
        with fork_global_rng(self.device), autocast(precision, self.device), torch.no_grad():
            seed_global_rng(seed, self.device)
            yield

    def sample(
        self,
        seeds: list[int],
        prompts: Sequence[str],
        text: Tensor | None,
        empty_text: Tensor | None,
        low_resolution: Tensor | None,
        overrides: Mapping[str, Any],
    ) -> Tensor:
        """Returns an image in [-1, 1] for each seed, on the host. `overrides` replace keys of `sampling`."""
        settings = self.config.sampling.model_copy(update=overrides)
        batch_size = inference_batch_size(self.config.image_size)
        empty = None if empty_text is None else empty_text.to(self.device)
        parts = []
        for first in range(0, len(seeds), batch_size):
            part = slice(first, first + batch_size)
            embeddings, low = (None if x is None else x[part].to(self.device) for x in (text, low_resolution))
            inputs = SampleInputs(seeds[part], prompts[part], embeddings, empty, low, settings, self.device)
            with self.computing(seeds[first]):
                images = self.stage.sample(self.model, inputs)
            parts.append(self._checked(images, len(seeds[part])))
        return torch.cat(parts)

    def _checked(self, images: Any, count: int) -> Tensor:
        if not (isinstance(images, Tensor) and images.ndim == 4 and images.shape[:2] in ((count, 1), (count, 3))):
            found = f"the shape {tuple(images.shape)}" if isinstance(images, Tensor) else f"a {type(images).__name__}"
            raise UsageError(
                f"stages.{self.config.name}.model: `sample` gave {found}. "
                f"Return a tensor of ({count}, 1 or 3, height, width): an image for each seed."
            )
        if not images.isfinite().all():
            raise RunError(
                f"Stage '{self.config.name}' gave non-finite images at step {self.step}. Lower the guidance; "
                "if that does not help, the stage has diverged, and needs a lower `optimizer.lr`."
            )
        return images.float().clamp(-1, 1).cpu()


class LoadedWeights(NamedTuple):
    """A checkpoint's weights that are in memory already. The checkpoint may not be committed yet."""

    version: Version
    tensors: Tensors


WeightsSource = CheckpointChoice | LoadedWeights


class TrainedStage(LoadedStage):
    """A stage loaded from a checkpoint. The stages that it needs have the weights that its last job used."""

    def __init__(
        self, store: RunStore, spec: StageSpec, source: WeightsSource, before_forward: Callable[[], None]
    ) -> None:
        if isinstance(source, CheckpointChoice):
            source = LoadedWeights(*read_weights(store.stage(spec.name), spec.config, source))
        self.version, weights = source
        steps = {other: given.step for other, given in self.version.needs.items()}

        def needed(other: str) -> tuple[NeededWeights, Tensors | None]:
            return read_needed(store, spec, other, steps.get(other, 0))

        super().__init__(spec, weights, self.version.step, needed, before_forward)
        this = weakref.proxy(self)
        self._load_guide = functools.cache(functools.partial(load_guide, store, spec, self.version.step))
        self._guide: Any = None
        self.context.guide = lambda: this._guide_on_device()

    def _guide_on_device(self) -> Any:
        self._guide = self._load_guide()
        return None if self._guide is None else self._guide.to(self.device)

    @contextlib.contextmanager
    def on_device(self, device: torch.device) -> Iterator[None]:
        try:
            with super().on_device(device):
                yield
        finally:
            if self._guide is not None:
                self._guide.to(HOST)


@dataclass(frozen=True)
class SampleRequest:
    """Says which images to sample, and from which checkpoints."""

    prompts: Sequence[str]
    """It is `[""]` for a run without text."""
    embeddings: Tensor | None
    """The first row is the empty prompt's embedding, and a row for each prompt follows."""
    per_prompt: int
    seed: int
    overrides: Mapping[str, Any] = field(default_factory=dict)
    """These keys of `sampling` replace those of every stage."""
    weights: Mapping[str, CheckpointChoice] = field(default_factory=dict)
    prompts_are_labels: bool = False
    """The embeddings were given, so the stages are told of no prompt."""

    def images(self) -> Iterator[tuple[int, int]]:
        """Yields each image's row in `embeddings`, and its number among the images of its prompt, counted from 1."""
        counts = Counter[str]()
        for row, prompt in enumerate(self.prompts, start=1):
            for _ in range(self.per_prompt):
                counts[prompt] += 1
                yield row, counts[prompt]


@dataclass(frozen=True)
class StageSamples:
    """The images from one stage, as `[B, C, H, W]` in [-1, 1] and ordered by prompt."""

    version: Version
    images: Tensor
    seeds: list[int]
    prompts: list[str]

    def pictures(self) -> list[Image.Image]:
        return as_pictures(self.images)


def as_pictures(images: Tensor) -> list[Image.Image]:
    return [Image.fromarray(pixels.squeeze(-1).numpy()) for pixels in to_pixels(images)]


def as_input(picture: Image.Image) -> Tensor:
    return to_unit_range(torch.from_numpy(np.array(picture)).reshape(1, picture.height, picture.width, -1))


def sample_in_batches(
    store: RunStore,
    specs: Sequence[StageSpec],
    request: SampleRequest,
    device: torch.device,
    first_input: Tensor | None = None,
) -> Iterator[dict[str, StageSamples]]:
    """Yields each batch's images by stage. The first stage, if it is an upsampler, enlarges `first_input`."""
    choices = defaultdict(CheckpointChoice, request.weights)
    stages = [TrainedStage(store, spec, choices[spec.name], lambda: None) for spec in specs]
    sizes = [stage.config.image_size for stage in stages]
    # A batch is a multiple of every stage's own, since a custom stage's noise may depend on where those begin.
    unit = math.lcm(*map(inference_batch_size, sizes))
    size = unit * max(min(_MAX_BATCH_PIXELS // max(*sizes, 1) ** 2, _MAX_BATCH_SIZE) // unit, 1)

    wanted = request.images()
    while batch := list(itertools.islice(wanted, size)):
        images = None if first_input is None else first_input.expand(len(batch), -1, -1, -1)
        samples = {}
        for stage in stages:
            with stage.on_device(device):
                samples[stage.config.name] = sample_stage(stage, request, batch, images)
            images = samples[stage.config.name].images
        yield samples


def sample_stage(
    stage: TrainedStage, request: SampleRequest, batch: list[tuple[int, int]], low_resolution: Tensor | None
) -> StageSamples:
    rows = [row for row, _ in batch]
    prompts = [request.prompts[row - 1] for row in rows]
    # An image's noise follows from its prompt and number, so it is the same whatever else is asked for.
    seeds = [derive(request.seed, stage.config.name, request.prompts[row - 1], number) for row, number in batch]
    embeddings = request.embeddings
    text, empty = (None, None) if embeddings is None else (embeddings[rows], embeddings[:1])
    captions = [""] * len(prompts) if request.prompts_are_labels else prompts
    images = stage.sample(seeds, captions, text, empty, low_resolution, request.overrides)
    return StageSamples(stage.version, images, seeds, prompts)
