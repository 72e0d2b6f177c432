"""Defines the batch of images and text that a stage receives, and collates examples into it."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from schemas.config.model_base import ExampleSpec
from schemas.config.shapes import Shape
from schemas.config.stage import StageConfig
from schemas.records.run import Encoder
from workers.data.pixels import Pixels
from workers.encoders.padding import TextMask
from workers.runtime.keyed_random import derive
from workers.runtime.transfer import copy_to

Encode = Callable[[Sequence[str]], Tensor]


def to_unit_range(pixels: Tensor) -> Tensor:
    """Converts uint8 images `[B, H, W, C]` to floats `[B, C, H, W]` in [-1, 1]."""
    return pixels.permute(0, 3, 1, 2).float() / 127.5 - 1


def to_pixels(images: Tensor) -> Tensor:
    return ((images.clamp(-1, 1) + 1) * 127.5).round().to(torch.uint8).permute(0, 2, 3, 1)


def example_seed(key: Sequence[int | str], position: int) -> int:
    return derive(*key, position, "example")


@dataclass(frozen=True)
class Crops:
    """Says where an upsampler's examples are cropped. The loader and the stage both cut by it."""

    shape: Shape
    whole: Shape
    stride: int

    @classmethod
    def of(cls, stage: StageConfig, whole: Sequence[int], low: Sequence[int] | None) -> "Crops":
        """Crops begin where a pixel of the input does, as a whole image does. An IF pipeline's has no such places."""
        assert stage.crop_size is not None
        stride = 1 if low is None or stage.aligns_corners or whole[0] % low[0] else whole[0] // low[0]
        shape = (min(stage.crop_size, whole[0]), min(stage.crop_size, whole[1]))  # a bucket may be narrower
        return cls(shape, (whole[0], whole[1]), math.lcm(stride, stage.latent_factor))

    def corner(self, seed: int) -> tuple[int, int]:
        """Returns the top and the left of an example's crop."""
        top = derive(seed, "top") % ((self.whole[0] - self.shape[0]) // self.stride + 1)
        left = derive(seed, "left") % ((self.whole[1] - self.shape[1]) // self.stride + 1)
        return self.stride * top, self.stride * left


@dataclass(frozen=True)
class Batch:
    """The examples of one forward pass. `pixels` is uint8 `[B, H, W, C]`, and `text` is `[B, tokens, dim]`."""

    positions: range
    seeds: list[int]
    """Each example has a seed, so that its noise does not depend on how the batch is split."""
    pixels: Tensor
    low_pixels: Tensor | None
    text: Tensor | None
    captions: Sequence[str] = ()
    """The captions that `text` encodes. One is empty if it was dropped, or if its embedding came with the data."""
    columns: Sequence[Mapping[str, Any]] = ()
    """Each example's other columns, which only a custom stage gets."""
    to_encode: Mapping[int, str] = field(default_factory=dict)
    """The captions that have no cached embedding, by their indices in the batch."""
    cropped_from: tuple[int, int] | None = None
    """The whole images' height and width, if `pixels` holds only their crops. A custom stage gets whole images."""
    caption_mask: Tensor | None = None
    """Which tokens the captions fill, `[B, tokens]`, if the run has a backbone that asks."""
    latents: Tensor | None = None
    """The cached means and then standard deviations of the whole images' latents, `[B, 2 * C, h, w]`."""

    @classmethod
    def blank(cls, example: ExampleSpec) -> "Batch":
        """Returns a batch of one black example with the empty caption."""
        pixels = torch.zeros(1, example.height, example.width, example.channels, dtype=torch.uint8)
        low = pixels.new_zeros(1, *example.low_resolution, example.channels) if example.low_resolution else None
        text = torch.zeros(1, *example.text) if example.text else None
        return cls(range(1), [0], pixels, low, text, [""], [{}])

    @property
    def size(self) -> Shape:
        """The height and width of the whole images."""
        return self.cropped_from or (self.pixels.shape[1], self.pixels.shape[2])

    @functools.cached_property
    def images(self) -> Tensor:
        """The images as floats `[B, C, H, W]` in [-1, 1]."""
        return to_unit_range(self.pixels)

    @functools.cached_property
    def low_resolution(self) -> Tensor | None:
        """The same images at the size of the stage that this one upsamples."""
        return None if self.low_pixels is None else to_unit_range(self.low_pixels)

    def _map_tensors(self, move: Callable[[Tensor], Tensor]) -> "Batch":
        names = ("pixels", "low_pixels", "text", "caption_mask", "latents")
        moved: dict[str, Any] = {name: move(t) for name in names if (t := getattr(self, name)) is not None}
        return replace(self, **moved)

    def part(self, indices: slice) -> "Batch":
        """Returns a slice of the batch, whose captions must already be encoded."""
        lists = {name: getattr(self, name)[indices] for name in ("positions", "seeds", "captions", "columns")}
        return replace(self._map_tensors(lambda tensor: tensor[indices]), **lists)

    def repeated(self, size: int) -> "Batch":
        """Returns a batch of `size` that repeats these examples, whose captions must already be encoded."""
        rows = [row % len(self.seeds) for row in range(size)]
        lists: Any = {name: [getattr(self, name)[row] for row in rows] for name in ("seeds", "captions", "columns")}
        return replace(self._map_tensors(lambda tensor: tensor[rows]), positions=range(size), **lists)

    def pinned_for(self, device: torch.device) -> "Batch":
        if device.type != "cuda":
            return self
        with torch.cuda.device(device):  # a new thread would otherwise open a context on the first GPU
            return self._map_tensors(lambda tensor: tensor.pin_memory())

    def to(self, device: torch.device) -> "Batch":
        """Moves the batch to a device. The text is copied in half precision, and then converted to fp32."""
        moved = self._map_tensors(lambda tensor: copy_to(tensor, device))
        return moved if moved.text is None else replace(moved, text=moved.text.float())

    def encoded(self, encode: Encode) -> "Batch":
        """Returns the batch with the embeddings of `to_encode` filled in, on the encoder's device."""
        if not self.to_encode:
            return self
        text = encode(list(self.to_encode.values())).half()
        if self.text is not None:
            indices = copy_to(torch.tensor(list(self.to_encode)), text.device)
            text = copy_to(self.text, text.device).index_copy(0, indices, text)
        return replace(self, text=text, to_encode={})


def to_device(batch: Any, device: torch.device) -> Any:
    """Moves a `Batch`, or the tensors in whatever a user's dataset collates."""
    if isinstance(batch, Batch):
        return batch.to(device)
    from accelerate.utils import send_to_device

    return send_to_device(batch, device, non_blocking=device.type == "cuda")


class BatchItem(NamedTuple):
    """One example before it is collated."""

    image: Pixels
    low_resolution: Pixels | None
    caption: str
    text: bytes | str | None  # an embedding, a caption to encode, or None for zeros
    columns: Mapping[str, Any]
    latents: NDArray[np.float16] | None = None


def collate(
    items: Sequence[BatchItem],
    positions: range,
    key: Sequence[int | str],
    encoder: Encoder | None,
    text_mask: TextMask | None,
) -> Batch:
    captions = [item.caption for item in items]
    lows = [item.low_resolution for item in items if item.low_resolution is not None]
    latents = [item.latents for item in items if item.latents is not None]
    to_encode = {index: item.text for index, item in enumerate(items) if isinstance(item.text, str)}
    return Batch(
        positions=positions,
        seeds=[example_seed(key, position) for position in positions],
        pixels=_stack([item.image for item in items]),
        low_pixels=_stack(lows) if lows else None,
        text=_cached_text(items, encoder) if encoder and len(to_encode) < len(items) else None,
        captions=captions,
        columns=[item.columns for item in items],
        to_encode=to_encode,
        caption_mask=text_mask.of_captions(captions) if text_mask else None,
        latents=torch.from_numpy(np.stack(latents)) if latents else None,
    )


def _cached_text(items: Sequence[BatchItem], encoder: Encoder) -> Tensor:
    text = np.zeros((len(items), encoder.max_tokens * encoder.dim), np.float16)
    for index, item in enumerate(items):
        if isinstance(item.text, bytes):
            text[index] = np.frombuffer(item.text, np.float16)
    return torch.from_numpy(text).view(len(items), encoder.max_tokens, encoder.dim)


def _stack(images: list[Pixels]) -> Tensor:
    """Stacks images into a contiguous tensor whatever their own layout, because strides decide which kernels run."""
    stacked = np.empty((len(images), *images[0].shape), np.uint8)
    for channel in range(stacked.shape[-1]):  # NumPy interleaves planes five times as fast one by one
        np.stack([image[..., channel] for image in images], out=stacked[..., channel])
    return torch.from_numpy(stacked)
