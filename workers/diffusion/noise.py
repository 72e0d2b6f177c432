"""Gaussian noise that follows from each example's seed, and so does not depend on the batch that the example is in."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from workers.runtime.keyed_random import derive
from workers.runtime.transfer import copy_to

# Maps the shape of one example to new noise, `[B, *shape]`. Each call is independent of those before it.
Noise = Callable[[Sequence[int]], Tensor]

_LOW_WORD = 2**32 - 1
_PHILOX_MULTIPLIER, _PHILOX_KEY_STEP, _PHILOX_ROUNDS = 0xD256D193, 0x9E3779B9, 10


class CounterNoise:
    """The noise of training. It takes the same number of tensor operations for a batch of any size."""

    def __init__(self, seeds: Sequence[int], device: torch.device) -> None:
        self._seeds = copy_to(torch.tensor(seeds, dtype=torch.int64, device="cpu"), device)[:, None]
        self._draws = 0

    def __call__(self, shape: Sequence[int]) -> Tensor:
        seeds = self._seeds ^ derive("noise", self._draws)
        self._draws += 1
        count = math.prod(shape)
        pairs = torch.arange((count + 1) // 2, device=seeds.device)
        # The key has room for half of a seed, so the other half goes into the counter.
        radius, angle = _polar(*philox(pairs.expand(len(seeds), -1), seeds >> 32, key=seeds & _LOW_WORD))
        return torch.cat([radius * angle.cos(), radius * angle.sin()], dim=1)[:, :count].reshape(-1, *shape)


class GeneratorNoise:
    """The noise of sampling and validation, from a torch generator for each example, as in diffusers' pipelines."""

    def __init__(self, seeds: Sequence[int], device: torch.device) -> None:
        self.generators = [torch.Generator(device).manual_seed(seed) for seed in seeds]

    def __call__(self, shape: Sequence[int]) -> Tensor:
        return torch.stack([torch.randn(tuple(shape), generator=each, device=each.device) for each in self.generators])


class TileNoise:
    """The noise of tiles of one picture. It follows from each place, so tiles get the same where they overlap."""

    def __init__(self, seed: int, corners: Sequence[tuple[int, int]], tile_height: int, device: torch.device) -> None:
        """The tiles' top left corners and their height are in pixels, also if the noise is for latents."""
        self._seed = seed
        self._corners = torch.tensor(corners, device=device)
        self._tile_height = tile_height
        self._draws = 0

    def __call__(self, shape: Sequence[int]) -> Tensor:
        channels, rows, columns = (torch.arange(length, device=self._corners.device) for length in shape)
        top, left = (self._corners * len(rows) // self._tile_height).T[..., None, None, None]
        across = (left + columns) * len(channels) + channels[:, None, None]
        key = torch.full_like(top, derive(self._seed, self._draws) & _LOW_WORD)
        self._draws += 1
        radius, angle = _polar(*philox(across.expand(-1, *shape), top + rows[:, None], key))
        return radius * angle.cos()


def _polar(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Turns two random words into the radius and the angle of two normal numbers, as Box and Muller do."""
    return ((first.float() + 0.5) / 2**32).log_().mul_(-2).sqrt_(), second.float() * (2 * math.pi / 2**32)


def philox(first: Tensor, second: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    """Maps a counter of two 32-bit words to two random words, by Philox2x32-10 (Salmon et al. 2011).

    The words are held in int64, and `second` and `key` broadcast to the shape of `first`.
    """
    for number in range(_PHILOX_ROUNDS):
        # The whole product would overflow, which is undefined. This one is `first * 2**32` less, and fits.
        product = first * (_PHILOX_MULTIPLIER - 2**32)
        high = (product >> 32).add_(first)
        first = high.bitwise_xor_(second).bitwise_xor_((key + number * _PHILOX_KEY_STEP) & _LOW_WORD)
        second = product.bitwise_and_(_LOW_WORD)
    return first, second
