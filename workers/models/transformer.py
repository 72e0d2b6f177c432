"""The default backbone: a transformer on patches of pixels."""

from typing import Any, cast

from accelerate import init_empty_weights
from torch import Tensor, nn

from schemas.config.transformer import TransformerConfig
from workers.models.backbone import Backbone, Condition, network_inputs
from workers.standalone.transformer import Block, PixelTransformer


class Transformer(Backbone):
    config: TransformerConfig

    def build(self, *, gradient_checkpointing: bool) -> nn.Module:
        model: Any = PixelTransformer(**self.config.network_arguments(self.example), dropout=self.config.dropout)
        if gradient_checkpointing:
            model.enable_gradient_checkpointing()
        return cast(nn.Module, model)

    def predict(self, model: Any, noisy: Tensor, levels: Tensor, condition: Condition) -> Tensor:
        inputs, timesteps, labels = network_inputs(noisy, levels, condition)
        text = None if condition.text is None else condition.text.float()
        output: Tensor = model(inputs, timesteps, text, labels, condition.text_mask).sample
        return output.float()

    def repeated_blocks(self, model: nn.Module) -> list[nn.Module]:
        return [module for module in model.modules() if isinstance(module, Block)]

    def blank_network(self) -> Any:
        with init_empty_weights():
            return PixelTransformer(**self.config.network_arguments(self.example))
