"""What a worker keeps from job to job to feed its stages: the prepared data, their loaders, and the text encoder."""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from rich.filesize import decimal
from torch import Tensor

from schemas.config.evaluation import TRAINING_SET
from schemas.errors import RunError
from schemas.jobs import WorkerConfig
from schemas.log import logger
from schemas.records.run import Encoder, Start
from workers.data.eval_sets import FixedExamples, own_examples, prepared_examples
from workers.data.loader import Loader
from workers.data.pixels import LARGEST_RAW_SIZE
from workers.data.prefetch import READ_CONCURRENCY, DatasetBatchSource, PreparedBatchSource
from workers.data.preparation.text import embedding_bytes
from workers.data.prepared_data import PreparedData
from workers.data.streams import ExampleStream
from workers.encoders.t5 import TextEncoder, half_precision
from workers.stages.create import make_stage
from workers.store.prepared import PreparedStore


class LoaderCache:
    """For the jobs of one start."""

    def __init__(self, worker_config: WorkerConfig, device: torch.device) -> None:
        self._worker_config, self._device = worker_config, device
        self._data: PreparedData | None = None
        self._encoder: TextEncoder | None = None
        self._loaders: dict[str, Loader] = {}
        self._sets: dict[tuple[str, str], FixedExamples] = {}
        self._readers = ThreadPoolExecutor(READ_CONCURRENCY)

    def loader(self, start: Start, stage: str) -> Loader:
        if stage not in self._loaders:
            config, drops = start.config.stage(stage), make_stage(start, stage).drops_captions
            encode = functools.partial(self._encode, start.encoder)
            if config.dataset:
                own = DatasetBatchSource(start, stage, config.dataset.workers, drops_captions=drops)
                self._loaders[stage] = Loader(own, encode, start.own_examples[stage])
            else:
                data = self._open(start)
                slow = data.cache is not None or config.image_size > LARGEST_RAW_SIZE
                each = config.image_size**2 * start.config.data.channels + (
                    embedding_bytes(start.encoder) if start.encoder else 0
                )
                stream_of = functools.partial(self._stream, start, stage, drops)
                supply = PreparedBatchSource(stream_of, self._device, each * config.batch_size, slow=slow)
                self._loaders[stage] = Loader(supply, encode, data.dataset.examples()[stage])
        return self._loaders[stage]

    def _stream(self, start: Start, stage: str, drops_captions: bool, phase: int | None) -> ExampleStream:
        data = self._open(start)
        stream = ExampleStream(data, start, stage, phase=phase, drops_captions=drops_captions)
        if data.cache and not stream.fits_cache:
            logger.warning(
                f"{stage}: the cache of {decimal(data.cache.limit)} is smaller than what the stage reads at a "
                "time, so it fetches single examples. Raise `data.cache_size`; `cascade plan` says to what."
            )
        return stream

    def fixed_examples(self, start: Start, stage: str, name: str) -> FixedExamples:
        if (stage, name) not in self._sets:
            encode = functools.partial(self._encode, start.encoder)
            if start.config.stage(stage).dataset:
                self._sets[stage, name] = own_examples(start, stage, name, encode)
            else:
                data = self._open(start)
                readers = self._readers if data.cache else None
                self._sets[stage, name] = prepared_examples(data, start, stage, name, encode, readers)
        return self._sets[stage, name]

    def validation_sets(self, start: Start, stage: str) -> list[str]:
        """With nothing held out, the training examples still show whether a stage learns."""
        own = start.config.stage(stage).dataset
        return list(own.validation if own else self._open(start).dataset.held_out.get(stage, {})) or [TRAINING_SET]

    def _open(self, start: Start) -> PreparedData:
        if self._data is None:
            store = PreparedStore.of(self._worker_config)
            dataset = store.dataset(start.dataset)
            if dataset is None or not dataset.parts:
                raise RunError(f"its prepared data are not in {store.location}. Train again, which prepares them.")
            self._data = PreparedData(store, dataset, self._worker_config)
        return self._data

    def _encode(self, encoder: Encoder | None, prompts: Sequence[str]) -> Tensor:
        if self._encoder is None:
            assert encoder is not None
            self._encoder = TextEncoder(encoder, self._device, half_precision(self._device))
        return self._encoder.encode_on_device(prompts)

    def close(self) -> None:
        self._readers.shutdown(wait=False, cancel_futures=True)
        for loader in self._loaders.values():
            loader.close()
