"""Opens the fixed sets of examples that a stage is evaluated on."""

import functools
import hashlib
from collections.abc import Iterable
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from schemas.config.evaluation import TRAINING_SET
from schemas.errors import UsageError, suggest
from schemas.jobs import StageSpec
from schemas.records.run import Encoder, digest
from workers.data.batches import Batch, Encode
from workers.data.fingerprint import fingerprint
from workers.data.preparation.keys import encoder_key
from workers.data.prepared_data import PreparedData
from workers.data.streams import ExampleStream
from workers.data.user_dataset import DatasetStream, open_dataset
from workers.runtime.global_rng import HOST

# A validation reads this many by default. Hashing all of a large set would cost more than evaluating on it.
_MAX_HASHED_EXAMPLES = 512
_READ_BATCH_SIZE = 16


@dataclass(frozen=True)
class EvalSet:
    """An endless stream of examples in a shuffled order that is the same for every checkpoint and seed."""

    name: str
    stream: ExampleStream | DatasetStream
    count: int
    source: str  # a digest of all the data that the set is selected from
    encoder: Encoder | None
    encode: Encode
    data: PreparedData | None = None
    readers: Executor | None = None

    def batch(self, positions: range) -> Any:
        """Returns the examples at these positions, which must be of one shape, encoded and in host memory."""
        batch = self.stream.batch(positions, self.readers)
        return batch.encoded(self.encode).to(HOST) if isinstance(batch, Batch) else batch

    def of_one_shape(self, chunks: Iterable[range]) -> list[range]:
        return [part for chunk in chunks for part in self.stream.of_one_shape(chunk)]

    @functools.cached_property
    def identity(self) -> str:
        """A digest of the set's own examples, which does not change when other images of their source do."""
        if not isinstance(self.stream, ExampleStream):
            return self.source
        contents = hashlib.sha256(str(self.count).encode())
        positions = range(min(self.count, _MAX_HASHED_EXAMPLES))
        chunks = (positions[first : first + _READ_BATCH_SIZE] for first in positions[::_READ_BATCH_SIZE])
        for chunk in self.of_one_shape(chunks):
            contents.update(self.stream.batch(chunk, self.readers).pixels.numpy().tobytes())
            contents.update(digest(list(map(self.stream.label, chunk))).encode())
        return contents.hexdigest()

    def empty_text(self) -> Tensor | None:
        """Returns the embedding of the empty caption, as training saw it."""
        if self.encoder is None:
            return None
        shape = (1, self.encoder.max_tokens, self.encoder.dim)
        if not self.encoder.source:
            return torch.zeros(shape)
        if cached := self.data and self.data.common_embedding("", encoder_key(self.encoder)):
            return torch.frombuffer(bytearray(cached), dtype=torch.float16).view(shape).float()
        return self.encode([""]).half().float().cpu()


def prepared_eval_set(
    data: PreparedData, spec: StageSpec, name: str, encode: Encode, readers: Executor | None
) -> EvalSet:
    dataset, stage = data.dataset, spec.name
    sets = {TRAINING_SET: dataset.training[stage]} | dataset.held_out[stage]
    if name not in sets:
        raise UsageError(f"Stage '{stage}' has no set '{name}'. {suggest(name, sets)}")
    stream = ExampleStream(data, spec, fixed_set=name)
    parts = [(chosen.mask.sha256, dataset.parts[chosen.part].contents) for chosen in sets[name]]
    size = spec.start.config.framing(stage).name
    source = digest([[(mask, part["captions"], part[size]) for mask, part in parts], stream.weights])
    count = sum(chosen.count for chosen in sets[name])
    return EvalSet(name, stream, count, source, spec.encoder, encode, data, readers)


def user_eval_set(spec: StageSpec, name: str, encode: Encode) -> EvalSet:
    """Opens a set of the user's `dataset`. Its target, options and length identify it, and an instance's examples."""
    dataset = open_dataset(spec, name)
    config = spec.config
    assert config.dataset is not None
    options = config.dataset.options | config.dataset.validation.get(name, {})
    source = digest([config.dataset.target.rpartition(":")[2], options, len(dataset), config.image_size])
    stream = DatasetStream(dataset, spec, fixed=True)
    if name in config.dataset.sets_of_objects:
        source = fingerprint(stream, len(dataset))
    return EvalSet(name, stream, len(dataset), source, spec.encoder, encode)
