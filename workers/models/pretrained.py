"""A backbone: the UNet of a pretrained diffusers pipeline. It also loads the weights of our own exports."""

from pathlib import Path
from typing import Any, cast

import torch
from diffusers import UNet2DConditionModel, UNet2DModel
from diffusers.models.attention_processor import Attention
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.transformers.transformer_2d import Transformer2DModel
from torch import Tensor, nn

from schemas.config.pretrained import Pipeline, PretrainedConfig
from workers.encoders.hub import load_diffusers_model
from workers.models.backbone import Backbone, Condition, network_inputs
from workers.models.unet import without_variance
from workers.standalone.transformer import PixelTransformer

_KEY = "model.pretrained"


class StockUNet(Backbone):
    config: PretrainedConfig

    @property
    def _pipeline(self) -> Pipeline:
        assert self.config.pipeline is not None
        return self.config.pipeline

    def build(self, *, gradient_checkpointing: bool) -> nn.Module:
        unet = _load(UNet2DModel if self._pipeline.family == "unconditional" else UNet2DConditionModel, self._pipeline)
        if gradient_checkpointing:
            unet.enable_gradient_checkpointing()
        return cast(nn.Module, unet)

    def predict(self, model: Any, noisy: Tensor, levels: Tensor, condition: Condition) -> Tensor:
        """The output of DeepFloyd IF has the variance in further channels."""
        inputs, timesteps, labels = network_inputs(noisy, levels, condition)
        if self._pipeline.family == "unconditional":
            return cast(Tensor, model(inputs, timesteps).sample.float())
        text = condition.text
        if text is None:  # an IF pipeline without an encoder, as an uncaptioned run exports it
            text = noisy.new_zeros(len(noisy), 1, model.config.cross_attention_dim)
        labels = None if labels is None else labels.round().long()
        return cast(Tensor, model(inputs, timesteps, text.float(), class_labels=labels).sample.float())

    def repeated_blocks(self, model: nn.Module) -> list[nn.Module]:
        if isinstance(model, ResnetBlock2D | Transformer2DModel | Attention):
            return [model]
        return [block for child in model.children() for block in self.repeated_blocks(child)]


def load_exported_weights(model: nn.Module, pipeline: Pipeline) -> None:
    """Gives a built-in network the weights of one of our own exports. The code in the export's folder is not run."""
    if torch.get_default_device().type == "meta":
        return
    weights = _load(PixelTransformer if isinstance(model, PixelTransformer) else UNet2DConditionModel, pipeline)
    is_if_pipeline = Path(pipeline.network_folder).name == "unet"
    model.load_state_dict(without_variance(weights.state_dict()) if is_if_pipeline else weights.state_dict())


def _load(model_class: Any, pipeline: Pipeline) -> Any:
    if torch.get_default_device().type == "meta":  # only its sizes are wanted
        revision = None if Path(pipeline.source).is_absolute() else pipeline.revision
        config = model_class.load_config(pipeline.source, subfolder=pipeline.network_folder, revision=revision)
        return model_class.from_config(config)
    return load_diffusers_model(model_class, pipeline.source, pipeline.network_folder, pipeline.revision, _KEY)
