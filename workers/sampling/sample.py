"""Samples images through a run's stages, with one stage on the device at a time."""

import contextlib
import functools
import itertools
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from safetensors import SafetensorError
from torch import Tensor

from schemas.config.shapes import Shape, describe_shape
from schemas.errors import RunError, UsageError
from schemas.jobs import StageSpec
from schemas.records.checkpoints import NeededWeights, Version
from workers.checkpoint.snapshot import Tensors, with_frozen
from workers.data.batches import to_pixels, to_unit_range
from workers.diffusion.noise import Noise
from workers.runtime.devices import autocast, resolve_precision
from workers.runtime.global_rng import HOST, fork_global_rng, seed_global_rng
from workers.runtime.keyed_random import derive
from workers.stages.base import FrozenStage, InitImage, SampleInputs
from workers.stages.build import BuiltStage, WeightsDoNotFit
from workers.stages.frozen_parameters import halve_frozen_layers
from workers.store import RunStore
from workers.store.selection import CheckpointChoice
from workers.weights.load import LazyNeeds, frozen_stage, load_guide, read_needed, read_weights

_MAX_PIXELS_PER_FORWARD = 2**18
_MAX_IMAGES_PER_FORWARD = 32
# A batch passes through all stages before the next begins, so this bounds the memory of any number of images.
_MAX_BATCH_PIXELS, _MAX_BATCH_SIZE = 2**25, 64


