"""The fixed examples that a stage is measured on."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from schemas.errors import UsageError, suggest
from schemas.evaluation import TRAINING_SET
from schemas.prepared import Dataset
from schemas.records import Start, digest
from workers.data.batches import Batch, ExampleStream
from workers.data.prepared_data import PreparedData


def validation_sets(dataset: Dataset, stage: str) -> list[str]:
    """With nothing held out, the training images still show whether a stage learns."""
    return list(dataset.held_out.get(stage, {})) or [TRAINING_SET]


class FixedExamples:
    """An endless stream in a random order, which is the same for every version and seed."""

    def __init__(
        self, data: PreparedData, start: Start, stage: str, name: str, encode: Callable[[Sequence[str]], Tensor]
    ) -> None:
        dataset, self.name = data.dataset, name
        sets = {TRAINING_SET: dataset.training[stage]} | dataset.held_out[stage]
        if name not in sets:
            raise UsageError(f"Stage '{stage}' has no set '{name}'. {suggest(name, sets)}")
        self._data, self._encoder, self._encode = data, start.encoder, encode
        self.stream = ExampleStream(data, start, stage, fixed_set=name)
        self.count = sum(chosen.count for chosen in sets[name])
        size = str(start.config.stage(stage).image_size)
        parts = [(chosen.mask.sha256, dataset.parts[chosen.part].contents) for chosen in sets[name]]
        self.identity = digest([[(mask, part["captions"], part[size]) for mask, part in parts], self.stream.weights])

    def batch(self, positions: range) -> Batch:
        """In host memory."""
        return self.stream.batch(positions).encoded(self._encode).to(torch.device("cpu"))

    def empty_text(self) -> Tensor | None:
        """The empty caption, as training saw it."""
        if self._encoder is None:
            return None
        shape = (1, self._encoder.max_tokens, self._encoder.dim)
        if not self._encoder.source:
            return torch.zeros(shape, dtype=torch.float16)
        if cached := self._data.common_embedding(""):
            return torch.frombuffer(bytearray(cached), dtype=torch.float16).view(shape)
        return self._encode([""]).half().cpu()
