"""Enlarges a picture of any size tile by tile.

Tiles overlap, get the same noise where they do, and fade into each other. They are blended in 8 bits as they are
drawn, first into their row and then into the result, so nothing but the picture itself grows with their number.
"""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from schemas.config.shapes import scaled
from workers.data.batches import to_unit_range
from workers.data.pixels import as_pixels
from workers.diffusion.noise import TileNoise
from workers.runtime.global_rng import HOST
from workers.runtime.keyed_random import derive
from workers.sampling.sample import LoadedStage, as_pictures

_OVERLAP = 1 / 4
# A stage that trained on whole pictures draws their frames and outlines into this many pixels at a tile's border.
_BORDER = 4


def upscale_in_tiles(
    stage: LoadedStage,
    picture: Image.Image,
    prompt: str,
    embeddings: Tensor | None,
    seed: int,
    overrides: Mapping[str, Any],
    progress: Callable[[int, int], None],
) -> Image.Image:
    """Returns the picture enlarged by the stage's factor. `embeddings` are the empty prompt's, and then `prompt`'s."""
    config, cascade = stage.config, stage.context.cascade
    factor = cascade.scale_of(config.name)
    input_shape = cascade.input_shape(config.name)
    assert input_shape is not None
    unit = cascade.size_multiple([config], input_shape)
    pixels = np.pad(as_pixels(picture), ((0, -picture.height % unit), (0, -picture.width % unit), (0, 0)), mode="edge")

    # A tile is as large as what the stage was trained on, but leaves room for an overlap.
    side = max(round((config.crop_size or config.side) / factor / unit), 2) * unit
    border = 0 if config.crop_size else _BORDER
    overlap = min(math.ceil((side * _OVERLAP + 2 * border / factor) / unit), side // unit // 2) * unit
    tile = (min(side, pixels.shape[0]), min(side, pixels.shape[1]))
    tops, lefts = ([*range(0, whole - side, side - overlap), max(whole - side, 0)] for whole in pixels.shape[:2])
    size = scaled(tile, factor)
    seed = derive(seed, config.name, "tiles")

    result = Image.new(picture.mode, scaled(picture.size, factor))
    row = Image.new(picture.mode, (result.width, size[0]))
    shared = round(overlap * factor)
    border = min(border, shared // 4)
    fade = range(border, shared - border)
    corners = itertools.product(tops, lefts)
    done = 0
    while batch := list(itertools.islice(corners, stage.batch_size(size))):
        low = np.stack([pixels[top : top + tile[0], left : left + tile[1]] for top, left in batch])
        places = [scaled(corner, factor) for corner in batch]
        images = stage.sample(
            [derive(seed, *corner) for corner in batch],
            [prompt] * len(batch),
            None if embeddings is None else embeddings[-1:].expand(len(batch), -1, -1),
            None if embeddings is None else embeddings[:1],
            to_unit_range(torch.from_numpy(low)),
            overrides,
            size=size,
            noise=TileNoise(seed, places, size[0], HOST),
        )
        for corner, (top, left), drawn in zip(batch, places, as_pictures(images), strict=True):
            row.paste(drawn, (left, 0), _fade_in(drawn.size, fade, axis=1) if left else None)
            if corner[1] == lefts[-1]:
                result.paste(row, (0, top), _fade_in(row.size, fade, axis=0) if top else None)
        done += len(batch)
        progress(done, len(tops) * len(lefts))
    return result


def _fade_in(size: tuple[int, int], fade: range, axis: int) -> Image.Image:
    """Returns an opacity for an image of this width and height, which rises over the rows or columns in `fade`."""
    shares = np.clip((np.arange(size[1 - axis]) + 0.5 - fade.start) / len(fade), 0, 1)
    # A tile is least right at its border, so the curve is flat at both ends.
    opacity = (255 * np.sin(shares * np.pi / 2) ** 2).round().astype(np.uint8)
    return Image.fromarray(np.expand_dims(opacity, 1 - axis)).resize(size, Image.Resampling.NEAREST)
