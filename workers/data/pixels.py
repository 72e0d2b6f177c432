"""Turns a prepared image into bytes and back. Small images are stored raw, and large ones compressed without loss.

A large image is cut into bands of rows that are compressed apart, so that a crop needs only a few of them.
"""

import itertools
import math

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import Image

from schemas.config.shapes import Shape

MAX_RAW_SIZE = 128  # the side of a square with the most pixels that are stored raw
_BAND_ROWS = 128
# It is followed by each band's length in 32 bits, and then the bands. An image from store format 1 is one bare band.
_BANDS_MARK = b"BAND"

Pixels = NDArray[np.uint8]  # [H, W, C]
Window = tuple[slice, slice]  # the rows and the columns of a part of an image
WHOLE: Window = (slice(None), slice(None))


def as_pixels(image: Image.Image) -> Pixels:
    return np.asarray(image).reshape(image.height, image.width, -1)


def encode_pixels(pixels: Pixels) -> bytes:
    """Compresses a large image's differences from green and from the row above: as small as PNG, and much faster."""
    if math.prod(pixels.shape[:2]) <= MAX_RAW_SIZE**2:
        return pixels.tobytes()
    planes = pixels.transpose(2, 0, 1).copy()
    if len(planes) == 3:
        planes[::2] -= planes[1]
    bands = []
    for first in range(0, len(pixels), _BAND_ROWS):
        steps = np.diff(planes[:, first : first + _BAND_ROWS], axis=1, prepend=np.uint8(0))
        bands.append(pa.Codec("zstd", 1).compress(steps.tobytes(), asbytes=True))
    return b"".join([_BANDS_MARK, np.array(list(map(len, bands)), "<u4").tobytes(), *bands])


def decode_pixels(data: bytes | memoryview, shape: Shape, channels: int, window: Window = WHOLE) -> Pixels:
    """Returns a window of the image."""
    if math.prod(shape) <= MAX_RAW_SIZE**2:
        return np.frombuffer(data, np.uint8).reshape(*shape, channels)[window]
    height, width = shape
    rows, columns = window
    top, bottom, _ = rows.indices(height)
    band_rows, bands = _bands(memoryview(data), height)
    parts = []
    for first in range(top - top % band_rows, bottom, band_rows):
        sides = (channels, min(band_rows, height - first), width)
        steps = np.frombuffer(pa.Codec("zstd").decompress(bands[first // band_rows], math.prod(sides)), np.uint8)
        band = steps.reshape(sides)[:, : bottom - first, columns].copy()
        _accumulate_rows(band)
        parts.append(band[:, max(top - first, 0) :])
    planes = np.concatenate(parts, axis=1)
    if channels == 3:
        planes[::2] += planes[1]
    return planes.transpose(1, 2, 0)


def _bands(data: memoryview, height: int) -> tuple[int, list[memoryview]]:
    """Returns the number of rows in a band, and the compressed bands."""
    if data[: len(_BANDS_MARK)] != _BANDS_MARK:
        return height, [data]
    lengths = np.frombuffer(data, "<u4", math.ceil(height / _BAND_ROWS), len(_BANDS_MARK))
    offsets = itertools.accumulate(lengths.tolist(), initial=len(_BANDS_MARK) + lengths.nbytes)
    return _BAND_ROWS, [data[start:end] for start, end in itertools.pairwise(offsets)]


def _accumulate_rows(planes: NDArray[np.uint8]) -> None:
    """Does `np.cumsum(planes, axis=1)` in place and many times as fast, since that adds one byte at a time.

    It sums within runs of rows, and then from run to run. A call for each row would contend for the GIL.
    """
    height = planes.shape[1]
    run = math.isqrt(height)
    for row in range(1, run):
        below = planes[:, row::run]
        below += planes[:, row - 1 :: run][:, : below.shape[1]]
    for first in range(run, height, run):
        planes[:, first : first + run] += planes[:, first - 1 : first]
