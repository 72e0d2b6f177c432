"""The interface of a diffusion objective: how images are noised, and what the network learns to predict.

To add one, subclass `Objective` in a new file here, and name it in `OBJECTIVES` in schemas/config/models.py.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from schemas.config.diffusion import TIMESTEPS, DiffusionConfig
from schemas.config.model_base import ExampleSpec
from workers.runtime.transfer import copy_to
from workers.standalone.sampling import sampling_timesteps


def as_levels(timesteps: Sequence[int]) -> Tensor:
    """Converts timesteps (0 to 999) to noise levels (0 to 1).

    Configs and scores count noise in timesteps, even in keys such as `noise_level` and `redraw_level`.
    """
    return torch.tensor(timesteps, dtype=torch.float64, device="cpu") / TIMESTEPS


class Objective(ABC):
    """Defines `noisy = alpha * images + sigma * noise`, and the target to which the network's output is regressed.

    Images, noise and outputs are `[B, C, H, W]`, and images lie in [-1, 1]. `levels` is a float64 tensor `[B]` on the
    CPU, from 0 (clean) to 1 (pure noise). The three abstract methods are enough for training, validation and sampling.
    """

    has_pipeline: ClassVar[bool] = False
    """Whether workers/standalone/pipeline.py has its formulas, so that a stage can be exported to diffusers."""

    def __init__(self, config: DiffusionConfig, example: ExampleSpec) -> None:
        self.config = config
        self.example = example

    @abstractmethod
    def schedule(self, levels: Tensor) -> tuple[Tensor, Tensor]:
        """Returns alpha and sigma, each `[B]` and on the CPU."""

    @abstractmethod
    def target(self, images: Tensor, noise: Tensor, levels: Tensor) -> Tensor:
        """Returns the output of a perfect network."""

    @abstractmethod
    def predicted_images(self, output: Tensor, noisy: Tensor, levels: Tensor) -> Tensor:
        """Returns the clean images that the network's output implies."""

    def training_levels(self, uniform: Tensor) -> Tensor:
        """Maps numbers that are uniform in [0, 1) to the noise levels to train on."""
        return uniform

    def errors(self, difference: Tensor, levels: Tensor) -> Tensor:
        """Turns the output minus the target into each example's mean squared error, `[B]`, which validation reports."""
        return difference.square().mean(dim=(1, 2, 3))

    def untrained_errors(self, images: Tensor, noise: Tensor, levels: Tensor) -> Tensor:
        """Returns the `errors` that the diagnosis takes for those of a network without any training."""
        return self.errors(self.target(images, noise, levels), levels)

    def weighted(self, errors: Tensor, levels: Tensor) -> Tensor:
        """Turns each example's mean squared error, `[B]`, into its training loss."""
        return errors

    def sampling_levels(self, steps: int) -> list[float]:
        """Returns the noise levels that sampling visits, from high to low."""
        return [timestep / TIMESTEPS for timestep in sampling_timesteps(steps)]

    def alpha_and_sigma(self, levels: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
        """Returns `schedule(levels)` as `[B, 1, 1, 1]`, with the device and type of `like`."""
        alpha, sigma = copy_to(torch.stack(self.schedule(levels)).to(like.dtype), like.device).view(2, -1, 1, 1, 1)
        return alpha, sigma

    def add_noise(self, images: Tensor, noise: Tensor, levels: Tensor) -> Tensor:
        alpha, sigma = self.alpha_and_sigma(levels, images)
        return alpha * images + sigma * noise
