"""Decodes an image file into the picture that a person sees in it."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from schemas.config import DataConfig

# Leaves out the formats that Pillow reads by running another program.
_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "PPM")


class UnreadableImage(Exception):
    """Its message is the reason, without the file's name."""


def read_image(path: Path, data: DataConfig) -> Image.Image:
    try:
        with Image.open(path, formats=_FORMATS) as opened:
            opened.load()
            image = ImageOps.exif_transpose(opened)
    except UnidentifiedImageError:
        raise UnreadableImage("not an image" if path.stat().st_size else "empty file") from None
    except Image.DecompressionBombError:
        raise UnreadableImage("too many pixels") from None
    except Exception as error:  # decoders raise all kinds on damaged files
        raise UnreadableImage(getattr(error, "strerror", None) or "truncated or damaged") from None
    return flattened(image, data)


def flattened(image: Image.Image, data: DataConfig) -> Image.Image:
    """In the run's channels, with 8 bits each and no transparency."""
    image = _eight_bit(image)
    if image.has_transparency_data:
        backdrop = Image.new("RGBA", image.size, data.background)
        image = Image.alpha_composite(backdrop, image.convert("RGBA"))
    image = image.convert("RGB")
    return image.convert("L") if data.channels == 1 else image


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep images instead of scaling them."""
    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    white = 65535 if image.mode != "F" else 1 if values.max() < 2 else 255
    return Image.fromarray((np.clip(values / white, 0, 1) * 255).round().astype(np.uint8))


def square(image: Image.Image, size: int) -> Image.Image:
    """The central square, resized."""
    return ImageOps.fit(image, (size, size), Image.Resampling.BICUBIC)
