"""Loads a worker's batches ahead of its steps: prepared data in threads, and a user's dataset in processes."""

import contextlib
import functools
import os
import pickle
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

import torch

from schemas.errors import StoreError
from schemas.jobs import StageSpec
from workers.data.batches import Batch, Encode
from workers.data.streams import ExampleStream
from workers.data.user_dataset import DatasetStream, open_dataset
from workers.runtime.process import init_child_process

READ_CONCURRENCY = 16
_INITIAL_STEPS_AHEAD = 3
_STEPS_AHEAD, _MAX_STEPS_AHEAD = 4, 24
_PREFETCH_BYTES = 2**27


class MicroBatches(NamedTuple):
    """The positions of each of a worker's micro-batches in one step, and the step's curriculum phase."""

    positions: tuple[range, ...]
    phase: int | None = None


class BatchSource(Protocol):
    """Loads a step's micro-batches, either blocking with `load` or in the background with `submit`."""

    steps_ahead: int

    def load(self, step: MicroBatches) -> list[Any]: ...

    def submit(self, step: MicroBatches) -> Future[list[Any]]: ...

    def close(self) -> None: ...


class Loader:
    """Prefetches a stage's batches. It lasts from job to job, so that a job's first batches are ready too."""

    def __init__(self, source: BatchSource, encode: Encode, examples: int) -> None:
        self._source, self._encode = source, encode
        self._prefetched: dict[MicroBatches, Future[list[Any]]] = {}
        self.examples = examples  # in one epoch
        self.waited = 0.0  # the total number of seconds that `step` has waited for batches

    def _encoded(self, batches: list[Any]) -> list[Any]:
        return [batch.encoded(self._encode) if isinstance(batch, Batch) else batch for batch in batches]

    def load(self, step: MicroBatches) -> list[Any]:
        return self._encoded(self._source.load(step))

    def prefetch(self, step_at: Callable[[int], MicroBatches]) -> None:
        """Starts loading the first steps' batches, which are the slowest, while the model is being built."""
        for step in map(step_at, range(min(self._source.steps_ahead, _INITIAL_STEPS_AHEAD))):
            self._prefetched[step] = self._prefetched.get(step) or self._source.submit(step)

    def step(self, step_at: Callable[[int], MicroBatches]) -> list[Any]:
        """Returns the current step's batches. `step_at(n)` describes the step that lies `n` steps ahead.

        A micro-batch with images of several shapes comes as several batches.
        """
        began = time.monotonic()
        wanted = list(map(step_at, range(self._source.steps_ahead + 1)))
        for stale in self._prefetched.keys() - set(wanted):
            self._prefetched.pop(stale).cancel()
        batches = None
        with contextlib.suppress(StoreError):  # a prefetch may have failed in an outage that is over
            if future := self._prefetched.pop(wanted[0], None):
                batches = future.result()
        batches = batches or self._source.load(wanted[0])
        # Prefetching comes last, so that a first step does not queue behind the later ones.
        self._prefetched = {step: self._prefetched.get(step) or self._source.submit(step) for step in wanted[1:]}
        self.waited += time.monotonic() - began
        return self._encoded(batches)

    def close(self) -> None:
        self._source.close()


class PreparedBatchSource:
    """Reads prepared data in threads. `slow` data, which are remote or compressed, get more of them."""

    def __init__(
        self, stream_of: Callable[[int | None], ExampleStream], device: torch.device, step_bytes: int, *, slow: bool
    ) -> None:
        # Downloads come in bursts, which a longer queue smooths out if the batches are small enough.
        fitting = min(max(_PREFETCH_BYTES // step_bytes, _STEPS_AHEAD), _MAX_STEPS_AHEAD)
        self.steps_ahead = fitting if slow else _STEPS_AHEAD
        self._stream_of = functools.lru_cache(2)(stream_of)
        self._device = device
        self._steps = ThreadPoolExecutor(_STEPS_AHEAD if slow else 1)
        self._readers = ThreadPoolExecutor(READ_CONCURRENCY) if slow else None

    def _load(self, stream: ExampleStream, step: MicroBatches) -> list[Any]:
        parts = (part for positions in step.positions for part in stream.of_one_shape(positions))
        return [stream.batch(part, self._readers).pinned_for(self._device) for part in parts]

    def load(self, step: MicroBatches) -> list[Any]:
        return self._load(self._stream_of(step.phase), step)

    def submit(self, step: MicroBatches) -> Future[list[Any]]:
        return self._steps.submit(self._load, self._stream_of(step.phase), step)

    def close(self) -> None:
        for pool in filter(None, (self._steps, self._readers)):
            pool.shutdown(wait=False, cancel_futures=True)


class _DatasetReader:
    def __init__(self, spec: StageSpec, dropout: float) -> None:
        stream_of = functools.partial(DatasetStream, open_dataset(spec), spec, dropout=dropout)
        self._stream_of = functools.lru_cache(2)(stream_of)

    def load(self, step: MicroBatches) -> list[Any]:
        return list(map(self._stream_of(phase=step.phase).batch, step.positions))


class DatasetBatchSource:
    """Reads a user's dataset in this thread or in processes. Other threads would share the model's global RNG."""

    def __init__(self, spec: StageSpec, workers: int, *, drops_captions: bool) -> None:
        self.steps_ahead = 2 * workers
        self._arguments = (spec, spec.config.diffusion.caption_dropout if drops_captions else 0)
        self._pool: Any = None
        if workers:
            from loky import ProcessPoolExecutor

            # loky would mistake a dataset in memory for a leak, and replace its process.
            settings = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e15"}
            arguments = (os.getpid(), pickle.dumps(self._arguments))
            self._pool = ProcessPoolExecutor(workers, initializer=_init_process, initargs=arguments, env=settings)

    @functools.cached_property
    def _reader(self) -> _DatasetReader:
        return _DatasetReader(*self._arguments)

    def load(self, step: MicroBatches) -> list[Any]:
        return self.submit(step).result() if self._pool else self._reader.load(step)

    def submit(self, step: MicroBatches) -> Future[list[Any]]:
        future: Future[list[Any]] = self._pool.submit(_load_in_process, step)
        return future

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(kill_workers=True)


_reader_arguments: list[bytes] = []


def _init_process(parent: int, arguments: bytes) -> None:
    init_child_process(parent)
    _reader_arguments.append(arguments)


@functools.cache
def _process_reader() -> _DatasetReader:
    """Opens the dataset on first use, since an error in the process's initializer would be lost."""
    return _DatasetReader(*pickle.loads(_reader_arguments[0]))


def _load_in_process(step: MicroBatches) -> list[Any]:
    return _process_reader().load(step)
