"""Enlarges an upsampler's inputs, and cuts the crops that it trains on out of them and out of the images."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from workers.data.batches import Batch, crop_corner, crop_stride
from workers.runtime.transfer import copy_to
from workers.standalone.sampling import enlarge


def enlarged_input(low: Tensor, size: Sequence[int], *, as_if_pipeline: bool) -> Tensor:
    """Diffusers' IF pipeline aligns the corner pixels, which shifts all others against the larger image."""
    if as_if_pipeline:
        return functional.interpolate(low, tuple(size), mode="bilinear", align_corners=True)
    return enlarge(low, size)


def cropped_pair(
    batch: Batch, low: Tensor | None, size: int | None, *, as_if_pipeline: bool
) -> tuple[Tensor, Tensor | None]:
    """Returns the crops of the images, and the same places of the inputs `low`, enlarged. Both are `[B, C, H, W]`."""
    images = batch.images
    if size is None:
        return images, None if low is None else enlarged_input(low, images.shape[2:], as_if_pipeline=as_if_pipeline)
    whole = batch.cropped_from or images.shape[2:]
    stride = crop_stride(whole, None if low is None else low.shape[2:], as_if_pipeline=as_if_pipeline)
    corners = torch.tensor([crop_corner(seed, whole, size, stride) for seed in batch.seeds], device="cpu")
    rows, columns = (copy_to(corners, images.device)[..., None] + torch.arange(size, device=images.device)).unbind(1)
    if not batch.cropped_from:
        examples = torch.arange(len(images), device=images.device)
        images = images[examples[:, None, None], :, rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)
    return images, None if low is None else _enlarged_at(low, whole, rows, columns, as_if_pipeline)


def _enlarged_at(low: Tensor, size: Sequence[int], rows: Tensor, columns: Tensor, as_if_pipeline: bool) -> Tensor:
    """Returns these rows and columns of `enlarged_input`, without computing the others."""

    def coordinates(pixels: Tensor, length: int) -> Tensor:
        return pixels * (2 / max(length - 1, 1)) - 1 if as_if_pipeline else (2 * pixels + 1) / length - 1

    x, y = coordinates(columns, size[1]), coordinates(rows, size[0])
    grid = torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), dim=-1).to(low.dtype)
    if as_if_pipeline:
        return functional.grid_sample(low, grid, mode="bilinear", align_corners=True)
    return functional.grid_sample(low, grid, mode="bicubic", padding_mode="border", align_corners=False)
