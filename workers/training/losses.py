"""Turns what a stage's loss gives for one pass into its part of the step's means."""

from collections.abc import Mapping

import torch
from torch import Tensor

from schemas.errors import UsageError
from workers.stages.base import Losses

LOSS = "loss"


def parts_of(losses: Losses, examples: int, batch_size: int, stage: str) -> dict[str, Tensor]:
    named = losses if isinstance(losses, Mapping) else {LOSS: losses}
    if not isinstance(loss := named.get(LOSS), Tensor) or not loss.requires_grad:
        found = "one without a gradient" if isinstance(loss, Tensor) else f"a {type(losses).__name__} without one"
        raise UsageError(
            f"stages.{stage}.model: its loss gave {found}. Return a tensor that depends on the parameters being "
            "updated, or a dict with that under 'loss'."
        )

    def part(value: Tensor | float) -> Tensor:
        values = value.float().to(loss.device) if isinstance(value, Tensor) else torch.full_like(loss.sum(), value)
        return values.sum() / batch_size if values.numel() == examples else values.mean() * (examples / batch_size)

    return {name: part(value) for name, value in named.items()}
