"""Has a worker's next batches ready before its steps ask for them."""

import contextlib
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from schemas.errors import StoreError
from workers.data.batches import Batch, ExampleStream

_STEPS_AHEAD = 4
_READS_AT_ONCE = 16

# A worker's positions in one step, in its forward passes.
Passes = tuple[range, ...]


class Loader:
    """Lasts from job to job, so that a job's first batches are at hand too."""

    def __init__(
        self,
        stream: ExampleStream,
        device: torch.device,
        encode: Callable[[Sequence[str]], Tensor],
        *,
        slow_reads: bool,
    ) -> None:
        self._stream, self._device, self._encode = stream, device, encode
        self._steps = ThreadPoolExecutor(_STEPS_AHEAD if slow_reads else 2)
        self._readers = ThreadPoolExecutor(_READS_AT_ONCE) if slow_reads else None
        self._ahead: dict[Passes, Future[list[Batch]]] = {}
        self.waited = 0.0
        """Seconds, in all."""

    def batch(self, positions: range) -> Batch:
        return self._stream.batch(positions, self._readers).encoded(self._encode)

    def _load(self, passes: Passes) -> list[Batch]:
        return [self._stream.batch(positions, self._readers).pinned_for(self._device) for positions in passes]

    def step(self, passes_after: Callable[[int], Sequence[range]]) -> list[Batch]:
        """`passes_after` gives the passes of the step that lies so many steps ahead."""
        began = time.monotonic()
        wanted = [tuple(passes_after(steps)) for steps in range(_STEPS_AHEAD + 1)]
        for stale in self._ahead.keys() - set(wanted):
            self._ahead.pop(stale).cancel()
        asked, batches = self._ahead.pop(wanted[0], None), None
        with contextlib.suppress(StoreError):  # it may have failed long ago, in an outage that has passed
            batches = asked.result() if asked else None
        batches = batches or self._load(wanted[0])
        # Only now, so that a first step does not queue behind the later ones.
        self._ahead = {
            passes: self._ahead.get(passes) or self._steps.submit(self._load, passes) for passes in wanted[1:]
        }
        self.waited += time.monotonic() - began
        return [batch.encoded(self._encode) for batch in batches]

    def close(self) -> None:
        for pool in filter(None, (self._steps, self._readers)):
            pool.shutdown(wait=False, cancel_futures=True)
