"""Derives random numbers from a key alone, so that resuming needs no saved generator state.

A typical key is (seed, stage name, position in training, purpose). Nothing here depends on a library's random stream,
which may change between its releases.
"""

import hashlib
import json

import numpy as np
from numpy.typing import NDArray


def derive(*key: int | str) -> int:
    """Returns 63 random bits."""
    return int.from_bytes(hashlib.blake2b(json.dumps(key).encode(), digest_size=8).digest()) >> 1


def uniform(*key: int | str) -> float:
    """Returns a number in [0, 1)."""
    return (derive(*key) >> 10) / 2**53


def permutation(length: int, *key: int | str) -> NDArray[np.intp]:
    # Sorts by the SplitMix64 sequence, which has no repeats.
    x = np.arange(length, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(derive(*key))
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.argsort(x ^ (x >> np.uint64(31)))
