"""Samplers, which turn noise into images by calling a network at falling noise levels."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from schemas.config.diffusion import TIMESTEPS, SamplingConfig
from workers.diffusion.noise import Noise
from workers.diffusion.objective import Objective
from workers.diffusion.stock import LEARNED_VARIANCES
from workers.standalone.sampling import Residual, solve

# Maps noisy images and their noise levels to the network's output.
Predict = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Edit:
    """Images to start from, which are noised only in part (Meng et al. 2022)."""

    images: Tensor
    strength: float
    """How far they are noised, from above 0 to 1."""
    mask: Tensor | None = None
    """`[B, 1, H, W]`, with 1 where the images are drawn anew, and 0 where they stay."""

    def keep(self, drawn: Tensor, known: Tensor) -> Tensor:
        return drawn if self.mask is None else known.lerp(drawn, self.mask)


def sample(
    objective: Objective,
    predict: Predict,
    noise: Tensor,
    residual: Residual,
    settings: SamplingConfig,
    draw: Noise,
    edit: Edit | None = None,
) -> Tensor:
    """Returns images or latents, for any objective."""

    def as_tensor(level: float) -> Tensor:
        return torch.full((len(noise),), level, dtype=torch.float64, device="cpu")

    def denoise(noisy: Tensor, level: float) -> Tensor:
        clean = objective.predicted_images(predict(noisy, as_tensor(level)), noisy, as_tensor(level))
        clean = residual.clipped(clean, dynamic=settings.thresholding)
        return edit.keep(clean, residual.of(edit.images)) if edit else clean

    def new_noise() -> Tensor:
        return draw(noise.shape[1:]).to(noise.device)

    levels = objective.sampling_levels(settings.steps)
    start = noise
    if edit and edit.strength < levels[0]:
        levels = [edit.strength, *(level for level in levels if level < edit.strength - 1 / TIMESTEPS)]
        start = objective.add_noise(residual.of(edit.images), noise, as_tensor(edit.strength))
    return residual.images(solve(denoise, objective.schedule, levels, settings.sampler, start, new_noise))


def sample_by_scheduler(
    scheduler: Any, predict: Predict, noise: Tensor, generators: Sequence[torch.Generator], edit: Edit | None = None
) -> Tensor:
    """Returns images or latents, as diffusers' pipelines do. The scheduler's timesteps must have been set."""
    timesteps = scheduler.timesteps
    options = {"generator": generators} if "generator" in inspect.signature(scheduler.step).parameters else {}
    uses_variance = scheduler.config.get("variance_type") in LEARNED_VARIANCES

    def noised(images: Tensor, step: int) -> Tensor:
        return scheduler.add_noise(images, noise, timesteps[step : step + 1]) if step < len(timesteps) else images

    first = 0
    images: Tensor = noise * scheduler.init_noise_sigma
    if edit and edit.strength < 1:
        above = int((timesteps[:-1] > edit.strength * TIMESTEPS).sum())
        first = above - above % scheduler.order
        if hasattr(scheduler, "set_begin_index"):
            scheduler.set_begin_index(first)
        images = noised(edit.images, first)
    for step, timestep in enumerate(timesteps[first:], start=first):
        levels = torch.full((len(images),), float(timestep) / TIMESTEPS, dtype=torch.float64, device="cpu")
        output = predict(scheduler.scale_model_input(images, timestep), levels)
        output = output if uses_variance else output[:, : images.shape[1]]
        images = scheduler.step(output, timestep, images, **options).prev_sample
        if edit and edit.mask is not None:
            images = edit.keep(images, noised(edit.images, step + 1))
    return images


def redraw(
    objective: Objective, predict: Predict, images: Tensor, noise: Tensor, residual: Residual, steps: Iterable[Tensor]
) -> Tensor:
    """Noises each image to its first level, and denoises it through the others by DDIM (Song et al. 2021, eq. 12)."""
    clean = residual.of(images)
    for levels in steps:
        alpha, sigma = objective.alpha_and_sigma(levels, clean)
        noisy = alpha * clean + sigma * noise
        clean = residual.clipped(objective.predicted_images(predict(noisy, levels), noisy, levels))
        noise = (noisy - alpha * clean) / sigma.clamp(min=1e-8)
    return residual.images(clean)
