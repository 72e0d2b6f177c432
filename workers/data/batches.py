"""The examples at given positions of a stage's training.

What stands at a position depends on nothing but the data, the seed, the stage's name and that position.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from schemas.data import Source
from schemas.prepared import Selection
from schemas.records import Start
from workers.data.order import Mixture, Order, block_rows, examples_in_use
from workers.data.pixels import LARGEST_RAW_SIZE, Pixels
from workers.data.preparation.needs import Needs
from workers.data.prepared_data import PreparedData
from workers.models.prompts import normal_prompt
from workers.randomness import derive, uniform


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
    to_encode: Mapping[int, str] = field(default_factory=dict)
    """The captions that have no cached embedding, by their places in the batch."""

    def _mapped(self, move: Callable[[Tensor], Tensor]) -> "Batch":
        low, text = (None if t is None else move(t) for t in (self.low_resolution, self.text))
        return replace(self, images=move(self.images), low_resolution=low, text=text)

    def part(self, places: slice) -> "Batch":
        """Of a batch that is encoded."""
        return replace(self._mapped(lambda t: t[places]), positions=self.positions[places], seeds=self.seeds[places])

    def pinned_for(self, device: torch.device) -> "Batch":
        if device.type != "cuda":
            return self
        with torch.cuda.device(device):  # a new thread would otherwise open a context on the first GPU
            return self._mapped(lambda tensor: tensor.pin_memory())

    def to(self, device: torch.device) -> "Batch":
        return self._mapped(lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"))

    def encoded(self, encode: Callable[[Sequence[str]], Tensor]) -> "Batch":
        """With all of its text, on the encoder's device."""
        if not self.to_encode:
            return self
        text = encode(list(self.to_encode.values())).half()
        if self.text is not None:
            places = torch.tensor(list(self.to_encode), device=text.device)
            text = self.text.to(text.device).index_copy(0, places, text)
        return replace(self, text=text, to_encode={})


class _Drawn(NamedTuple):
    image: Pixels
    low_resolution: Pixels | None
    text: bytes | str | None
    """An embedding, or a caption to encode."""


class _Stream:
    """The epochs of one source."""

    def __init__(
        self, data: PreparedData, selection: Selection, source: Source, image_bytes: int, *key: int | str
    ) -> None:
        self.source, self.part = source, data.part(selection.part)
        self.block_rows = block_rows(selection.count, image_bytes)
        self._rows = self.part.rows(selection)
        self._order = Order(self.part.block_sizes(self._rows, self.block_rows), self.block_rows, *key)

    def row(self, position: int) -> int:
        return int(self._rows[self._order[position]])


class ExampleStream:
    def __init__(self, data: PreparedData, start: Start, stage: str, fixed_set: str | None = None) -> None:
        """A `fixed_set` is for measuring: it follows no seed, and has no flips and no dropped captions."""
        self._data = data
        self._encoder = start.encoder
        self._channels = start.config.data.channels
        self._stage = start.config.stage(stage)
        self._below = start.config.stage(self._stage.upsamples) if self._stage.upsamples else None
        self._key: tuple[int | str, ...] = (start.config.seed, stage)
        self._dropout = self._stage.diffusion.caption_dropout
        selections, sources = data.dataset.training[stage], start.config.feed(stage).training
        if fixed_set is not None:
            self._key, self._dropout = ("fixed",), 0
            sources = [source.model_copy(update={"flip": False}) for source in sources]
            if held_out := data.dataset.held_out[stage].get(fixed_set):
                parts = Needs(start.config).parts
                selections, sources = held_out, [parts[chosen.part].source for chosen in held_out]
        image_bytes = self._stage.image_size**2 * self._channels
        self._streams = [
            _Stream(data, selection, source, image_bytes, *self._key, *([f"source {number}"] if number else []))
            for number, (selection, source) in enumerate(zip(selections, sources, strict=True))
        ]
        in_use = sum(examples_in_use(chosen.count, image_bytes) for chosen in selections)
        compression = 2 if self._stage.image_size > LARGEST_RAW_SIZE else 1
        self.fits_cache = data.cache is None or in_use * image_bytes / compression <= data.cache.limit
        """If not, a block's other examples would be gone before their turn, and are not fetched with it."""
        self.weights = [source.weight or chosen.count for source, chosen in zip(sources, selections, strict=True)]
        self._mixture = Mixture(self.weights)

    def place(self, position: int) -> tuple[int, int]:
        """The number of its source, and its row there."""
        number, within = self._mixture[position]
        return number, self._streams[number].row(within)

    def label(self, position: int) -> str:
        """The caption that it is drawn with, if the run has text."""
        number, row = self.place(position)
        return self._caption(self._streams[number], row, position) if self._encoder else ""

    def _caption(self, stream: _Stream, row: int, position: int) -> str:
        captions = stream.part.captions(row)
        return captions[derive(*self._key, position, "caption") % len(captions)] if captions else ""

    def batch(self, positions: range, readers: Executor | None = None) -> Batch:
        drawn = list((readers.map if readers else map)(self._draw, positions))
        lows = [example.low_resolution for example in drawn if example.low_resolution is not None]
        to_encode = {place: example.text for place, example in enumerate(drawn) if isinstance(example.text, str)}
        return Batch(
            positions=positions,
            seeds=[derive(*self._key, position, "example") for position in positions],
            images=_stacked([example.image for example in drawn]),
            low_resolution=_stacked(lows) if lows else None,
            text=self._cached_text(drawn) if len(to_encode) < len(drawn) else None,
            to_encode=to_encode,
        )

    def _cached_text(self, drawn: list[_Drawn]) -> Tensor | None:
        if self._encoder is None:
            return None
        text = np.zeros((len(drawn), self._encoder.max_tokens * self._encoder.dim), np.float16)
        for place, example in enumerate(drawn):
            if isinstance(example.text, bytes):
                text[place] = np.frombuffer(example.text, np.float16)
        return torch.from_numpy(text).view(len(drawn), self._encoder.max_tokens, self._encoder.dim)

    def _draw(self, position: int) -> _Drawn:
        number, row = self.place(position)
        stream = self._streams[number]
        direction = -1 if stream.source.flip and derive(*self._key, position, "flip") % 2 else 1

        def pixels(size: int) -> Pixels:
            page_rows = stream.block_rows if self.fits_cache else 1
            return stream.part.pixels(row, size, self._channels, page_rows)[:, ::direction]

        low = pixels(self._below.image_size) if self._below else None
        return _Drawn(pixels(self._stage.image_size), low, self._text(stream, row, position))

    def _text(self, stream: _Stream, row: int, position: int) -> bytes | str | None:
        """None stands for zeros."""
        if self._encoder is None:
            return None
        prompt = ""
        if uniform(*self._key, position, "drop") >= self._dropout:
            if not stream.source.embeddings:
                prompt = normal_prompt(self._caption(stream, row, position))
            elif own := stream.part.own_embedding(row, derive(*self._key, position, "caption")):
                return own
        if not self._encoder.source:
            return None
        if self._data.dataset.embedding_mode == "computed":
            return prompt
        return self._data.common_embedding(prompt) or stream.part.embedding(row, prompt)


def _stacked(images: list[Pixels]) -> Tensor:
    """In the order of its axes, whatever the images' own: strides decide which kernels run."""
    return torch.from_numpy(np.stack(images, out=np.empty((len(images), *images[0].shape), np.uint8)))
