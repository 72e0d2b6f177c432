"""Has a worker's next batches ready before its steps ask for them."""

import contextlib
import functools
import os
import pickle
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from schemas.errors import StoreError
from schemas.jobs import StageSpec
from workers.data.batches import Batch
from workers.data.streams import ExampleStream
from workers.data.user_dataset import DatasetStream, open_dataset
from workers.runtime.process import init_child_process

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


_STEPS_AHEAD, _MAX_STEPS_AHEAD = 4, 24
_BYTES_AHEAD = 2**27
READ_CONCURRENCY = 16


class PreparedBatchSource:
    def __init__(
        self, stream_of: Callable[[int | None], ExampleStream], device: torch.device, step_bytes: int, *, slow: bool
    ) -> None:
        # Fetches come in bursts, which small batches can afford to ride out.
        self.steps_ahead = (
            min(max(_BYTES_AHEAD // step_bytes, _STEPS_AHEAD), _MAX_STEPS_AHEAD) if slow else _STEPS_AHEAD
        )
        self._stream_of, self._device = functools.lru_cache(2)(stream_of), device
        self._steps = ThreadPoolExecutor(_STEPS_AHEAD if slow else 1)
        self._readers = ThreadPoolExecutor(READ_CONCURRENCY) if slow else None

    def _load(self, stream: ExampleStream, passes: MicroBatches) -> list[Any]:
        return [stream.batch(positions, self._readers).pinned_for(self._device) for positions in passes.positions]

    def now(self, passes: MicroBatches) -> list[Any]:
        return self._load(self._stream_of(passes.phase), passes)

    def soon(self, passes: MicroBatches) -> Future[list[Any]]:
        return self._steps.submit(self._load, self._stream_of(passes.phase), passes)

    def close(self) -> None:
        for pool in filter(None, (self._steps, self._readers)):
            pool.shutdown(wait=False, cancel_futures=True)


class _DatasetReader:
    def __init__(self, spec: StageSpec, drops_captions: bool) -> None:
        dataset = open_dataset(spec)
        self._stream_of = functools.lru_cache(2)(
            lambda phase: DatasetStream(dataset, spec, phase=phase, drops_captions=drops_captions)
        )

    def load(self, passes: MicroBatches) -> list[Any]:
        return list(map(self._stream_of(passes.phase).batch, passes.positions))


class DatasetBatchSource:
    """Never in threads, which would share the global generators with the model."""

    def __init__(self, spec: StageSpec, workers: int, *, drops_captions: bool) -> None:
        self._recipe, self.steps_ahead = (spec, drops_captions), 2 * workers
        self._pool: Any = None
        if workers:
            from loky import ProcessPoolExecutor

            # loky would take a data set in memory for a leak, and replace its process.
            settings = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e15"}
            arguments = (os.getpid(), pickle.dumps(self._recipe))
            self._pool = ProcessPoolExecutor(workers, initializer=_settle, initargs=arguments, env=settings)

    @functools.cached_property
    def _reader(self) -> _DatasetReader:
        return _DatasetReader(*self._recipe)

    def now(self, passes: MicroBatches) -> list[Any]:
        return self.soon(passes).result() if self._pool else self._reader.load(passes)

    def soon(self, passes: MicroBatches) -> Future[list[Any]]:
        future: Future[list[Any]] = self._pool.submit(_load_here, passes)
        return future

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(kill_workers=True)


_recipes: list[bytes] = []


def _settle(parent: int, recipe: bytes) -> None:
    init_child_process(parent)
    _recipes.append(recipe)


@functools.cache
def _own_reader() -> _DatasetReader:
    """Not made in `_settle`, where an error would be lost."""
    return _DatasetReader(*pickle.loads(_recipes[0]))


def _load_here(passes: MicroBatches) -> list[Any]:
    return _own_reader().load(passes)
