"""What a network is conditioned on: an upsampler's noised input (Ho et al. 2022), and text with guidance."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from schemas.config.diffusion import SamplingConfig
from workers.diffusion.noise import Noise
from workers.diffusion.objective import Objective, as_levels
from workers.diffusion.samplers import Predict
from workers.models.backbone import Condition
from workers.runtime.transfer import copy_to
from workers.standalone.sampling import is_within

# Maps noisy images, their noise levels and a condition to a network's output.
Network = Callable[[Tensor, Tensor, Condition], Tensor]


def with_noised_image(
    condition: Condition, objective: Objective, enlarged: Tensor, timesteps: Sequence[int], draw: Noise
) -> Condition:
    """Adds an upsampler's enlarged input, with noise that hides the flaws of the stage that drew it."""
    levels = as_levels(timesteps)
    noise = copy_to(draw(enlarged.shape[1:]), enlarged.device)
    return replace(condition, image=objective.add_noise(enlarged, noise, levels), image_levels=levels)


def with_guidance(
    network: Network, condition: Condition, empty: Condition | None, guide: Network | None, settings: SamplingConfig
) -> Predict:
    """Returns the network's prediction for this condition, guided within an interval (Kynkäänniemi et al. 2024).

    Classifier-free guidance (Ho and Salimans 2022) moves it away from the prediction for the `empty` prompt.
    Autoguidance (Karras et al. 2024) moves it away from that of the `guide`, which is the network early in training.
    """
    both = _joined(empty, condition) if empty and settings.guidance != 1 else None

    def guided(noisy: Tensor, levels: Tensor) -> Tensor:
        if not is_within(float(levels[0]), settings.guidance_interval):
            return network(noisy, levels, condition)
        if both:
            unconditional, conditional = network(torch.cat([noisy, noisy]), torch.cat([levels, levels]), both).chunk(2)
            output = unconditional + settings.guidance * (conditional - unconditional)
        else:
            output = conditional = network(noisy, levels, condition)
        if guide:
            output = output + (settings.autoguidance - 1) * (conditional - guide(noisy, levels, condition))
        channels = noisy.shape[1]
        if output.shape[1] > channels:  # a predicted variance is not guided
            return torch.cat([output[:, :channels], conditional[:, channels:]], dim=1)
        return output

    return guided


def _joined(first: Condition, second: Condition) -> Condition:
    pairs = zip(vars(first).values(), vars(second).values(), strict=True)
    return Condition(*(None if one is None else torch.cat([one, other]) for one, other in pairs))
