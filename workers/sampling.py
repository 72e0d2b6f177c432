"""Draws images through a run's stages, with one stage on the device at a time."""

from collections.abc import Callable, Mapping, Sequence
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
from workers.training.snapshot import read_snapshot
from workers.training.trainer import restored_module

_PIXELS_AT_ONCE = 2**18
_MOST_AT_ONCE = 32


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
    """Called before each pass through a UNet. It may raise, to give up."""


@dataclass(frozen=True)
class StageSamples:
    version: Version
    images: Tensor
    """In [-1, 1], prompt after prompt."""

    def pictures(self) -> list[Image.Image]:
        return [Image.fromarray(pixels.squeeze(-1).numpy()) for pixels in to_pixels(self.images)]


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
        samples[name] = _sample_stage(store, start, name, request, device, low_resolution)
    return samples


def _sample_stage(
    store: RunStore,
    start: Start,
    name: str,
    request: SampleRequest,
    device: torch.device,
    low_resolution: Tensor | None,
) -> StageSamples:
    stage, stage_store = DiffusionStage(start, name), store.stage(name)
    _, loaded = stage_store.load(lambda version: read_snapshot(stage_store, version, [version.sampling_blob]))
    if loaded is None:
        raise RunError(f"Stage '{name}' has no whole version to sample from. Train it again.")
    version = loaded.version
    unet = restored_module(stage, loaded.value.pop(version.sampling_blob), device).eval()
    unet.register_forward_pre_hook(lambda *_: request.before_pass())
    settings = stage.config.sampling.model_copy(update=request.overrides)
    precision = resolve_precision(stage.config.precision, device) if device.type == "cuda" else "fp32"

    # An image's noise follows from its prompt and number, so it is the same whatever else is asked for.
    rows, seeds = [], []
    drawn: dict[str, int] = {}
    for row, prompt in enumerate(request.prompts, start=1):
        for _ in range(request.per_prompt):
            drawn[prompt] = drawn.get(prompt, 0) + 1
            rows.append(row)
            seeds.append(derive(request.seed, version.stage, prompt, drawn[prompt]))

    at_once = min(max(_PIXELS_AT_ONCE // stage.config.image_size**2, 1), _MOST_AT_ONCE)
    embeddings, parts = request.embeddings, []
    for first in range(0, len(seeds), at_once):
        part = slice(first, first + at_once)
        text, empty = (None, None) if embeddings is None else (embeddings[rows[part]], embeddings[:1])
        source = None if low_resolution is None else low_resolution[part]
        with autocast(precision, device):
            parts.append(stage.sample(unet, settings, seeds[part], text, empty, source).cpu())
    images = torch.cat(parts)
    if not images.isfinite().all():
        raise RunError(
            f"Stage '{version.stage}' gave non-finite images at step {version.step}. Lower the guidance; "
            "if that does not help, the stage has diverged, and needs a lower `optimizer.lr`."
        )
    return StageSamples(version, images)
