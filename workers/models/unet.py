"""A backbone: diffusers' `UNet2DConditionModel`, as DeepFloyd IF uses it."""

from collections.abc import Mapping
from typing import Any

import diffusers
import torch
from accelerate import init_empty_weights
from diffusers import UNet2DConditionModel
from diffusers.models.attention_processor import Attention
from diffusers.models.resnet import ResnetBlock2D
from torch import Tensor, nn

from schemas.config.unet import UNetConfig
from workers.models.backbone import Backbone, Condition, network_inputs, with_weights

# The IF pipelines expect variance channels after the prediction. Our schedulers ignore them.
_OUTPUT_LAYER = ("conv_out.weight", "conv_out.bias")


class UNet(Backbone):
    config: UNetConfig

    def build(self, *, gradient_checkpointing: bool) -> nn.Module:
        unet = UNet2DConditionModel(**self.config.network_arguments(self.example))
        for name, module in unet.named_modules():
            if name.endswith((".conv2", ".to_out.0")) or name == "conv_out":
                # Each residual block starts as the identity, as in DDPM.
                for parameter in module.parameters():
                    nn.init.zeros_(parameter)
            if isinstance(module, ResnetBlock2D):
                module.dropout.p = self.config.dropout
        # DDP all-reduces in the reverse order of the parameters, and diffusers lists the way up before the middle.
        for name in ("up_blocks", "conv_norm_out", "conv_out"):
            unet._modules[name] = unet._modules.pop(name)
        if gradient_checkpointing:
            unet.enable_gradient_checkpointing()
        model: nn.Module = unet.to(memory_format=torch.channels_last)
        return model

    def predict(self, model: Any, noisy: Tensor, levels: Tensor, condition: Condition) -> Tensor:
        inputs, timesteps, labels = network_inputs(noisy, levels, condition)
        text = condition.text
        if text is None:  # the attention blocks then get one constant token
            text = noisy.new_zeros(len(noisy), 1, model.config.cross_attention_dim)
        output: Tensor = model(inputs, timesteps, text.float(), class_labels=labels).sample
        return output.float()

    def repeated_blocks(self, model: nn.Module) -> list[nn.Module]:
        return [module for module in model.modules() if isinstance(module, ResnetBlock2D | Attention)]

    def blank_network(self, **changes: Any) -> Any:
        with init_empty_weights(include_buffers=False):
            return UNet2DConditionModel(**self.config.network_arguments(self.example) | changes)

    def if_pipeline(self, model: Any, text_encoder: tuple[Any, Any] | None, scheduler: Any, noiser: Any) -> Any:
        weights = {
            name: torch.cat([tensor, torch.zeros_like(tensor)]) if name in _OUTPUT_LAYER else tensor
            for name, tensor in model.state_dict().items()
        }
        unet = with_weights(self.blank_network(out_channels=2 * self.example.channels), weights)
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
