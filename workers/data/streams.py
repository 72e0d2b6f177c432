"""Reads the examples at given positions of a stage's training from prepared data.

The example at a position depends on nothing but the data, the seed, the stage's name and that position.
"""

import math
from concurrent.futures import Executor
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from schemas.config.data import Source
from schemas.config.shapes import Framing, Shape
from schemas.jobs import StageSpec
from workers.data.batches import Batch, BatchItem, Crops, collate, example_seed
from workers.data.buckets import BucketOrder, runs_of_one_bucket
from workers.data.curriculum import prepared_rows
from workers.data.degradations import with_degraded_inputs
from workers.data.pixels import MAX_RAW_SIZE, WHOLE, Pixels, Window
from workers.data.preparation.keys import encoder_key
from workers.data.preparation.requirements import DataRequirements, LatentUse
from workers.data.prepared_data import PreparedData, PreparedPart
from workers.data.sampler import Mixture, Order, block_rows, examples_in_use
from workers.encoders import normal_prompt
from workers.encoders.padding import TextMask
from workers.runtime.keyed_random import derive, uniform

# Below this share of a source, fetching an example's neighbours would mostly push wanted pages out of the cache.
_SPARSE_FRACTION = 1 / 8


class _SourceStream:
    """The rows of one source, shuffled anew for each epoch."""

    def __init__(
        self, part: PreparedPart, rows: NDArray[np.intp], source: Source, image_bytes: int, *key: int | str
    ) -> None:
        self.source, self.part, self.rows = source, part, rows
        self.block_rows = block_rows(len(rows), image_bytes)
        self.is_sparse = len(rows) < _SPARSE_FRACTION * part.count
        self._order = Order(part.block_sizes(rows, self.block_rows), self.block_rows, *key)

    def row(self, position: int) -> int:
        return int(self.rows[self._order[position]])


