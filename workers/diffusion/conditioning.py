"""What a network is conditioned on: an upsampler's noised input (Ho et al. 2022), and text with guidance."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from workers.diffusion.objective import Objective, as_levels, gaussian_noise
from workers.diffusion.samplers import Predict
from workers.models.backbone import Condition
from workers.runtime.keyed_random import derive


def enlarge(images: Tensor, size: Sequence[int]) -> Tensor:
    """Resizes an upsampler's input in the way of diffusers' IF pipelines."""
    return functional.interpolate(images, tuple(size), mode="bilinear", align_corners=True)


def random_crops(images: Tensor, size: int | None, seeds: Sequence[int]) -> Tensor:
    """Crops each image at a place that follows from its seed, so that an image and its input are cropped alike."""
    if size is None:
        return images
    crops = []
    for image, seed in zip(images, seeds, strict=True):
        top = derive(seed, "top") % (image.shape[1] - size + 1)
        left = derive(seed, "left") % (image.shape[2] - size + 1)
        crops.append(image[:, top : top + size, left : left + size])
    return torch.stack(crops)


def upsampler_condition(
    objective: Objective,
    text: Tensor | None,
    enlarged: Tensor,
    timesteps: Sequence[int],
    generators: Sequence[torch.Generator],
) -> Condition:
    """Noises the enlarged input, which hides the flaws of the stage that drew it."""
    levels = as_levels(timesteps)
    noise = gaussian_noise(enlarged.shape[1:], generators).to(enlarged.device)
    return Condition(text, objective.add_noise(enlarged, noise, levels), levels)


def with_guidance(
    predict: Callable[[Tensor, Tensor, Condition], Tensor],
    condition: Condition,
    empty_text: Tensor | None,
    weight: float,
) -> Predict:
    """Returns `predict` for this condition, with classifier-free guidance (Ho and Salimans 2022) if there is text."""
    if weight == 1 or condition.text is None or empty_text is None:
        return lambda noisy, levels: predict(noisy, levels, condition)
    text = torch.cat([empty_text.expand_as(condition.text), condition.text])
    both = Condition(
        text, *(None if t is None else torch.cat([t, t]) for t in (condition.image, condition.image_levels))
    )

    def guided(noisy: Tensor, levels: Tensor) -> Tensor:
        unconditional, conditional = predict(torch.cat([noisy, noisy]), torch.cat([levels, levels]), both).chunk(2)
        return unconditional + weight * (conditional - unconditional)

    return guided
