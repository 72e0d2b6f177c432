"""Builds and initialises a stage's UNet."""

import torch
from diffusers import UNet2DConditionModel
from torch import Tensor, nn

from schemas.config.stage import StageConfig
from workers.models.unet_arguments import unet_arguments
from workers.runtime.keyed_random import derive


def build_unet(stage: StageConfig, channels: int, text_dim: int | None) -> nn.Module:
    unet: nn.Module = UNet2DConditionModel(**unet_arguments(stage, channels, text_dim))
    for number, (name, module) in enumerate(list(unet.named_modules())):
        if name.endswith((".conv2", ".to_out.0")) or name == "conv_out":
            # Each residual branch starts as the identity, as in DDPM.
            for parameter in module.parameters():
                nn.init.zeros_(parameter)
        if stage.unet.dropout and name.endswith(".dropout"):
            unet.set_submodule(name, ExampleDropout(stage.unet.dropout, number))
    return unet


class ExampleDropout(nn.Module):
    """Dropout whose mask follows from each example's seed, however the batch is split or recomputed."""

    def __init__(self, rate: float, layer: int) -> None:
        super().__init__()
        self.rate = rate
        self.layer = layer
        self.seeds: list[int] = []

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, hidden: Tensor) -> Tensor:
        if not self.training:
            return hidden
        generator = torch.Generator(hidden.device)
        draws = [
            torch.rand(
                hidden.shape[1:],
                generator=generator.manual_seed(derive(seed, self.layer)),
                device=hidden.device,
            )
            for seed in self.seeds
        ]
        return hidden * (torch.stack(draws) >= self.rate) / (1 - self.rate)