class ExampleStream:
    """Mixes a stage's sources into one endless sequence. A `fixed_set` has no seed and no augmentation."""

    def __init__(
        self,
        data: PreparedData,
        spec: StageSpec,
        fixed_set: str | None = None,
        *,
        phase: int | None = None,
        drops_captions: bool = True,
    ) -> None:
        start, stage = spec.start, spec.name
        self._data = data
        self._encoder = spec.encoder
        self._encoder_key = encoder_key(spec.encoder) if spec.encoder else ""
        self._has_captions = start.encoder is not None
        self._text_mask = TextMask(spec.encoder) if start.config.masks_text else None
        self._framing = start.config.framing(stage)
        self._input_framing = start.config.input_framing(stage)
        self._example = spec.example
        self._stage = spec.config
        self._key: tuple[int | str, ...] = (start.config.seed, stage)
        self._dropout = self._stage.diffusion.caption_dropout if drops_captions else 0
        self._is_fixed = fixed_set is not None
        # The built-in model trains only on its crops or latents. Evaluation and any other model get whole images.
        is_built_in = self._stage.model.backbone is not None and not self._stage.model.runs_user_code
        self._reads_a_part = (
            is_built_in and not self._is_fixed and bool(self._stage.crop_size or self._stage.autoencoder)
        )
        selections, sources = data.dataset.training[stage], start.config.sources_of(stage).training
        if fixed_set is not None:
            self._key = ("fixed",)
            self._dropout = 0
            sources = [source.model_copy(update={"flip": False}) for source in sources]
            if held_out := data.dataset.held_out[stage].get(fixed_set):
                parts = DataRequirements(start.config).parts
                selections, sources = held_out, [parts[chosen.part].source for chosen in held_out]

        order_key: tuple[int | str, ...] = self._key
        self._first = 0
        if phase is None:
            rows = [data.part(chosen.part).rows(chosen) for chosen in selections]
        else:  # a phase begins with a whole epoch of its own examples
            rows = prepared_rows(data, self._stage, phase)
            order_key = (*self._key, f"phase {phase}")
            examples = sum(chosen.count for chosen in selections)
            self._first = self._stage.curriculum[phase].first_position(self._stage.batch_size, examples)
        image_bytes = math.prod(spec.example.shape)
        self._streams = []
        for number, (chosen, source_rows, source) in enumerate(zip(selections, rows, sources, strict=True)):
            key = (*order_key, f"source {number}") if number else order_key
            if len(source_rows):
                self._streams.append(_SourceStream(data.part(chosen.part), source_rows, source, image_bytes, *key))
        in_use = sum(examples_in_use(len(stream.rows), image_bytes) for stream in self._streams)
        compression = 2 if self._stage.side > MAX_RAW_SIZE else 1
        self.fits_cache = data.cache is None or in_use * image_bytes / compression <= data.cache.limit
        """If it is false, examples are fetched singly, as the rest of a block would be evicted before its use."""
        self.weights = [stream.source.weight or len(stream.rows) for stream in self._streams]
        self._mixture = Mixture(self.weights)
        self._by_bucket = None
        if len(self._framing.shapes) > 1 and not self._is_fixed:  # the first few of a fixed set must be a fair sample
            self._by_bucket = BucketOrder(
                lambda position: self._bucket(*self._locate_unsorted(position)),
                self._first,
                sum(len(stream.rows) for stream in self._streams),
                self._stage.batch_size,
            )

    def locate(self, position: int) -> tuple[int, int]:
        """Returns the index of the example's source, and its row there."""
        return self._locate_unsorted(self._by_bucket[position] if self._by_bucket else position)

    def _locate_unsorted(self, position: int) -> tuple[int, int]:
        number, within = self._mixture[position - self._first]
        return number, self._streams[number].row(within)

    def _bucket(self, number: int, row: int) -> int:
        return self._streams[number].part.bucket(row, self._framing)

    def of_one_shape(self, positions: range) -> list[range]:
        """Splits positions where the images' shape changes, since a batch has only one."""
        if len(self._framing.shapes) == 1:
            return [positions]
        return runs_of_one_bucket(positions, lambda position: self._bucket(*self.locate(position)))

    def label(self, position: int) -> str:
        """Returns the caption of the example at this position, if the run has text."""
        number, row = self.locate(position)
        return self._caption(self._streams[number], row, position) if self._has_captions else ""

    def _caption(self, stream: _SourceStream, row: int, position: int) -> str:
        captions = stream.part.captions(row)
        return captions[derive(*self._key, position, "caption") % len(captions)] if captions else ""

    def batch(self, positions: range, readers: Executor | None = None) -> Batch:
        items = list((readers.map if readers else map)(self._item, positions))
        batch = collate(items, positions, self._key, self._encoder, self._text_mask)
        batch = with_degraded_inputs(batch, None if self._is_fixed else self._stage.degradations)
        if self._reads_a_part:
            return replace(batch, cropped_from=self._framing.shapes[self._bucket(*self.locate(positions.start))])
        return batch

    def _item(self, position: int) -> BatchItem:
        number, row = self.locate(position)
        stream = self._streams[number]
        example = self._example
        flipped = stream.source.flip and derive(*self._key, position, "flip") % 2 == 1
        # An evaluation reads a few examples from all over the data.
        alone = self._is_fixed or stream.is_sparse or not self.fits_cache

        page_rows = 1 if alone else stream.block_rows
        shape = stream.part.shape(row, self._framing)

        def pixels(framing: Framing, window: Window = WHOLE) -> Pixels:
            stored = stream.part.pixels(row, framing, example.channels, page_rows, window)
            return stored[:, ::-1] if flipped else stored

        low = pixels(self._input_framing) if self._input_framing else None
        latents = None
        if autoencoder := self._stage.autoencoder:
            flat = stream.part.latents(row, LatentUse(self._framing, autoencoder, flipped).name, page_rows)
            latents = flat.reshape(-1, *(side // self._stage.latent_factor for side in shape))
        if not self._reads_a_part:
            image = pixels(self._framing)
        elif autoencoder:
            image = np.empty((0, 0, example.channels), np.uint8)
        else:
            image = pixels(self._framing, self._window(position, shape, low, flipped=flipped))
        columns = stream.part.columns(row) if self._stage.model.runs_user_code else {}
        return BatchItem(image, low, *self._text(stream, row, position, alone=alone), columns, latents)

    def _window(self, position: int, whole: Shape, low: Pixels | None, *, flipped: bool) -> Window:
        """Returns the part of the stored image that the example trains on."""
        crops = Crops.of(self._stage, whole, None if low is None else low.shape)
        top, left = crops.corner(example_seed(self._key, position))
        height, width = crops.shape
        if flipped:  # the corner is that of the flipped image
            left = whole[1] - width - left
        return slice(top, top + height), slice(left, left + width)

    def _text(self, stream: _SourceStream, row: int, position: int, *, alone: bool) -> tuple[str, bytes | str | None]:
        if self._encoder is None:
            return "", None
        prompt = ""
        if uniform(*self._key, position, "drop") >= self._dropout:
            if not stream.source.embeddings:
                prompt = normal_prompt(self._caption(stream, row, position), self._encoder)
            elif stored := stream.part.own_embedding(row, derive(*self._key, position, "caption"), alone=alone):
                return "", stored
        if not self._encoder.source:
            return prompt, None
        if self._data.dataset.embedding_mode == "computed":
            return prompt, prompt
        key = self._encoder_key
        return prompt, self._data.common_embedding(prompt, key) or stream.part.embedding(row, prompt, key, alone=alone)
