"""Decodes an image file into the picture that a person sees in it."""

import io
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from workers.data.limits import MOST_PIXELS, Unusable

# Leaves out the formats that Pillow reads by running another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "PPM")
_TOO_LARGE = f"more than the limit of {MOST_PIXELS:,} pixels"


def looks_like_image(start: bytes) -> bool:
    return start.startswith((b"\xff\xd8\xff", b"\x89PNG", b"GIF8")) or start[8:12] in (b"WEBP", b"avif")


def read_image(data: bytes, channels: int, background: Sequence[int]) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > MOST_PIXELS:  # a program that calls us may have lifted Pillow's limit
            raise Image.DecompressionBombError
        image.load()
    except UnidentifiedImageError:
        is_page = data[:512].lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith((b"<!doctype html", b"<html"))
        reason = "truncated or damaged" if looks_like_image(data) else "a web page, " * is_page + "not an image"
        raise Unusable(reason if data else "empty file") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise Unusable(_TOO_LARGE) from None
    except MemoryError:
        raise
    except Exception:  # decoders raise all kinds on damaged files
        raise Unusable("truncated or damaged") from None
    return flattened(_upright(image), channels, background)


def _upright(image: Image.Image) -> Image.Image:
    try:
        ImageOps.exif_transpose(image, in_place=True)
    except MemoryError:
        raise
    except Exception:  # viewers also show a picture whose EXIF data are damaged
        return image
    return image


def flattened(image: Image.Image, channels: int, background: Sequence[int]) -> Image.Image:
    """In the run's channels, with 8 bits each and no transparency."""
    try:
        image = _eight_bit(image)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, tuple(background)), image.convert("RGBA"))
        image = image if image.mode == "RGB" else image.convert("RGB")
    except ValueError:
        raise Unusable(f"its colours ({image.mode}) cannot be converted") from None
    return image.convert("L") if channels == 1 else image


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep images instead of scaling them."""
    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    white = 65535 if image.mode != "F" else 1 if values.max() < 2 else 255
    grey = Image.fromarray((np.clip(values / white, 0, 1) * 255).round().astype(np.uint8))
    if isinstance(clear := image.info.get("transparency"), int):
        grey.putalpha(Image.fromarray(np.where(values == clear, 0, 255).astype(np.uint8)))
    return grey


def square(image: Image.Image, size: int) -> Image.Image:
    """The central square, resized."""
    side = min(image.size)
    left, top = (image.width - side) / 2, (image.height - side) / 2
    # As in Pillow's `thumbnail`: whole pixels are averaged first, down to no less than twice the size.
    return image.resize((size, size), Image.Resampling.BICUBIC, (left, top, left + side, top + side), reducing_gap=2)
