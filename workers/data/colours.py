"""Converts a decoded image to 8-bit sRGB."""

import functools
import io

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

from schemas.config.data import Source, ValueRange
from schemas.errors import UsageError
from workers.data.limits import Unusable

_SIXTEEN_BIT_WHITE = 65535
# Cameras and scanners put up to 14 bits into a 16-bit file, without saying so.
_FOURTEEN_BIT_WHITE = 16383
# Resampling overshoots black and white a little.
_FLOAT_OVERSHOOT = 0.1
_MAX_CLIPPED = 0.8


class UnclearRange(UsageError):
    """An image does not say which of its values are black and white."""


def is_high_bit_depth(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def flattened(image: Image.Image, channels: int, source: Source, name: str) -> Image.Image:
    """Returns the image as 8-bit sRGB or greyscale, with transparent areas filled with `data.background`."""
    profile = image.info.get("icc_profile")
    try:
        if is_high_bit_depth(image):
            image = _grey_of(image, source.value_range, name)
        alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
        image = _in_srgb(image, profile)
    except ValueError:
        raise Unusable(f"its colours ({image.mode}) cannot be converted") from None
    if alpha:
        front = Image.merge("RGBA", [*image.split(), alpha])
        image = Image.alpha_composite(Image.new("RGBA", image.size, source.background), front).convert("RGB")
    return image.convert("L") if channels == 1 else image


def to_eight_bit(values: NDArray[np.generic], value_range: ValueRange | None, name: str) -> NDArray[np.uint8]:
    """Scales values of more than 8 bits to 8 bits. Pillow's own conversion would clip them."""
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    if value_range == "per_image":
        black, white = low, high if high > low else low + 1
    else:
        black, white = value_range or (0, _white_of(values.dtype, low, high, name))
    scaled = (np.nan_to_num(values.astype(np.float32), nan=black, posinf=white, neginf=black) - black) / (white - black)
    levels = np.asarray((scaled.clip(0, 1) * 255).round(), np.uint8)
    if value_range and low < high and (not levels.any() or (scaled > 1).mean() > _MAX_CLIPPED):
        raise Unusable("it is all black or mostly white in `data.value_range`")
    return levels


def _white_of(dtype: np.dtype[np.generic], low: float, high: float, name: str) -> float:
    if dtype.kind == "f":
        white, fits = 1, low >= -_FLOAT_OVERSHOOT and high <= 1 + _FLOAT_OVERSHOOT
    else:
        white, fits = _SIXTEEN_BIT_WHITE, low >= 0 and (high == 0 or _FOURTEEN_BIT_WHITE < high <= _SIXTEEN_BIT_WHITE)
    if not fits:
        raise UnclearRange(
            f"data.value_range: {name} has values from {low:g} to {high:g}, and does not say which are black and "
            "white. Give those two, such as [0, 4095] for 12 bits, or `per_image` for each image's lowest and highest."
        )
    return white


def _grey_of(image: Image.Image, value_range: ValueRange | None, name: str) -> Image.Image:
    values = np.asarray(image)
    transparent_value = image.info.get("transparency")
    transparent = values == transparent_value if isinstance(transparent_value, int) else None
    if transparent is not None:
        values = np.where(transparent, 0, values)
    grey = Image.fromarray(to_eight_bit(values, image.info.get("declared_range", value_range), name))
    if transparent is not None:
        grey.putalpha(Image.fromarray(~transparent))
    return grey


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    mode = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    if image.mode == "P":  # Pillow warns when a palette's transparency is dropped
        image = image.convert("RGBA")
    if isinstance(profile, bytes) and (transform := _transform(profile, mode)):
        image = transform.apply(image if image.mode == mode else image.convert(mode))
        image.info.pop("icc_profile", None)
    return image if image.mode == "RGB" else image.convert("RGB")


@functools.lru_cache(64)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Returns None if the profile changes nothing, or if viewers ignore it too: it is damaged or of another mode."""
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    # Most profiles are a vendor's version of sRGB, and applying one takes longer than decoding the image.
    levels = np.arange(0, 256, 17, dtype=np.uint8)
    probe = Image.fromarray(np.stack(np.meshgrid(levels, levels, levels), -1).reshape(1, -1, 3)).convert(mode)
    change = np.abs(np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB")))
    return transform if change.mean() > 0.5 else None
