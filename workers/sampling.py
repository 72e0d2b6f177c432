"""Draws images through a run's stages, with one stage on the device at a time."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from schemas.errors import RunError
from schemas.records import Start, Version
from workers.devices import autocast, resolve_precision
from workers.models.diffusion import DiffusionStage, to_pixels, to_unit_range
from workers.randomness import derive
from workers.store import RunStore
from workers.store.choice import WeightChoice
from workers.training.trainer import restored_module
from workers.weights import read_weights

_PIXELS_AT_ONCE = 2**18
_MOST_AT_ONCE = 32
_HOST = torch.device("cpu")


def images_at_once(size: int) -> int:
    return min(max(_PIXELS_AT_ONCE // size**2, 1), _MOST_AT_ONCE)


class TrainedStage:
    """A stage with stored weights. They lie in host memory, except within `on`."""

    def __init__(
        self, store: RunStore, start: Start, name: str, choice: WeightChoice, before_pass: Callable[[], None]
    ) -> None:
        """`before_pass` is called before each pass through the UNet. It may raise, to give up."""
        self.model = DiffusionStage(start, name)
        self.config = self.model.config
        self.version, weights = read_weights(store.stage(name), self.config, choice)
        self.unet = restored_module(self.model, weights, _HOST).eval()
        self.unet.register_forward_pre_hook(lambda *_: before_pass())

    @contextlib.contextmanager
    def on(self, device: torch.device) -> Iterator[None]:
        try:
            self.unet.to(device)
            yield
        finally:
            self.unet.to(_HOST)

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        device = next(self.unet.parameters()).device
        return autocast(resolve_precision(self.config.precision, device) if device.type == "cuda" else "fp32", device)

    def draw(
        self,
        seeds: list[int],
        text: Tensor | None,
        empty_text: Tensor | None,
        low_resolution: Tensor | None,
        overrides: Mapping[str, Any],
    ) -> Tensor:
        """An image in [-1, 1] for each seed, on the host. `overrides` replace keys of `sampling`."""
        settings, at_once = self.config.sampling.model_copy(update=overrides), images_at_once(self.config.image_size)
        parts = []
        for part in (slice(first, first + at_once) for first in range(0, len(seeds), at_once)):
            words, source = (None if whole is None else whole[part] for whole in (text, low_resolution))
            with self.autocast():
                parts.append(self.model.sample(self.unet, settings, seeds[part], words, empty_text, source).cpu())
        images = torch.cat(parts)
        if not images.isfinite().all():
            raise RunError(
                f"Stage '{self.config.name}' gave non-finite images at step {self.version.step}. Lower the guidance; "
                "if that does not help, the stage has diverged, and needs a lower `optimizer.lr`."
            )
        return images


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

    embeddings, at_once, parts = request.embeddings, images_at_once(stage.config.image_size), []
    for part in (slice(first, first + at_once) for first in range(0, len(seeds), at_once)):
        text, empty = (None, None) if embeddings is None else (embeddings[rows[part]], embeddings[:1])
        source = None if low_resolution is None else low_resolution[part]
        parts.append(stage.draw(seeds[part], text, empty, source, request.overrides))
    return StageSamples(stage.version, torch.cat(parts), seeds)
