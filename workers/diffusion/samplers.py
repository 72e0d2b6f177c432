"""Samplers, which turn noise into images by calling a network at falling noise levels."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from schemas.config.stage import SamplingConfig
from workers.diffusion.objective import Objective, as_levels

# Maps noisy images and their noise levels to the network's output.
Predict = Callable[[Tensor, Tensor], Tensor]

# The cosine schedule's last timesteps hold almost no signal, and destabilise the solver.
_FIRST, _LAST = 995, 1


def sampling_timesteps(steps: int) -> list[int]:
    """Returns the timesteps that sampling visits, from noise to image and ever closer together.

    The last step jumps to the mean of all likely images, which erases whatever is finer than the noise that was
    left. Evenly spaced, 25 steps would jump from timestep 40, and lose most of the grain that an upsampler adds.
    """
    if steps == 1:
        return [_FIRST]
    curve = (round((_FIRST - _LAST) * (left / (steps - 1)) ** 2) for left in range(steps))
    return [_LAST + max(timestep, left) for left, timestep in enumerate(curve)][::-1]


def sample(
    objective: Objective,
    predict: Predict,
    noise: Tensor,
    settings: SamplingConfig,
    generators: Sequence[torch.Generator],
) -> Tensor:
    """Returns images in [-1, 1], by the objective's diffusers scheduler if it has one, and otherwise by DDIM."""
    timesteps = sampling_timesteps(settings.steps)
    if (scheduler := objective.scheduler(settings)) is None:
        levels = (as_levels([timestep] * len(noise)) for timestep in timesteps)
        return ddim(objective, predict, torch.zeros_like(noise), noise, levels)
    scheduler.set_timesteps(timesteps=timesteps)
    images = noise
    for timestep in scheduler.timesteps:
        output = predict(images, as_levels([int(timestep)] * len(images)))
        images = scheduler.step(output, timestep, images, generator=generators).prev_sample
    return images.clamp(-1, 1)


def ddim(objective: Objective, predict: Predict, images: Tensor, noise: Tensor, steps: Iterable[Tensor]) -> Tensor:
    """Noises the images to the first step's levels, and denoises them through the others (Song et al. 2021, eq. 12)."""
    for levels in steps:
        alpha, sigma = objective.alpha_and_sigma(levels, images)
        noisy = alpha * images + sigma * noise
        images = objective.predicted_images(predict(noisy, levels), noisy, levels).clamp(-1, 1)
        noise = (noisy - alpha * images) / sigma.clamp(min=1e-8)
    return images
