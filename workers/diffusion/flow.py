"""Flow matching (Lipman et al. 2023, Liu et al. 2023): images and noise are mixed along a straight line."""

import torch
from torch import Tensor

from workers.diffusion.objective import Objective
from workers.standalone.sampling import flow_levels, shifted

# A logit-normal density has almost no draws at its ends, where sampling begins and finishes.
_UNIFORM_SHARE = 0.1
# Li and He 2025 have 0.05, with which the nearly clean images take most of the gradient.
_MIN_SIGMA = 0.25


class Flow(Objective):
    """The network predicts the velocity, `noise - images`, or the images. Either way, the loss is the velocity's.

    An error in the images counts `1 / sigma` times in the velocity. That factor is capped, as in min-SNR weighting.
    """

    has_pipeline = True

    def training_levels(self, uniform: Tensor) -> Tensor:
        if self.config.density == "uniform":
            return uniform
        rest = (uniform - _UNIFORM_SHARE).clamp(min=0) / (1 - _UNIFORM_SHARE)
        return torch.where(uniform < _UNIFORM_SHARE, uniform / _UNIFORM_SHARE, torch.special.ndtri(rest).sigmoid())

    def sampling_levels(self, steps: int) -> list[float]:
        return flow_levels(steps)

    def schedule(self, levels: Tensor) -> tuple[Tensor, Tensor]:
        sigma = shifted(levels, self.config.shift)
        return 1 - sigma, sigma

    def target(self, images: Tensor, noise: Tensor, levels: Tensor) -> Tensor:
        return images if self.config.prediction == "x" else noise - images

    def predicted_images(self, output: Tensor, noisy: Tensor, levels: Tensor) -> Tensor:
        if self.config.prediction == "x":
            return output
        _, sigma = self.alpha_and_sigma(levels, noisy)
        return noisy - sigma * output

    def errors(self, difference: Tensor, levels: Tensor) -> Tensor:
        if self.config.prediction == "x":
            _, sigma = self.alpha_and_sigma(levels, difference)
            difference = difference / sigma.clamp(min=_MIN_SIGMA)
        return super().errors(difference, levels)

    def untrained_errors(self, images: Tensor, noise: Tensor, levels: Tensor) -> Tensor:
        """An image of zeros is nearly right for a smooth picture's residual. A velocity of zeros never is."""
        without_velocity = super().errors(noise - images, levels)
        return torch.maximum(super().untrained_errors(images, noise, levels), without_velocity)
