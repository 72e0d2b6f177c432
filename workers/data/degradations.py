"""Gives an upsampler's inputs the blur, noise and JPEG artefacts of real photographs, after Wang et al. 2021."""

import io
from dataclasses import replace

import numpy as np
import torch
from PIL import Image, ImageFilter

from schemas.config.diffusion import Degradations
from workers.data.batches import Batch
from workers.data.pixels import Pixels
from workers.runtime.keyed_random import derive, uniform

_GREY_NOISE_SHARE = 0.4


def with_degraded_inputs(batch: Batch, settings: Degradations | None) -> Batch:
    if settings is None or batch.low_pixels is None:
        return batch
    inputs = batch.low_pixels.numpy().copy()
    for row, seed in enumerate(batch.seeds):
        if uniform(seed, "degrade") < settings.share:
            inputs[row] = degraded(inputs[row], settings, seed)
    return replace(batch, low_pixels=torch.from_numpy(inputs))


def degraded(pixels: Pixels, settings: Degradations, seed: int) -> Pixels:
    """Applies the flaws in the order in which a camera does. Their amounts follow from the seed."""
    image = _as_image(pixels).filter(ImageFilter.GaussianBlur(settings.blur * uniform(seed, "blur")))
    height, width, channels = pixels.shape
    planes = 1 if uniform(seed, "grey noise") < _GREY_NOISE_SHARE else channels
    # NumPy promises never to change the numbers of this generator, unlike those of its newer ones.
    noise = np.random.RandomState(derive(seed, "sensor noise") % 2**32).standard_normal((height, width, planes))
    noisy = np.asarray(image).reshape(pixels.shape) + settings.noise * uniform(seed, "noise amount") * noise
    image = _as_image(noisy.round().clip(0, 255).astype(np.uint8))
    if settings.jpeg_quality is not None:
        file = io.BytesIO()
        image.save(file, "JPEG", quality=settings.jpeg_quality + derive(seed, "jpeg") % (101 - settings.jpeg_quality))
        image = Image.open(file)
    return np.asarray(image).reshape(pixels.shape)


def _as_image(pixels: Pixels) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
