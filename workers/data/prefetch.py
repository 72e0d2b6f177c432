"""Where a loader's batches are made: prepared data in threads, and the user's own data set in processes."""

import functools
import os
import pickle
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from schemas.jobs import StageSpec
from workers.data.loader import MicroBatches
from workers.data.streams import ExampleStream
from workers.data.user_dataset import DatasetStream, open_dataset
from workers.runtime.process import init_child_process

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
