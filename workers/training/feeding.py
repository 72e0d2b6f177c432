"""What a worker keeps from job to job to feed its stages: the prepared data, their loaders, and the text encoder."""

from collections.abc import Callable, Sequence

import torch
from rich.filesize import decimal
from torch import Tensor

from schemas.errors import RunError
from schemas.jobs import Workplace
from schemas.records import Start
from workers.data.batches import ExampleStream
from workers.data.loader import Loader
from workers.data.pixels import LARGEST_RAW_SIZE
from workers.data.prepared_data import PreparedData
from workers.evaluation.examples import FixedExamples, validation_sets
from workers.models.text import TextEncoder, half_precision
from workers.store.prepared import PreparedStore


class Feeding:
    """For the jobs of one start."""

    def __init__(self, workplace: Workplace, device: torch.device, warn: Callable[[str], None]) -> None:
        self._workplace, self._device, self._warn = workplace, device, warn
        self._data: PreparedData | None = None
        self._encoder: TextEncoder | None = None
        self._loaders: dict[str, Loader] = {}

    def loader(self, start: Start, stage: str) -> Loader:
        if stage not in self._loaders:
            data, size = self._data or self._open(start), start.config.stage(stage).image_size
            stream, slow = ExampleStream(data, start, stage), data.cache is not None or size > LARGEST_RAW_SIZE
            if data.cache and not stream.fits_cache:
                self._warn(
                    f"{stage}: the cache of {decimal(data.cache.limit)} is smaller than what the stage reads at a "
                    "time, so it fetches single examples. Raise `data.cache_size`; `cascade plan` says to what."
                )
            self._loaders[stage] = Loader(stream, self._device, self._encode, slow_reads=slow)
        return self._loaders[stage]

    def fixed_examples(self, start: Start, stage: str, name: str) -> FixedExamples:
        return FixedExamples(self._data or self._open(start), start, stage, name, self._encode)

    def validation_sets(self, start: Start, stage: str) -> list[str]:
        return validation_sets((self._data or self._open(start)).dataset, stage)

    def _open(self, start: Start) -> PreparedData:
        store = PreparedStore.of(self._workplace, self._warn)
        dataset = store.dataset(start.dataset)
        if dataset is None or not dataset.parts:
            raise RunError(f"its prepared data have left {store.location}. Train again, which prepares them anew.")
        if start.encoder and dataset.embedding_mode == "computed":
            self._encoder = TextEncoder(start.encoder, self._device, half_precision(self._device))
        self._data = PreparedData(store, dataset, self._workplace)
        return self._data

    def _encode(self, prompts: Sequence[str]) -> Tensor:
        if self._encoder is None:
            raise RunError("its captions have no embeddings. `cascade prepare CONFIG --repair` makes them.")
        return self._encoder.encode_on_device(prompts)

    def close(self) -> None:
        for loader in self._loaders.values():
            loader.close()
