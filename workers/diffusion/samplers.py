"""Samplers, which turn noise into images by calling a network at falling noise levels."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from schemas.config.diffusion import SamplingConfig
from workers.diffusion.noise import GeneratorNoise
from workers.diffusion.objective import Objective, as_levels
from workers.standalone.sampling import Residual, sampling_timesteps, solve

# Maps noisy images and their noise levels to the network's output.
Predict = Callable[[Tensor, Tensor], Tensor]


def sample(
    objective: Objective,
    predict: Predict,
    noise: Tensor,
    residual: Residual,
    settings: SamplingConfig,
    draw: GeneratorNoise,
) -> Tensor:
    """Returns images in [-1, 1], for any objective."""

    def denoise(noisy: Tensor, level: float) -> Tensor:
        levels = torch.full((len(noisy),), level, dtype=torch.float64, device="cpu")
        clean = objective.predicted_images(predict(noisy, levels), noisy, levels)
        return residual.clipped(clean, dynamic=settings.thresholding)

    def new_noise() -> Tensor:
        return draw(noise.shape[1:]).to(noise.device)

    levels = objective.sampling_levels(settings.steps)
    return residual.images(solve(denoise, objective.schedule, levels, settings.sampler, noise, new_noise))


def sample_as_if_pipeline(scheduler: Any, predict: Predict, noise: Tensor, steps: int, draw: GeneratorNoise) -> Tensor:
    """Returns images in [-1, 1], by the diffusers scheduler that the stage's IF pipeline gets."""
    scheduler.set_timesteps(timesteps=sampling_timesteps(steps))
    images = noise
    for timestep in scheduler.timesteps:
        output = predict(images, as_levels([int(timestep)] * len(images)))
        images = scheduler.step(output, timestep, images, generator=draw.generators).prev_sample
    return images.clamp(-1, 1)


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
