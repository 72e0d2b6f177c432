"""Enlarges an upsampler's inputs, and cuts the crops that it trains on out of them and out of the images."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from schemas.config.stage import StageConfig
from workers.data.batches import Batch, Crops
from workers.runtime.transfer import copy_to
from workers.standalone.sampling import enlarge


def enlarged_input(low: Tensor, size: Sequence[int], *, align_corners: bool) -> Tensor:
    """Diffusers' IF pipeline aligns the corner pixels, which shifts all others against the larger image."""
    if align_corners:
        return functional.interpolate(low, tuple(size), mode="bilinear", align_corners=True)
    return enlarge(low, size)


class BatchCrops:
    """Cuts each example's crop out of a batch's tensors, `[B, C, H, W]`. Without `crop_size`, it cuts none."""

    def __init__(self, batch: Batch, stage: StageConfig) -> None:
        self._batch = batch
        self._align_corners = stage.aligns_corners
        self._whole = batch.size
        self._crops = None
        if stage.crop_size:
            self._crops = Crops.of(stage, self._whole, None if batch.low_pixels is None else batch.low_pixels.shape[1:])
            corners = torch.tensor(list(map(self._crops.corner, batch.seeds)), device="cpu")
            self._corners = copy_to(corners, batch.pixels.device)

    def images(self) -> Tensor:
        return self._batch.images if self._batch.cropped_from else self.of(self._batch.images)

    def of(self, whole: Tensor) -> Tensor:
        """Crops whole images, or tensors such as latents whose sides are a whole fraction of theirs."""
        if self._crops is None:
            return whole
        rows, columns = self._places(self._whole[0] // whole.shape[2])
        examples = torch.arange(len(whole), device=whole.device)
        return whole[examples[:, None, None], :, rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)

    def enlarged(self, low: Tensor) -> Tensor:
        """Returns the crops of `enlarged_input`, without computing the rest of it."""
        if self._crops is None:
            return enlarged_input(low, self._whole, align_corners=self._align_corners)

        def coordinates(pixels: Tensor, length: int) -> Tensor:
            return pixels * (2 / max(length - 1, 1)) - 1 if self._align_corners else (2 * pixels + 1) / length - 1

        y, x = map(coordinates, self._places(1), self._whole)
        grid = torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), dim=-1).to(low.dtype)
        if self._align_corners:
            return functional.grid_sample(low, grid, mode="bilinear", align_corners=True)
        return functional.grid_sample(low, grid, mode="bicubic", padding_mode="border", align_corners=False)

    def _places(self, factor: int) -> list[Tensor]:
        """Returns the rows and the columns of each example's crop, in an image that is `factor` times smaller."""
        assert self._crops is not None
        return [
            self._corners[:, axis, None] // factor + torch.arange(length // factor, device=self._corners.device)
            for axis, length in enumerate(self._crops.shape)
        ]
