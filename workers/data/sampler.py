"""Maps each position in training to an example. Stored runs resume by this order, so it must never change.

A small dataset is shuffled fully each epoch. A large one must be read in blocks of neighbouring rows, so its blocks
are shuffled, the result is cut into lanes, and the lanes take turns. Consecutive positions therefore come from
unrelated places in the data, while only one block of each lane is needed at a time.
"""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from workers.data.shards import floor_power_of_two
from workers.runtime.keyed_random import permutation

_MAX_FULL_SHUFFLE = 8192
_BLOCKS_IN_USE = 1 / 24
_MAX_BLOCK_ROWS = 64
_MAX_BLOCK_BYTES = 2**21
# These are divisible by the usual world sizes, so that each rank reads its own lanes.
_LANES = (48, 96, 192, 384, 768)


def block_rows(count: int, image_bytes: int) -> int:
    for_mixing = math.sqrt(count * _BLOCKS_IN_USE / 6) if count > _MAX_FULL_SHUFFLE else _MAX_BLOCK_ROWS
    return floor_power_of_two(min(for_mixing, _MAX_BLOCK_ROWS, _MAX_BLOCK_BYTES / image_bytes))


def lanes_for(count: int, rows: int) -> int:
    return max(lanes for lanes in _LANES if lanes <= max(count * _BLOCKS_IN_USE / rows, _LANES[0]))


def examples_in_use(count: int, image_bytes: int) -> int:
    """Returns how many examples a cache must hold so that none is fetched twice in an epoch."""
    rows = block_rows(count, image_bytes)
    return count if count <= _MAX_FULL_SHUFFLE else lanes_for(count, rows) * rows


class Order:
    """An endless sequence of epochs, each a permutation of `range(count)`. A full block has `rows` examples."""

    def __init__(self, block_sizes: NDArray[np.int64], rows: int, *key: int | str) -> None:
        self._sizes = block_sizes[block_sizes > 0]
        self._starts = np.cumsum(self._sizes) - self._sizes
        self.count = int(self._sizes.sum())
        self._key = key
        self._lanes = lanes_for(self.count, rows)
        self._whole = functools.lru_cache(2)(lambda epoch: permutation(self.count, *key, epoch))
        self._blocks = functools.lru_cache(2)(self._permuted_blocks)
        self._within = functools.lru_cache(2 * self._lanes)(
            lambda epoch, block: permutation(int(self._sizes[block]), *key, epoch, block)
        )

    def _permuted_blocks(self, epoch: int) -> tuple[NDArray[np.intp], NDArray[np.int64]]:
        blocks = permutation(len(self._sizes), *self._key, epoch)
        return blocks, np.cumsum(self._sizes[blocks])

    def __getitem__(self, position: int) -> int:
        epoch, offset = divmod(position, self.count)
        if self.count <= _MAX_FULL_SHUFFLE:
            return int(self._whole(epoch)[offset])
        turn, lane = divmod(offset, self._lanes)
        length, longer = divmod(self.count, self._lanes)
        place = lane * length + min(lane, longer) + turn
        blocks, ends = self._blocks(epoch)
        number = int(ends.searchsorted(place, "right"))
        block = int(blocks[number])
        return int(self._starts[block] + self._within(epoch, block)[place - ends[number]])


class Mixture:
    """Interleaves endless streams by weight. Each stream always stays within a few examples of its exact share."""

    def __init__(self, weights: Sequence[float]) -> None:
        exact = [Fraction(str(weight)) for weight in weights]
        self._shares = [(weight / sum(exact[number:])).as_integer_ratio() for number, weight in enumerate(exact)]

    def __getitem__(self, position: int) -> tuple[int, int]:
        """Returns the number of the stream that this position draws from, and the position within that stream."""
        for stream, (numerator, denominator) in enumerate(self._shares[:-1]):
            taken = position * numerator // denominator
            if (position + 1) * numerator // denominator > taken:
                return stream, taken
            position -= taken
        return len(self._shares) - 1, position
