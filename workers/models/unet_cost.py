"""The arithmetic in one pass through a stage's UNet, estimated from its shape alone. Needs no torch."""

from schemas.config.stage import StageConfig
from workers.models.unet_arguments import unet_arguments

_LARGEST_ATTENTION_PX = 64


def forward_flops(stage: StageConfig, text_tokens: int) -> float:
    """For one training example."""
    shape, size = stage.unet, stage.crop_size or stage.image_size
    layers = shape.layers if isinstance(shape.layers, list) else [shape.layers] * len(shape.dims)

    def residual(inputs: int, dim: int, pixels: float) -> float:
        return 2 * pixels * dim * (9 * inputs + 9 * dim + inputs * (inputs != dim))

    def attention(dim: int, pixels: float) -> float:
        projections, keys = (4, text_tokens + pixels) if shape.self_attention else (2, text_tokens)
        return 2 * pixels * dim * (projections * dim + 2 * keys) + 4 * text_tokens * min(shape.dims[-1], 1024) * dim

    total, bottom = 0.0, len(shape.dims) - 1
    for level, (dim, blocks, attends) in enumerate(zip(shape.dims, layers, shape.attention, strict=True)):
        pixels = (size >> level) ** 2
        above, below = shape.dims[max(level - 1, 0)], shape.dims[min(level + 1, bottom)]
        down = [above, *[dim] * (blocks - 1)]
        up = [below + dim, *[2 * dim] * (blocks - 1), dim + above]
        total += sum(residual(inputs, dim, pixels) + attends * attention(dim, pixels) for inputs in down + up)
        total += residual(dim, dim, pixels * 4) if level else 0  # on the way up
        if level < bottom:
            total += residual(dim, dim, pixels / 4)
        else:
            total += 2 * residual(dim, dim, pixels) + attention(dim, pixels)
    return total


def attention_warning(stage: StageConfig) -> str | None:
    """Self-attention compares every pixel with every other, also when a stage that trains on crops samples."""
    if not stage.is_built_in:
        return None
    shape = stage.unet
    level = next((level for level, attends in enumerate(shape.attention) if attends), len(shape.dims) - 1)
    if not shape.self_attention or (size := stage.image_size >> level) <= _LARGEST_ATTENTION_PX:
        return None
    heads = shape.dims[level] // unet_arguments(stage, 3, None)["attention_head_dim"]
    remedy = "Turn it off there in `model.attention`" if shape.attention[level] else "Add levels to `model.dims`"
    return (
        f"Stage '{stage.name}' has self-attention at {size} px: {2 * heads * size**4 / 1e9:,.1f} GB of scores for one "
        f"image in one layer. That cannot fit without a fused kernel, and is very slow with one. {remedy}, "
        "or set `model.self_attention: false`."
    )
