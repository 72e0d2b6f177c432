"""The exponential moving average of a model's weights."""

import torch
from torch import Tensor

from schemas.stage import EmaConfig

_WARMUP_POWER = 8


def ema_decay(config: EmaConfig, update: int) -> float:
    """The weight of the old average in the given update, counted from 1."""
    decay = config.decay**config.every
    if config.warmup:  # the power-function average of Karras et al. 2024
        decay = min(decay, (1 - 1 / update) ** _WARMUP_POWER)
    return decay


class Ema:
    def __init__(self, config: EmaConfig, weights: dict[str, Tensor]) -> None:
        self.config = config
        self.weights = {name: tensor.detach().clone() for name, tensor in weights.items()}
        self._live = [tensor.detach() for tensor in weights.values()]

    def update(self, update: int) -> None:
        if self._live:  # with more workers than parameters, a shard is empty
            torch._foreach_lerp_(list(self.weights.values()), self._live, 1 - ema_decay(self.config, update))
