"""Decodes image files to upright 8-bit sRGB, hashes their pixels, and crops them."""

import contextlib
import functools
import hashlib
import importlib
import importlib.util
import io
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from schemas.config.data import Source
from workers.data.colours import flattened, is_high_bit_depth, to_eight_bit
from workers.data.limits import MAX_PIXELS, Unusable

# The formats that Pillow reads by running another program are left out.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "PPM")
_TOO_LARGE = f"more than the limit of {MAX_PIXELS:,} pixels"

_GRID = 64
_MAX_COLOURS_OF_A_DRAWING = 64


class _Extra(NamedTuple):
    """A format that Pillow reads through a plugin. The pip extra that installs it has its name in lower case."""

    format: str
    module: str
    signature: re.Pattern[bytes]

    @property
    def reason(self) -> str:
        return f"{self.format} images need the extra: pip install '.[{self.format.lower()}]'"


_EXTRAS = (
    _Extra("HEIF", "pillow_heif", re.compile(rb".{4}ftyp(he[iv][cxms]|mif1|msf1)(?!.{4,24}avif)", re.DOTALL)),
    _Extra("JXL", "pillow_jxl", re.compile(rb"\xff\x0a|\0\0\0\x0cJXL ")),
)
NEEDS_AN_EXTRA = {extra.reason for extra in _EXTRAS}


class HashedImage(NamedTuple):
    """An image and a hash of its pixels. The hash is the same for any lossless copy and for any config."""

    image: Image.Image
    content: int


def missing_extras() -> list[str]:
    return [extra.format for extra in _EXTRAS if importlib.util.find_spec(extra.module) is None]


def looks_like_image(start: bytes) -> bool:
    is_usual = start.startswith((b"\xff\xd8\xff", b"\x89PNG", b"GIF8")) or start[8:12] in (b"WEBP", b"avif")
    return is_usual or any(extra.signature.match(start) for extra in _EXTRAS)


def read_image(data: bytes, channels: int, source: Source, name: str) -> HashedImage:
    """Raises `Unusable` for a bad file, and `UnclearRange` if `data.value_range` is needed."""
    image, low_bytes = _decoded(data)
    content = _content_hash(image)
    if low_bytes:
        values = (np.asarray(image, np.uint16) << 8 | np.asarray(low_bytes))[..., :3]
        colours = to_eight_bit(values, source.value_range, name)
        image.paste(Image.fromarray(np.dstack([colours, np.asarray(image)[..., 3:]])))
    return HashedImage(flattened(image, channels, source, name), content)


def content_hash(data: bytes) -> int:
    return _content_hash(_decoded(data)[0])


def _decoded(data: bytes) -> tuple[Image.Image, Image.Image | None]:
    """Returns the upright image and, if it has 16-bit colour, a second image with the low bytes."""
    formats = _formats_for(data)
    with _as_unusable(data):
        image: Any = Image.open(io.BytesIO(data), formats=formats)
        if image.width * image.height > MAX_PIXELS:  # a program that calls us may have lifted Pillow's limit
            raise Image.DecompressionBombError
        if declared := _declared_range(image):
            image.info["declared_range"] = declared
        low_bytes = _upright(_low_bytes(data)) if _is_sixteen_bit_colour(image) else None
        image.load()
    return _upright(image), low_bytes


def _formats_for(data: bytes) -> tuple[str, ...]:
    for extra in _EXTRAS:
        if extra.signature.match(data):
            if extra.format in missing_extras():
                raise Unusable(extra.reason)
            _register(extra)
            return (extra.format,)
    return _FORMATS


@functools.cache
def _register(extra: _Extra) -> None:
    plugin = importlib.import_module(extra.module)
    if extra.format == "HEIF":  # the JPEG XL plugin registers itself
        plugin.register_heif_opener()


@contextlib.contextmanager
def _as_unusable(data: bytes) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        if not data:
            raise Unusable("empty file") from None
        if looks_like_image(data):
            raise Unusable("truncated or damaged") from None
        is_page = data[:512].lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith((b"<!doctype html", b"<html"))
        raise Unusable("a web page, not an image" if is_page else "not an image") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise Unusable(_TOO_LARGE) from None
    except MemoryError:
        raise
    except Exception:  # decoders raise all kinds of exceptions on damaged files
        raise Unusable("truncated or damaged") from None


def _declared_range(image: Any) -> tuple[int, int] | None:
    if image.format == "TIFF" and image.tag_v2.get(ExifTags.Base.BitsPerSample) == (12,):
        return 0, 4095
    if image.format == "PPM" and image.mode == "I" and image.tile[0].codec_name != "raw":
        return 0, 65535  # Pillow scales the maximum in the file's header to this
    return None


def _raw_mode(tile: Any) -> str:
    return str(tile.args if isinstance(tile.args, str) else tile.args[0])


def _is_sixteen_bit_colour(image: Any) -> bool:
    return image.format in ("PNG", "TIFF") and bool(re.fullmatch("RGBA?;16[BLN]", _raw_mode(image.tile[0])))


def _low_bytes(data: bytes) -> Image.Image:
    """Reads 16-bit colour in the opposite byte order, so that Pillow keeps the low bytes instead of the high."""
    image = Image.open(io.BytesIO(data), formats=_FORMATS)
    mode = _raw_mode(image.tile[0])
    swapped = mode[:-1] + ("L" if mode.endswith("B") else "B")
    image.tile = [
        t._replace(args=swapped if isinstance(t.args, str) else (swapped, *(t.args or ())[1:])) for t in image.tile
    ]
    image.load()
    return image


def _upright(image: Image.Image) -> Image.Image:
    try:
        ImageOps.exif_transpose(image, in_place=True)
    except MemoryError:
        raise
    except Exception:  # viewers also show a picture whose EXIF data are damaged
        return image
    return image


def _content_hash(image: Image.Image) -> int:
    """Hashes a grid of pixels, which is fast and tells photographs apart. Drawings need all pixels hashed."""
    pixels = image
    if not is_high_bit_depth(image) and image.mode != "LAB":
        grid = (min(image.width, _GRID), min(image.height, _GRID))
        pixels = image.resize(grid, Image.Resampling.NEAREST).convert("RGBA")
        if grid != image.size and pixels.getcolors(_MAX_COLOURS_OF_A_DRAWING):
            pixels = image.convert("RGBA")
    data = np.asarray(pixels, "<f4").tobytes() if is_high_bit_depth(pixels) else pixels.tobytes()
    return int.from_bytes(hashlib.sha256(b"%d %d " % image.size + data).digest()[:8]) >> 1


def square(image: Image.Image, size: int) -> Image.Image:
    """Crops the central square and resizes it."""
    side = min(image.size)
    left, top = (image.width - side) / 2, (image.height - side) / 2
    # As in Pillow's `thumbnail`: whole pixels are averaged first, down to no less than twice the size.
    return image.resize((size, size), Image.Resampling.BICUBIC, (left, top, left + side, top + side), reducing_gap=2)
