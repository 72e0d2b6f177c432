"""A rectified flow (Liu et al. 2022): the model learns the straight way from noise to an image."""

import torch
from torch import Tensor, nn

from orchestrator import Batch, SampleInputs, Stage


class Velocity(nn.Module):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(channels + 1, width, 3, padding=1)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.GroupNorm(4, width), nn.SiLU(), nn.Conv2d(width, width, 3, padding=gap, dilation=gap))
            for gap in (1, 2, 4, 2, 1)
        )
        self.last = nn.Conv2d(width, channels, 3, padding=1)

    def forward(self, images: Tensor, times: Tensor) -> Tensor:
        hidden = self.first(torch.cat([images, times.expand_as(images[:, :1])], dim=1))
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.last(hidden)


class Flow(Stage):
    def __init__(self, width: int = 32) -> None:
        self.width = width

    def build(self) -> nn.Module:
        return Velocity(self.context.cascade.data.channels, self.width)

    def loss(self, model: Velocity, batch: Batch) -> Tensor:
        images = batch.images
        noise, times = torch.randn_like(images), torch.rand_like(images[:, :1, :1, :1])
        velocity = model(noise.lerp(images, times), times)
        return (velocity - (images - noise)).square().mean()

    def sample(self, model: Velocity, inputs: SampleInputs) -> Tensor:
        size, steps = self.context.config.image_size, inputs.settings.steps
        images = torch.randn(len(inputs.seeds), self.context.cascade.data.channels, size, size, device=inputs.device)
        for step in range(steps):
            images = images + model(images, images.new_full((1, 1, 1, 1), step / steps)) / steps
        return images
