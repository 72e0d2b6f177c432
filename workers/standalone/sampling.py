"""The arithmetic of sampling, which training runs and exported pipelines share.

Noise levels run from 0 (clean) to 1 (pure noise), and a noisy image is `alpha * image + sigma * noise`.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

TIMESTEPS = 1000
THRESHOLD_QUANTILE, MAX_THRESHOLD = 0.95, 1.5

# The cosine schedule's last timesteps hold almost no signal, and destabilise the solver.
_FIRST, _LAST = 995, 1
_FLOW_SPACING = 1.5


def sampling_timesteps(steps: int) -> list[int]:
    """Returns the timesteps that DDPM's sampling visits, from noise to image and ever closer together.

    The last step jumps to the mean of all likely images, which erases whatever is finer than the noise that was
    left. Evenly spaced, 25 steps would jump from timestep 40, and lose most of the grain that an upsampler adds.
    """
    if steps == 1:
        return [_FIRST]
    curve = (round((_FIRST - _LAST) * (left / (steps - 1)) ** 2) for left in range(steps))
    return [_LAST + max(timestep, left) for left, timestep in enumerate(curve)][::-1]


def flow_levels(steps: int) -> list[float]:
    """Returns the noise levels that a flow's sampling visits. They too come ever closer together."""
    return [(left / steps) ** _FLOW_SPACING for left in range(steps, 0, -1)]


def shifted(levels: Tensor, shift: float) -> Tensor:
    """Returns a flow's sigma. The shift multiplies the ratio of noise to image (Esser et al. 2024, eq. 23)."""
    return shift * levels / (1 + (shift - 1) * levels)


def is_within(level: float, interval: Sequence[int]) -> bool:
    """Tells whether a noise level lies in an interval of timesteps. Pure noise counts as the last timestep."""
    return interval[0] <= min(round(level * TIMESTEPS), TIMESTEPS - 1) <= interval[1]


def enlarge(images: Tensor, size: Sequence[int]) -> Tensor:
    """Resizes an upsampler's input to the size of its output."""
    return functional.interpolate(images, tuple(size), mode="bicubic")


@dataclass(frozen=True)
class Residual:
    """Converts between images and what a model draws, which is `(images - base) / scale`.

    An upsampler whose base is its enlarged input has only the missing detail to learn. The default changes nothing.
    """

    base: Tensor | float = 0
    scale: float = 1
    is_bounded: bool = True
    """It is false for latents, which have no range to keep to."""

    def of(self, images: Tensor) -> Tensor:
        return (images - self.base) / self.scale

    def images(self, residuals: Tensor) -> Tensor:
        return self.base + self.scale * residuals

    def clipped(self, residuals: Tensor, *, dynamic: bool = False) -> Tensor:
        """Brings the images into [-1, 1]. Dynamic thresholding (Saharia et al. 2022) first scales them down."""
        if not self.is_bounded:
            return residuals
        images = self.images(residuals)
        if dynamic:
            threshold = images.flatten(1).abs().quantile(THRESHOLD_QUANTILE, dim=1).clamp(1, MAX_THRESHOLD)
            images = images / threshold.view(-1, 1, 1, 1)
        return self.of(images.clamp(-1, 1))


def solve(
    denoise: Callable[[Tensor, float], Tensor],
    schedule: Callable[[Tensor], tuple[Tensor, Tensor]],
    levels: Sequence[float],
    sampler: str,
    noise: Tensor,
    new_noise: Callable[[], Tensor],
) -> Tensor:
    """Turns `noise` into a sample by DPM-Solver++ (Lu et al. 2022), with one call of `denoise` for each level.

    `denoise` estimates the clean sample, and `schedule` maps levels to alpha and sigma. The samplers `ddim` and `ddpm`
    are the first-order forms of `dpm++` and `dpm++sde`. For a flow, `ddim` is Euler's method.
    """
    alphas, sigmas = (values.tolist() for values in schedule(torch.tensor(levels, dtype=torch.float64, device="cpu")))
    noisy = noise
    clean = denoise(noisy, levels[0])
    slope = None
    for now, following in itertools.pairwise(range(len(levels))):
        alpha, sigma = alphas[following], sigmas[following]
        ratio = alphas[now] / sigmas[now] * sigma / alpha
        step = -math.log(ratio) if ratio else math.inf  # the rise in log(alpha / sigma)
        estimate = clean if slope is None else clean + slope * (step / 2)
        if sampler in ("dpm++sde", "ddpm"):
            kept = sigma / sigmas[now] * ratio * noisy
            noisy = kept + alpha * (1 - ratio**2) * estimate + sigma * math.sqrt(1 - ratio**2) * new_noise()
        else:
            noisy = sigma / sigmas[now] * noisy + alpha * (1 - ratio) * estimate
        before = clean
        clean = denoise(noisy, levels[following])
        if sampler in ("dpm++", "dpm++sde"):
            slope = (clean - before) / step
    return clean