class LoadedStage(BuiltStage):
    """A stage with fixed weights, which stay in host memory while it is not in use."""

    def __init__(
        self,
        spec: StageSpec,
        weights: Tensors | None,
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
            halve_frozen_layers(self.stage, self.model, self._precision, device)
            self.model.to(device)
            yield
        finally:
            for hook in hooks:
                hook.remove()
            self.device = HOST
            self.model.to(HOST)
            self._needs.loaded.clear()

    @property
    def _precision(self) -> str:
        return resolve_precision(self.config.precision, self.device) if self.device.type == "cuda" else "fp32"

    def batch_size(self, size: Shape | None = None) -> int:
        """Returns how many images of a size, by default the stage's own, go through the network together."""
        # A latent has far fewer places than its image, but each one costs more.
        pixels = math.prod(size or self.config.shape) // self.config.latent_factor
        return min(max(_MAX_PIXELS_PER_FORWARD // max(pixels, 1), 1), _MAX_IMAGES_PER_FORWARD)

    @contextlib.contextmanager
    def computing(self, seed: int) -> Iterator[None]:
        with fork_global_rng(self.device), autocast(self._precision, self.device), torch.no_grad():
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
        *,
        size: Shape | None = None,
        negative_prompt: str = "",
        init: InitImage | None = None,
        noise: Noise | None = None,
    ) -> Tensor:
        """Returns an image in [-1, 1] for each seed, on the host. `overrides` replace keys of `sampling`."""
        settings = self.config.sampling.model_copy(update=overrides)
        batch_size = self.batch_size(size)
        empty = None if empty_text is None else empty_text.to(self.device)
        if init:
            init = InitImage(
                init.image.to(self.device), init.strength, None if init.mask is None else init.mask.to(self.device)
            )
        extras = (self.device, size, negative_prompt, init, noise)
        parts = []
        for first in range(0, len(seeds), batch_size):
            part = slice(first, first + batch_size)
            embeddings, low = (None if x is None else x[part].to(self.device) for x in (text, low_resolution))
            inputs = SampleInputs(seeds[part], prompts[part], embeddings, empty, low, settings, *extras)
            with self.computing(seeds[first]):
                images = self.stage.sample(self.model, inputs)
            parts.append(self._checked(images, len(seeds[part]), size))
        return torch.cat(parts)

    def _checked(self, images: Any, count: int, size: Shape | None) -> Tensor:
        if not (isinstance(images, Tensor) and images.ndim == 4 and images.shape[:2] in ((count, 1), (count, 3))):
            found = f"the shape {tuple(images.shape)}" if isinstance(images, Tensor) else f"a {type(images).__name__}"
            raise UsageError(
                f"stages.{self.config.name}.model: `sample` gave {found}. "
                f"Return a tensor of ({count}, 1 or 3, height, width): an image for each seed."
            )
        if size and size != self.config.shape and images.shape[2:] != size:
            raise UsageError(
                f"stages.{self.config.name}.model: `sample` cannot draw {describe_shape(size)}. "
                "Make it follow `inputs.size`, or ask for the stage's own size."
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
        else:
            source = source._replace(tensors=with_frozen(store.stage(spec.name), *source))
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


def exported_stage(spec: StageSpec, file: Path | None, step: int) -> LoadedStage:
    """Returns a stage with the weights of an export's file or, without one, those of its `model.pretrained`."""

    def refuse(other: str) -> tuple[NeededWeights, Tensors | None]:
        raise UsageError(f"'{spec.name}' needs '{other}', which only the run has. Give its store instead.")

    try:
        return LoadedStage(spec, Tensors.load(file) if file else None, step, refuse, lambda: None)
    except (SafetensorError, WeightsDoNotFit) as error:
        raise UsageError(f"Cannot load {file}: {error} Export the run again.") from None


@dataclass(frozen=True)
class SampleRequest:
    """Says which images to sample."""

    prompts: Sequence[str]
    """It is `[""]` for a run without text."""
    embeddings: Mapping[str, Tensor]
    """For each stage with text, the first row is the empty or negative prompt's, and one for each prompt follows."""
    per_prompt: int
    seed: int
    overrides: Mapping[str, Any] = field(default_factory=dict)
    """These keys of `sampling` replace those of every stage."""
    prompts_are_labels: bool = False
    """The embeddings were given, so the stages are told of no prompt."""
    negative_prompt: str = ""
    sizes: Mapping[str, Shape] = field(default_factory=dict)
    inits: Mapping[str, InitImage] = field(default_factory=dict)
    """These two are by stage."""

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

    step: int
    images: Tensor
    seeds: list[int]
    prompts: list[str]

    @property
    def shape(self) -> Shape:
        return self.images.shape[2], self.images.shape[3]

    def pictures(self) -> list[Image.Image]:
        return as_pictures(self.images)


def as_pictures(images: Tensor) -> list[Image.Image]:
    return [Image.fromarray(pixels.squeeze(-1).numpy()) for pixels in to_pixels(images)]


def as_input(picture: Image.Image) -> Tensor:
    return to_unit_range(torch.from_numpy(np.array(picture)).reshape(1, picture.height, picture.width, -1))


def sample_in_batches(
    stages: Sequence[LoadedStage],
    request: SampleRequest,
    device: torch.device,
    first_input: Tensor | None = None,
) -> Iterator[dict[str, StageSamples]]:
    """Yields each batch's images by stage. The first stage, if it is an upsampler, enlarges `first_input`."""
    sizes = {stage: request.sizes.get(stage.config.name, stage.config.shape) for stage in stages}
    # A batch is a multiple of every stage's own, since a custom stage's noise may depend on where those begin.
    unit = math.lcm(*(stage.batch_size(size) for stage, size in sizes.items()))
    size = unit * max(min(_MAX_BATCH_PIXELS // max(*map(math.prod, sizes.values()), 1), _MAX_BATCH_SIZE) // unit, 1)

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
    stage: LoadedStage, request: SampleRequest, batch: list[tuple[int, int]], low_resolution: Tensor | None
) -> StageSamples:
    name = stage.config.name
    rows = [row for row, _ in batch]
    prompts = [request.prompts[row - 1] for row in rows]
    # An image's noise follows from its prompt and number, so it is the same whatever else is asked for.
    seeds = [derive(request.seed, name, request.prompts[row - 1], number) for row, number in batch]
    embeddings = request.embeddings.get(name)
    text, empty = (None, None) if embeddings is None else (embeddings[rows], embeddings[:1])
    captions = [""] * len(prompts) if request.prompts_are_labels else prompts
    images = stage.sample(
        seeds,
        captions,
        text,
        empty,
        low_resolution,
        request.overrides,
        size=request.sizes.get(name),
        negative_prompt=request.negative_prompt,
        init=request.inits.get(name),
    )
    return StageSamples(stage.step, images, seeds, prompts)
