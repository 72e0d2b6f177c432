"""Draws images through a run's stages, with one stage on the device at a time."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from schemas.errors import RunError, UsageError
from schemas.records import Needed, Start, Version
from workers.data.batches import to_pixels, to_unit_range
from workers.devices import autocast, resolve_precision
from workers.global_rng import HOST, globals_kept, seed_globals
from workers.models.building import build_model
from workers.models.protocol import Frozen, SampleInputs
from workers.models.stages import make_stage
from workers.needed import NeededOnUse, frozen, read_needed
from workers.randomness import derive
from workers.store import RunStore
from workers.store.choice import WeightChoice
from workers.training.snapshot import Tensors
from workers.weights import read_weights

_PIXELS_AT_ONCE = 2**18
_MOST_AT_ONCE = 32


def images_at_once(size: int) -> int:
    return min(max(_PIXELS_AT_ONCE // max(size, 1) ** 2, 1), _MOST_AT_ONCE)


class LoadedStage:
    """A stage with fixed weights. They lie in host memory, except within `on`."""

    def __init__(
        self,
        start: Start,
        name: str,
        weights: Tensors,
        step: int,
        needed: Callable[[str], tuple[Needed, Tensors | None]],
        before_pass: Callable[[], None],
    ) -> None:
        """`before_pass` is called again and again while the model computes. It may raise, to give up."""
        self.stage, self.step, self.device = make_stage(start, name), step, HOST
        self.config = self.stage.context.config
        self.model = build_model(self.stage, weights, HOST).eval()
        self._before_pass = before_pass

        def load(other: str) -> Frozen:
            record, tensors = needed(other)
            return frozen(start, other, tensors, record.step, self.device)

        self._needs = NeededOnUse(start, name, load)
        self.stage.context.step, self.stage.context.needs = step, self._needs

    @contextlib.contextmanager
    def on(self, device: torch.device) -> Iterator[None]:
        # On every module, as some libraries call `forward` past the outermost hook.
        modules = (module for module in self.model.modules() if not isinstance(module, torch.jit.ScriptModule))
        hooks = [module.register_forward_pre_hook(lambda *_: self._before_pass()) for module in modules]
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
        with globals_kept(self.device), autocast(precision, self.device), torch.no_grad():
            seed_globals(seed, self.device)
            yield

    def draw(
        self,
        seeds: list[int],
        prompts: Sequence[str],
        text: Tensor | None,
        empty_text: Tensor | None,
        low_resolution: Tensor | None,
        overrides: Mapping[str, Any],
    ) -> Tensor:
        """An image in [-1, 1] for each seed, on the host. `overrides` replace keys of `sampling`."""
        settings, at_once = self.config.sampling.model_copy(update=overrides), images_at_once(self.config.image_size)
        empty, parts = None if empty_text is None else empty_text.to(self.device), []
        for part in (slice(first, first + at_once) for first in range(0, len(seeds), at_once)):
            words, source = (None if whole is None else whole[part].to(self.device) for whole in (text, low_resolution))
            with self.computing(seeds[part][0]):
                images = self.stage.sample(
                    self.model, SampleInputs(seeds[part], prompts[part], words, empty, source, settings, self.device)
                )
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


class TrainedStage(LoadedStage):
    """With stored weights, and the stages that it needs as its last job had them."""

    def __init__(
        self, store: RunStore, start: Start, name: str, choice: WeightChoice, before_pass: Callable[[], None]
    ) -> None:
        self.version, weights = read_weights(store.stage(name), start.config.stage(name), choice)
        steps = {other: given.step for other, given in self.version.needs.items()}

        def needed(other: str) -> tuple[Needed, Tensors | None]:
            return read_needed(store, start, name, other, steps.get(other, 0))

        super().__init__(start, name, weights, self.version.step, needed, before_pass)


@dataclass(frozen=True)
class SampleRequest:
    prompts: Sequence[str]
    """`[""]` for a run without text."""
    embeddings: Tensor | None
    """The empty prompt's, and then each prompt's."""
    per_prompt: int
    seed: int
    overrides: Mapping[str, Any] = field(default_factory=dict)
    """Keys of `sampling` that replace every stage's own."""
    before_pass: Callable[[], None] = lambda: None
    weights: Mapping[str, WeightChoice] = field(default_factory=dict)


@dataclass(frozen=True)
class StageSamples:
    version: Version
    images: Tensor
    """In [-1, 1], prompt after prompt."""
    seeds: list[int]

    def pictures(self) -> list[Image.Image]:
        return as_pictures(self.images)


def as_pictures(images: Tensor) -> list[Image.Image]:
    return [Image.fromarray(pixels.squeeze(-1).numpy()) for pixels in to_pixels(images)]


def as_input(picture: Image.Image, copies: int) -> Tensor:
    pixels = torch.from_numpy(np.array(picture)).reshape(1, picture.height, picture.width, -1)
    return to_unit_range(pixels).expand(copies, -1, -1, -1)


def sample_stages(
    store: RunStore,
    start: Start,
    names: Sequence[str],
    request: SampleRequest,
    device: torch.device,
    first_input: Tensor | None = None,
) -> dict[str, StageSamples]:
    """Runs the given stages in order. One whose source is not among them enlarges `first_input`."""
    samples: dict[str, StageSamples] = {}
    for name in names:
        source = start.config.stage(name).upsamples
        low_resolution = samples[source].images if source in samples else first_input if source else None
        stage = TrainedStage(store, start, name, request.weights.get(name, WeightChoice()), request.before_pass)
        with stage.on(device):
            samples[name] = sample_stage(stage, request, low_resolution)
    return samples


def sample_stage(stage: TrainedStage, request: SampleRequest, low_resolution: Tensor | None) -> StageSamples:
    # An image's noise follows from its prompt and number, so it is the same whatever else is asked for.
    rows, seeds = [], []
    drawn: dict[str, int] = {}
    for row, prompt in enumerate(request.prompts, start=1):
        for _ in range(request.per_prompt):
            drawn[prompt] = drawn.get(prompt, 0) + 1
            rows.append(row)
            seeds.append(derive(request.seed, stage.config.name, prompt, drawn[prompt]))

    embeddings, prompts = request.embeddings, [request.prompts[row - 1] for row in rows]
    text, empty = (None, None) if embeddings is None else (embeddings[rows], embeddings[:1])
    return StageSamples(
        stage.version, stage.draw(seeds, prompts, text, empty, low_resolution, request.overrides), seeds
    )
