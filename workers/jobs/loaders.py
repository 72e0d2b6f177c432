"""Keeps a worker's prepared data, loaders, evaluation sets and text encoders from job to job."""

import functools
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from rich.filesize import decimal
from torch import Tensor

from schemas.config.evaluation import TRAINING_SET
from schemas.errors import RunError
from schemas.jobs import StageSpec, WorkerConfig
from schemas.log import logger
from schemas.records.run import Encoder, Start
from workers.data.eval_sets import EvalSet, prepared_eval_set, user_eval_set
from workers.data.loader import READ_CONCURRENCY, BatchSource, DatasetBatchSource, Loader, PreparedBatchSource
from workers.data.pixels import MAX_RAW_SIZE
from workers.data.preparation.keys import encoder_key
from workers.data.preparation.text import embedding_bytes
from workers.data.prepared_data import PreparedData
from workers.data.streams import ExampleStream
from workers.encoders import open_text_encoder
from workers.encoders.base import TextEncoder
from workers.stages.build import make_stage
from workers.store.prepared import PreparedStore


def _is_slow_to_read(data: PreparedData, spec: StageSpec) -> bool:
    """Returns whether the stage's examples must be fetched or decompressed, which is worth threads."""
    return data.cache is not None or spec.config.side > MAX_RAW_SIZE


class LoaderCache:
    """Opens loaders and evaluation sets on first use. It serves the jobs of one start."""

    def __init__(self, worker_config: WorkerConfig, device: torch.device) -> None:
        self._worker_config, self._device = worker_config, device
        self._data: PreparedData | None = None
        self._encoders: dict[str, TextEncoder] = {}
        self._loaders: dict[str, Loader] = {}
        self._sets: dict[tuple[str, str], EvalSet] = {}
        self._readers = ThreadPoolExecutor(READ_CONCURRENCY)

    def loader(self, spec: StageSpec) -> Loader:
        if spec.name not in self._loaders:
            start, config = spec.start, spec.config
            drops_captions = make_stage(spec).drops_captions
            encode = functools.partial(self._encode, spec.encoder)
            source: BatchSource
            if config.dataset:
                source = DatasetBatchSource(spec, config.dataset.workers, drops_captions=drops_captions)
                examples = start.own_examples[spec.name]
            else:
                data = self._open(start)
                slow = _is_slow_to_read(data, spec)
                example_bytes = math.prod(spec.example.shape) + (embedding_bytes(spec.encoder) if spec.encoder else 0)
                stream_of = functools.partial(self._stream, spec, drops_captions)
                source = PreparedBatchSource(stream_of, self._device, example_bytes * config.batch_size, slow=slow)
                examples = data.dataset.examples()[spec.name]
            self._loaders[spec.name] = Loader(source, encode, examples)
        return self._loaders[spec.name]

    def _stream(self, spec: StageSpec, drops_captions: bool, phase: int | None) -> ExampleStream:
        data = self._open(spec.start)
        stream = ExampleStream(data, spec, phase=phase, drops_captions=drops_captions)
        if data.cache and not stream.fits_cache:
            logger.warning(
                f"{spec.name}: the cache of {decimal(data.cache.limit)} is smaller than what the stage reads at a "
                "time, so it fetches single examples. Raise `data.cache_size`; `cascade plan` says to what."
            )
        return stream

    def eval_set(self, spec: StageSpec, name: str) -> EvalSet:
        if (spec.name, name) not in self._sets:
            encode = functools.partial(self._encode, spec.encoder)
            if spec.config.dataset:
                self._sets[spec.name, name] = user_eval_set(spec, name, encode)
            else:
                data = self._open(spec.start)
                readers = self._readers if _is_slow_to_read(data, spec) else None
                self._sets[spec.name, name] = prepared_eval_set(data, spec, name, encode, readers)
        return self._sets[spec.name, name]

    def validation_sets(self, spec: StageSpec) -> list[str]:
        """Returns the sets' names. If nothing is held out, the training set still shows whether the stage learns."""
        dataset = spec.config.dataset
        sets = dataset.validation if dataset else self._open(spec.start).dataset.held_out.get(spec.name, {})
        return list(sets) or [TRAINING_SET]

    def _open(self, start: Start) -> PreparedData:
        if self._data is None:
            store = PreparedStore.of(self._worker_config)
            dataset = store.dataset(start.dataset)
            if dataset is None or not dataset.parts:
                raise RunError(
                    f"The prepared data are not in {store.location}. If they have moved, give a config with their new "
                    "place as `data.prepared`. Otherwise train again, which prepares them from the images."
                )
            self._data = PreparedData(store, dataset, self._worker_config)
        return self._data

    def _encode(self, encoder: Encoder | None, prompts: Sequence[str]) -> Tensor:
        assert encoder is not None
        if (key := encoder_key(encoder)) not in self._encoders:
            self._encoders[key] = open_text_encoder(encoder, self._device, half=True)
        return self._encoders[key].encode_on_device(prompts)

    def close(self) -> None:
        self._readers.shutdown(wait=False, cancel_futures=True)
        for loader in self._loaders.values():
            loader.close()
