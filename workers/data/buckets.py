"""Reorders a stream of examples so that the steps' batches are each of one aspect bucket.

The examples of a window trade places only with each other, and no window spans two epochs. So every example still comes
once an epoch. Those that fill no batch of their own bucket share steps, which take a micro-batch for each shape.
Stored runs resume by this order, so it must never change.
"""

import functools
import itertools
import threading
from collections import defaultdict
from collections.abc import Callable

# Longer windows leave fewer steps with several shapes, and take longer to sort.
_WINDOW_STEPS = 256
_MAX_WINDOW = 2**16


class BucketOrder:
    """Maps a position in training to the position in the unsorted stream whose example it gets."""

    def __init__(self, bucket_at: Callable[[int], int], first: int, epoch: int, batch_size: int) -> None:
        """The stream begins at the position `first`, and `epoch` is its number of examples."""
        self._bucket_at = bucket_at
        self._first = first
        self._epoch = epoch
        self._batch_size = batch_size
        self._window = max(min(_WINDOW_STEPS, _MAX_WINDOW // batch_size), 1) * batch_size
        self._sorted = functools.lru_cache(4)(self._sort)
        self._lock = threading.Lock()  # readers would otherwise all sort the same window

    def __getitem__(self, position: int) -> int:
        in_epoch = (position - self._first) % self._epoch
        start = position - in_epoch % self._window
        stop = min(start + self._window, position - in_epoch + self._epoch)
        with self._lock:
            return self._sorted(range(start, stop))[position - start]

    def _sort(self, window: range) -> list[int]:
        waiting = defaultdict[int, list[int]](list)
        batches = []
        for position in window:
            bucket = self._bucket_at(position)
            waiting[bucket].append(position)
            if len(waiting[bucket]) == self._batch_size:
                batches.append(waiting.pop(bucket))
        rest = list(itertools.chain(*waiting.values()))
        # The window may begin in the middle of a step, which is filled up first.
        missing = -window.start % self._batch_size
        if len(rest) < missing and batches:
            rest = batches.pop(0) + rest
        return [*rest[:missing], *itertools.chain(*batches), *rest[missing:]]


def runs_of_one_bucket(positions: range, bucket_at: Callable[[int], int]) -> list[range]:
    """Splits a rank's positions, which need not be consecutive, where the bucket changes."""
    lengths = (len(list(run)) for _, run in itertools.groupby(positions, bucket_at))
    return [positions[first:last] for first, last in itertools.pairwise(itertools.accumulate(lengths, initial=0))]
