"""Enlarges a picture of any size tile by tile.

Tiles overlap, get the same noise where they do, and fade into each other. Each batch of tiles is blended into the 8-bit
result at once, so nothing but that result grows with the picture.
"""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from schemas.config.shapes import Shape, scaled
from workers.data.batches import to_unit_range
from workers.data.pixels import as_pixels
from workers.diffusion.noise import TileNoise
from workers.runtime.global_rng import HOST
from workers.runtime.keyed_random import derive
from workers.sampling.sample import LoadedStage, as_pictures

_OVERLAP = 1 / 4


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
    overlap = math.ceil(side * _OVERLAP / unit) * unit
    tile = (min(side, pixels.shape[0]), min(side, pixels.shape[1]))
    tops, lefts = ([*range(0, whole - side, side - overlap), max(whole - side, 0)] for whole in pixels.shape[:2])
    size = scaled(tile, factor)
    seed = derive(seed, config.name, "tiles")

    result = Image.new(picture.mode, scaled(picture.size, factor))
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
        for (top, left), drawn in zip(places, as_pictures(images), strict=True):
            fades = scaled((overlap if top else 0, overlap if left else 0), factor)
            result.paste(drawn, (left, top), _fade_in(size, fades))
        done += len(batch)
        progress(done, len(tops) * len(lefts))
    return result


def _fade_in(size: Shape, fades: Shape) -> Image.Image:
    """Returns a tile's opacity, which rises over `fades` rows from its top and columns from its left."""
    down, across = (np.clip((np.arange(n) + 0.5) / (fade or 0.5), 0, 1) for n, fade in zip(size, fades, strict=True))
    # A tile is least right at its border, so the curve is flat at both ends.
    opacity = np.outer(np.sin(down * np.pi / 2) ** 2, np.sin(across * np.pi / 2) ** 2)
    return Image.fromarray((255 * opacity).round().astype(np.uint8))
