"""Encodes prepared images: small ones are stored raw, and large ones are compressed without loss."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

LARGEST_RAW_SIZE = 128

Pixels = NDArray[np.uint8]  # [H, W, C]


def encode_pixels(pixels: Pixels) -> bytes:
    """Compresses a large image's differences from green and from the row above: as small as PNG, and much faster."""
    if len(pixels) <= LARGEST_RAW_SIZE:
        return pixels.tobytes()
    planes = pixels.transpose(2, 0, 1).copy()
    if len(planes) == 3:
        planes[::2] -= planes[1]
    return bytes(pa.Codec("zstd", 1).compress(np.diff(planes, axis=1, prepend=np.uint8(0)).tobytes(), asbytes=True))


def decode_pixels(data: bytes, size: int, channels: int) -> Pixels:
    if size <= LARGEST_RAW_SIZE:
        return np.frombuffer(data, np.uint8).reshape(size, size, channels)
    steps = np.frombuffer(pa.Codec("zstd").decompress(data, channels * size * size), np.uint8)
    planes = np.cumsum(steps.reshape(channels, size, size), axis=1, dtype=np.uint8)
    if channels == 3:
        planes[::2] += planes[1]
    return planes.transpose(1, 2, 0)
