"""The stage of a plain module with a loss function, for users who write no `Stage`."""

from collections.abc import Callable
from typing import Any

from torch import nn

from workers.stages.base import Losses, Stage

LossFunction = Callable[[Any, Any], Losses]


class ModuleStage(Stage):
    """Trains a copy of `module`. Without a `loss` function, the module's own `loss(batch)` is called."""

    def __init__(self, module: nn.Module, loss: LossFunction | None) -> None:
        self.module = module
        self._loss = loss or _own_loss

    def build(self) -> nn.Module:
        return self.module

    def loss(self, model: Any, batch: Any) -> Losses:
        return self._loss(model, batch)


def _own_loss(model: Any, batch: Any) -> Losses:
    losses: Losses = model.loss(batch)
    return losses


def is_criterion(loss: Any) -> bool:
    """Tells whether this is one of torch's own losses, which compare an output with a target."""
    return (getattr(loss, "__module__", None) or "").startswith("torch.nn")


def supervised(criterion: Callable[..., Losses]) -> LossFunction:
    """Returns the loss of batches that are pairs of inputs and targets."""

    def loss(model: Any, batch: Any) -> Losses:
        inputs, targets = batch
        on_device = (
            criterion.to(targets.device) if isinstance(criterion, nn.Module) else criterion
        )  # it may have weights
        return on_device(model(inputs), targets)

    return loss
