"""Decodes image files to upright 8-bit sRGB, hashes their pixels, and fits them to a stage's size."""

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
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from schemas.config.data import Source, ValueRange
from schemas.config.shapes import Framing, Shape
from schemas.errors import UsageError
from workers.data.limits import MAX_PIXELS, UnusableExample

# The formats that Pillow reads by running another program are left out.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "PPM")

_GRID = 64
_MAX_PADDED_SIDE = 8192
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
    """Raises `UnusableExample` for a bad file, and `AmbiguousValueRange` if `data.value_range` is needed."""
    image, low_bytes = _decoded(data)
    content = _content_hash(image)
    if low_bytes:
        values = (np.asarray(image, np.uint16) << 8 | np.asarray(low_bytes))[..., :3]
        colours = to_eight_bit(values, source.value_range, name)
        image.paste(Image.fromarray(np.dstack([colours, np.asarray(image)[..., 3:]])))
    return HashedImage(to_srgb(image, channels, source, name), content)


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
                raise UnusableExample(extra.reason)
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
            raise UnusableExample("empty file") from None
        if looks_like_image(data):
            raise UnusableExample("truncated or damaged") from None
        is_page = data[:512].lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith((b"<!doctype html", b"<html"))
        raise UnusableExample("a web page, not an image" if is_page else "not an image") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise UnusableExample(f"more than the limit of {MAX_PIXELS:,} pixels") from None
    except MemoryError:
        raise
    except Exception:  # decoders raise all kinds of exceptions on damaged files
        raise UnusableExample("truncated or damaged") from None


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


def cropped(image: Image.Image, shape: Shape) -> Image.Image:
    """Crops the largest central part that has the proportions of `shape`, and resizes it."""
    rows, columns = shape
    width, height = min(image.width, image.height * columns / rows), min(image.height, image.width * rows / columns)
    left, top = (image.width - width) / 2, (image.height - height) / 2
    box = (left, top, min(left + width, image.width), min(top + height, image.height))
    # As in Pillow's `thumbnail`: whole pixels are averaged first, down to no less than twice the size.
    return image.resize((columns, rows), Image.Resampling.BICUBIC, box, reducing_gap=2)


def framed(image: Image.Image, framing: Framing, background: tuple[int, int, int]) -> Image.Image:
    """Returns the image as a stage gets it."""
    shape = framing.shape_of(*image.size)
    return cropped(_padded(image, shape, background) if framing.pads else image, shape)


def _padded(image: Image.Image, shape: Shape, background: tuple[int, int, int]) -> Image.Image:
    """Pads before resizing, so that the picture lies in exactly the same place at every stage's size."""
    if max(image.size) > _MAX_PADDED_SIDE:  # a panorama's padding would take gigabytes
        image = image.reduce(-(-max(image.size) // _MAX_PADDED_SIDE))
    rows, columns = shape
    width, height = (
        max(image.width, -(-image.height * columns // rows)),
        max(image.height, -(-image.width * rows // columns)),
    )
    canvas = Image.new("RGB", (width, height), background).convert(image.mode)
    canvas.paste(image, ((width - image.width) // 2, (height - image.height) // 2))
    return canvas


_SIXTEEN_BIT_WHITE = 65535
# Cameras and scanners put up to 14 bits into a 16-bit file, without saying so.
_FOURTEEN_BIT_WHITE = 16383
# Resampling overshoots black and white a little.
_FLOAT_OVERSHOOT = 0.1
_MAX_CLIPPED = 0.8


class AmbiguousValueRange(UsageError):
    """An image does not say which of its values are black and white."""


def is_high_bit_depth(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def to_srgb(image: Image.Image, channels: int, source: Source, name: str) -> Image.Image:
    """Returns the image as 8-bit sRGB or greyscale, with transparent areas filled with `data.background`."""
    profile = image.info.get("icc_profile")
    try:
        if is_high_bit_depth(image):
            image = _grey_of(image, source.value_range, name)
        alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
        image = _in_srgb(image, profile)
    except ValueError:
        raise UnusableExample(f"its colours ({image.mode}) cannot be converted") from None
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
        raise UnusableExample("it is all black or mostly white in `data.value_range`")
    return levels


def _white_of(dtype: np.dtype[np.generic], low: float, high: float, name: str) -> float:
    if dtype.kind == "f":
        white, fits = 1, low >= -_FLOAT_OVERSHOOT and high <= 1 + _FLOAT_OVERSHOOT
    else:
        white, fits = _SIXTEEN_BIT_WHITE, low >= 0 and (high == 0 or _FOURTEEN_BIT_WHITE < high <= _SIXTEEN_BIT_WHITE)
    if not fits:
        raise AmbiguousValueRange(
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
