"""The size of a stage's UNet and of its activations, found by a pass in which no tensor has any memory."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode

from schemas.config.stage import StageConfig
from schemas.records.run import Encoder, Start
from workers.models.unet import build_unet
from workers.runtime.global_rng import HOST
from workers.stages.create import make_stage
from workers.stages.model import build_model


@dataclass(frozen=True)
class Footprint:
    parameters: int
    activations: int
    """The numbers that one example keeps for the backward pass, with fused attention."""


def count_parameters(start: Start, name: str) -> Footprint:
    """For a model that is not the built-in one, whose activations are not known."""
    model = build_model(make_stage(start, name), None, HOST)
    return Footprint(sum(parameter.numel() for parameter in model.parameters()), activations=0)


def measure(stage: StageConfig, channels: int, encoder: Encoder | None) -> Footprint:
    stage = stage.model_copy(update={"model": stage.unet.model_copy(update={"dropout": 0})})
    size = stage.crop_size or stage.image_size
    with FakeTensorMode():
        unet: Any = build_unet(stage, channels, encoder.dim if encoder else None)
        if stage.gradient_checkpointing:
            unet.enable_gradient_checkpointing()
        text = (encoder.max_tokens, encoder.dim) if encoder else (1, unet.config.cross_attention_dim)
        weights = {id(parameter.untyped_storage()) for parameter in unet.parameters()}
        kept: dict[int, Any] = {}

        def keep(tensor: Tensor) -> Tensor:
            if id(storage := tensor.untyped_storage()) not in weights:
                kept[id(storage)] = storage
            return tensor

        zero = torch.zeros(1, dtype=torch.long)
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            images = torch.zeros(1, unet.config.in_channels, size, size)
            unet(images, zero, torch.zeros(1, *text), class_labels=zero if stage.upsamples else None)
    return Footprint(
        parameters=sum(parameter.numel() for parameter in unet.parameters()),
        activations=sum(storage.nbytes() for storage in kept.values()) // 4,
    )
