"""The built-in backbone: diffusers' `UNet2DConditionModel`, as DeepFloyd IF uses it."""

from collections.abc import Mapping, Sequence
from typing import Any

import diffusers
import torch
from accelerate import init_empty_weights
from diffusers import UNet2DConditionModel
from torch import Tensor, nn

from schemas.config.stage import TIMESTEPS
from schemas.config.unet import UNetConfig
from schemas.errors import UsageError
from workers.models.backbone import Backbone, Condition
from workers.runtime.keyed_random import derive

# The IF pipelines expect variance channels after the prediction. Our schedulers ignore them.
_OUTPUT_LAYER = ("conv_out.weight", "conv_out.bias")


class UNet(Backbone):
    config: UNetConfig

    def build(self, *, gradient_checkpointing: bool) -> nn.Module:
        unet = UNet2DConditionModel(**self.config.network_arguments(self.example))
        for number, (name, module) in enumerate(list(unet.named_modules())):
            if name.endswith((".conv2", ".to_out.0")) or name == "conv_out":
                # Each residual block starts as the identity, as in DDPM.
                for parameter in module.parameters():
                    nn.init.zeros_(parameter)
            if self.config.dropout and name.endswith(".dropout"):
                unet.set_submodule(name, ExampleDropout(self.config.dropout, number))
        if gradient_checkpointing:
            unet.enable_gradient_checkpointing()
        model: nn.Module = unet.to(memory_format=torch.channels_last)
        return model

    def predict(self, model: Any, noisy: Tensor, levels: Tensor, condition: Condition) -> Tensor:
        def timesteps(levels: Tensor) -> Tensor:
            return (levels * TIMESTEPS).float().to(noisy.device)

        inputs = noisy if condition.image is None else torch.cat([noisy, condition.image], dim=1)
        inputs = inputs.contiguous(memory_format=torch.channels_last)
        text = condition.text
        if text is None:  # the attention blocks then get one constant token
            text = noisy.new_zeros(len(noisy), 1, model.config.cross_attention_dim)
        labels = None if condition.image_levels is None else timesteps(condition.image_levels)
        output: Tensor = model(inputs, timesteps(levels), text.float(), class_labels=labels).sample
        return output.float()

    def seed_dropout(self, model: Any, seeds: Sequence[int]) -> None:
        if self.config.dropout:
            for module in model.modules():
                if isinstance(module, ExampleDropout):
                    module.seeds = seeds

    def pipeline(self, model: Any, text_encoder: tuple[Any, Any] | None, scheduler: Any, noiser: Any) -> Any:
        arguments = self.config.network_arguments(self.example) | {"out_channels": 2 * self.example.channels}
        with init_empty_weights(include_buffers=False):
            unet = UNet2DConditionModel(**arguments)
        weights = {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
        if weights.keys() != unet.state_dict().keys():
            raise UsageError("--format: the stage's `build` changes the UNet, so it has no pipeline. Use safetensors.")
        weights |= {name: torch.cat([weights[name], torch.zeros_like(weights[name])]) for name in _OUTPUT_LAYER}
        unet.load_state_dict(weights, assign=True)
        tokenizer, encoder = text_encoder or (None, None)
        parts = {"tokenizer": tokenizer, "text_encoder": encoder, "unet": unet, "scheduler": scheduler}
        parts |= dict.fromkeys(["safety_checker", "feature_extractor", "watermarker"])
        parts["requires_safety_checker"] = False
        if self.example.low_resolution:
            return diffusers.IFSuperResolutionPipeline(**parts, image_noising_scheduler=noiser)
        return diffusers.IFPipeline(**parts)


def without_variance(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Turns the weights of an exported pipeline's UNet back into those of our own."""
    return {name: tensor[: len(tensor) // 2] if name in _OUTPUT_LAYER else tensor for name, tensor in weights.items()}


class ExampleDropout(nn.Module):
    """Dropout whose mask follows from each example's seed, however the batch is split or recomputed."""

    def __init__(self, rate: float, layer: int) -> None:
        super().__init__()
        self.rate = rate
        self.layer = layer
        self.seeds: Sequence[int] = []

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, hidden: Tensor) -> Tensor:
        if not self.training:
            return hidden
        generator = torch.Generator(hidden.device)
        generators = (generator.manual_seed(derive(seed, self.layer)) for seed in self.seeds)
        draws = [torch.rand(hidden.shape[1:], generator=seeded, device=hidden.device) for seeded in generators]
        return hidden * (torch.stack(draws) >= self.rate) / (1 - self.rate)
