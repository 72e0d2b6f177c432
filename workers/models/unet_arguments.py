"""A stage as the arguments of diffusers' `UNet2DConditionModel`, in the form that its IF pipelines use."""

import math
from itertools import compress
from typing import Any

from schemas.config.stage import StageConfig


def unet_arguments(stage: StageConfig, channels: int, text_dim: int | None) -> dict[str, Any]:
    shape = stage.unet
    arguments = {
        "sample_size": stage.image_size,
        "in_channels": channels * (2 if stage.upsamples else 1),
        "out_channels": channels,
        "block_out_channels": shape.dims,
        "layers_per_block": shape.layers,
        "down_block_types": [
            "SimpleCrossAttnDownBlock2D" if attends else "ResnetDownsampleBlock2D" for attends in shape.attention
        ],
        "mid_block_type": "UNetMidBlock2DSimpleCrossAttn",
        "up_block_types": [
            "SimpleCrossAttnUpBlock2D" if attends else "ResnetUpsampleBlock2D" for attends in reversed(shape.attention)
        ],
        "only_cross_attention": not shape.self_attention,
        # One width for all levels: given a list, diffusers hands the up blocks theirs in reverse.
        "attention_head_dim": math.gcd(shape.head_dim, shape.dims[-1], *compress(shape.dims, shape.attention)),
        "cross_attention_dim": min(shape.dims[-1], 1024),
        # At least two channels in a group, or normalising would erase each channel's mean.
        "norm_num_groups": math.gcd(32, *(dim // 2 for dim in shape.dims)),
        "resnet_time_scale_shift": "scale_shift",
        "class_embed_type": "timestep" if stage.upsamples else None,
    }
    if text_dim is not None:
        arguments |= {
            "encoder_hid_dim": text_dim,
            "encoder_hid_dim_type": "text_proj",
            "addition_embed_type": "text",
            "addition_embed_type_num_heads": text_dim // math.gcd(text_dim, 64),
        }
    return arguments
