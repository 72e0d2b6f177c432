"""A stage as one of diffusers' IF pipelines, and the way back."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from schemas.records.run import Start
from workers.checkpoint.snapshot import Tensors
from workers.models.unet_arguments import unet_arguments
from workers.stages.create import make_stage

# The pipelines expect a variance after the prediction, which the schedulers here ignore.
_OUTPUT = ("conv_out.weight", "conv_out.bias")


def without_variance(weights: Tensors) -> Tensors:
    halves = {name: tensor[: len(tensor) // 2] for name, tensor in weights.tensors.items() if name in _OUTPUT}
    return replace(weights, tensors=weights.tensors | halves)


def save_pipeline(start: Start, name: str, weights: Tensors, text: tuple[Any, Any] | None, folder: Path) -> None:
    """`text` is the tokenizer and the encoder."""
    import diffusers
    from accelerate import init_empty_weights

    from workers.stages.diffusion import DiffusionStage

    stage, channels = make_stage(start, name), start.config.data.channels
    assert isinstance(stage, DiffusionStage)
    arguments = unet_arguments(stage.config, channels, start.encoder.dim if start.encoder else None)
    with init_empty_weights(include_buffers=False):
        unet = diffusers.UNet2DConditionModel(**arguments | {"out_channels": 2 * channels})
    tensors = weights.by_name()
    padded = {key: torch.cat([tensors[key], torch.zeros_like(tensors[key])]) for key in _OUTPUT}
    unet.load_state_dict(tensors | padded, assign=True)

    tokenizer, encoder = text or (None, None)
    parts = {"tokenizer": tokenizer, "text_encoder": encoder, "unet": unet}
    parts |= {"scheduler": stage.scheduler(stage.config.sampling), "requires_safety_checker": False}
    parts |= dict.fromkeys(["safety_checker", "feature_extractor", "watermarker"])
    if stage.config.upsamples:
        pipeline = diffusers.IFSuperResolutionPipeline(**parts, image_noising_scheduler=stage.noiser)
    else:
        pipeline = diffusers.IFPipeline(**parts)
    pipeline.save_pretrained(folder, max_shard_size="1000GB")  # `init_from` reads one file
