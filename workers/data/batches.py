"""The examples at given positions of a stage's training.

A stage sees an endless stream: epoch after epoch, each a fresh permutation of the training images.
What stands at a position depends on nothing but the seed, the stage's name and that position.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from schemas.records import Dataset, Start
from workers.data.prepare import EMPTY_CAPTION_ROW
from workers.data.tables import TableReader, decode_pixels
from workers.randomness import derive, permutation, uniform
from workers.store.prepared import PreparedStore


@dataclass(frozen=True)
class Batch:
    positions: range
    seeds: list[int]
    """One for each example, so that its noise does not depend on how the batch is split."""
    images: Tensor
    """uint8: example, height, width, channel."""
    low_resolution: Tensor | None
    """The same pictures at the size of the stage that this one upsamples."""
    text: Tensor | None

    def _mapped(self, move: Callable[[Tensor], Tensor]) -> "Batch":
        low, text = (None if t is None else move(t) for t in (self.low_resolution, self.text))
        return Batch(self.positions, self.seeds, move(self.images), low, text)

    def pinned_for(self, device: torch.device) -> "Batch":
        if device.type != "cuda":
            return self
        with torch.cuda.device(device):  # a new thread would otherwise open a context on the first GPU
            return self._mapped(lambda tensor: tensor.pin_memory())

    def to(self, device: torch.device) -> "Batch":
        return self._mapped(lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"))


class PreparedData:
    def __init__(self, store: PreparedStore, dataset: Dataset, scratch: Path) -> None:
        self.id = dataset.id
        self.index = TableReader(store, dataset.index, scratch)
        self.images = {size: TableReader(store, shards, scratch) for size, shards in dataset.images.items()}
        self.embeddings = TableReader(store, dataset.embeddings, scratch)
        self.training_rows = np.flatnonzero(~self.index.column("held_out"))


class ExampleStream:
    def __init__(self, data: PreparedData, start: Start, stage: str) -> None:
        self._data = data
        self._encoder = start.encoder
        self._stage = start.config.stage(stage)
        self._source = start.config.stage(self._stage.upsamples) if self._stage.upsamples else None
        self._key = (start.config.seed, stage)
        length = len(data.training_rows)
        self._order = functools.lru_cache(2)(lambda epoch: permutation(length, start.config.seed, stage, epoch))

    def row(self, position: int) -> int:
        epoch, offset = divmod(position, len(self._data.training_rows))
        return int(self._data.training_rows[self._order(epoch)[offset]])

    def batch(self, positions: range) -> Batch:
        rows = [self.row(position) for position in positions]
        return Batch(
            positions=positions,
            seeds=[derive(*self._key, position, "example") for position in positions],
            images=self._images(rows, self._stage.image_size),
            low_resolution=self._images(rows, self._source.image_size) if self._source else None,
            text=self._text(rows, positions),
        )

    def _images(self, rows: list[int], size: int) -> Tensor:
        table = self._data.images[size]
        return torch.from_numpy(np.stack([decode_pixels(table.cell(row), size) for row in rows]))

    def _text(self, rows: list[int], positions: range) -> Tensor | None:
        if self._encoder is None:
            return None
        cells = (self._data.embeddings.cell(self._caption(*pair)) for pair in zip(rows, positions, strict=True))
        flat = np.stack([np.frombuffer(cell, np.float16) for cell in cells])
        return torch.from_numpy(flat).view(len(rows), self._encoder.max_tokens, self._encoder.dim)

    def _caption(self, row: int, position: int) -> int:
        choices: list[int] = self._data.index.cell(row, "embedding_rows")
        if not choices or uniform(*self._key, position, "drop") < self._stage.diffusion.caption_dropout:
            return EMPTY_CAPTION_ROW
        return choices[derive(*self._key, position, "caption") % len(choices)]
