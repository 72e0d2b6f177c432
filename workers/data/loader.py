"""Has a worker's next batches ready before its steps ask for them."""

import contextlib
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from schemas.errors import StoreError
from workers.data.batches import Batch

_STEPS_EXPECTED = 3


class MicroBatches(NamedTuple):
    """A worker's positions in one step, in its forward passes."""

    positions: tuple[range, ...]
    phase: int | None = None


class BatchSource(Protocol):
    steps_ahead: int

    def now(self, passes: MicroBatches) -> list[Any]: ...

    def soon(self, passes: MicroBatches) -> Future[list[Any]]: ...

    def close(self) -> None: ...


class Loader:
    """Lasts from job to job, so that a job's first batches are at hand too."""

    def __init__(self, supply: BatchSource, encode: Callable[[Sequence[str]], Tensor], examples: int) -> None:
        self._source, self._encode = supply, encode
        self._ahead: dict[MicroBatches, Future[list[Any]]] = {}
        self.examples = examples
        """In an epoch."""
        self.waited = 0.0
        """Seconds, in all."""

    def _encoded(self, batches: list[Any]) -> list[Any]:
        return [batch.encoded(self._encode) if isinstance(batch, Batch) else batch for batch in batches]

    def load(self, passes: MicroBatches) -> list[Any]:
        return self._encoded(self._source.now(passes))

    def prefetch(self, passes_after: Callable[[int], MicroBatches]) -> None:
        """Begins on the first steps' batches, which are the slowest, while the model is being built."""
        for passes in map(passes_after, range(min(self._source.steps_ahead, _STEPS_EXPECTED))):
            self._ahead[passes] = self._ahead.get(passes) or self._source.soon(passes)

    def step(self, passes_after: Callable[[int], MicroBatches]) -> list[Any]:
        """`passes_after` gives the passes of the step that lies so many steps ahead."""
        began = time.monotonic()
        wanted = list(map(passes_after, range(self._source.steps_ahead + 1)))
        for stale in self._ahead.keys() - set(wanted):
            self._ahead.pop(stale).cancel()
        asked, batches = self._ahead.pop(wanted[0], None), None
        with contextlib.suppress(StoreError):  # it may have failed long ago, in an outage that has passed
            batches = asked.result() if asked else None
        batches = batches or self._source.now(wanted[0])
        # Only now, so that a first step does not queue behind the later ones.
        self._ahead = {passes: self._ahead.get(passes) or self._source.soon(passes) for passes in wanted[1:]}
        self.waited += time.monotonic() - began
        return self._encoded(batches)

    def close(self) -> None:
        self._source.close()
