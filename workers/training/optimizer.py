"""Optimizers, and the learning rate as a function of the step."""

import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor, nn

from schemas.config.stage import OptimizerConfig, StageConfig
from schemas.errors import UsageError
from workers.checkpoint.restore import SavedState
from workers.distributed.data_parallel import DataParallel
from workers.distributed.process_group import collective
from workers.stages.base import Update
from workers.training.muon import Muon


class UpdateOptimizer:
    """The optimizer of one `Update`, with the code that saves and restores its state."""

    def __init__(self, update: Update, stage: StageConfig, parallel: DataParallel) -> None:
        self.name = update.name
        self.loss = update.loss
        self.every = update.every
        self._key = f"stages.{stage.name}.model, update '{update.name}'"
        self.config = self._settings(stage.optimizer, update.settings)
        groups = _groups(update)
        self.parameters: list[nn.Parameter] = [parameter for group in groups for parameter in group["params"]]
        if not self.parameters:
            raise UsageError(f"{self._key}: has no parameter that requires a gradient. Give it some.")
        make = update.optimizer or functools.partial(build_optimizer, self.config)
        kind = None if update.optimizer else self.config.kind
        self.optimizer = parallel.build_optimizer(make, groups, self.config.lr, kind)
        self._local, self._state_keys = parallel.optimized_here(self.optimizer)
        self._rates = [group["lr"] / self.config.lr for group in self.optimizer.param_groups]
        self._first_groups = [dict(group) for group in self.optimizer.param_groups]

    def _settings(self, usual: OptimizerConfig, own: Mapping[str, Any]) -> OptimizerConfig:
        try:
            return OptimizerConfig(**usual.model_dump() | dict(own))
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"])) or "settings"
            raise UsageError(f"{self._key}: {where}: {first['msg']}. Its `settings` are keys of `optimizer`.") from None

    def step(self, lr: float) -> None:
        for group, rate in zip(self.optimizer.param_groups, self._rates, strict=True):
            group["lr"] = lr * rate
        with collective(among_other_work=True):
            self.optimizer.step()

    def owns(self, parameter: Tensor) -> bool:
        """Tells whether this rank keeps optimizer state for the parameter."""
        return parameter in self._state_keys

    def state_of(self, parameter: Tensor) -> Mapping[str, Tensor | float]:
        return self._local.state.get(self._state_keys[parameter], {}) if self.owns(parameter) else {}

    def group_state(self) -> dict[str, Tensor | float]:
        """Returns the counters that some optimizers keep in their groups. Unchanged settings are left to the config."""
        return {
            f"{number}.{key}": value
            for number, (first, group) in enumerate(zip(self._first_groups, self.optimizer.param_groups, strict=True))
            for key, value in group.items()
            if key != "lr"
            and (isinstance(value, Tensor) or (isinstance(value, int | float) and value != first.get(key)))
        }

    def restore_group(self, name: str, value: Tensor | float) -> None:
        number, _, key = name.partition(".")
        device = self.parameters[0].device
        self.optimizer.param_groups[int(number)][key] = (
            value.to(device, copy=True) if isinstance(value, Tensor) else value
        )

    def restore(self, parameter: Tensor, field: str, value: Tensor | float, saved: SavedState) -> None:
        key = self._state_keys[parameter]
        if isinstance(value, Tensor) and field == "step":
            value = value.to(key.device if self._local.defaults.get("fused") else "cpu", copy=True)
        elif isinstance(value, Tensor):
            # A moment is sharded like its parameter, and has its strides too, as fused AdamW walks memory in order.
            moment = torch.empty_like(key, dtype=value.dtype)
            value = moment if saved.copy_into(moment, value) else value.to(key.device, copy=True)
        self._local.state[key][field] = value


def _groups(update: Update) -> list[dict[str, Any]]:
    given: list[Any] = list(
        update.parameters.parameters() if isinstance(update.parameters, nn.Module) else update.parameters
    )
    groups = given if given and isinstance(given[0], dict) else [{"params": given}]
    listed = ([group["params"]] if isinstance(group["params"], Tensor) else group["params"] for group in groups)
    return [
        group | {"params": [parameter for parameter in parameters if parameter.requires_grad]}
        for group, parameters in zip(groups, listed, strict=True)
    ]


def check_updates(stage: str, updates: Sequence[UpdateOptimizer], parameters: Mapping[str, nn.Parameter]) -> None:
    key, names = f"stages.{stage}.model", [each.name for each in updates]
    if len(set(names)) < len(names) or not all(re.fullmatch(r"[\w.-]+", name) for name in names):
        raise UsageError(f"{key}: its updates are named {names}. Give each its own name, of letters and digits.")
    if min((each.every for each in updates), default=0) != 1:
        raise UsageError(f"{key}: a step would update nothing. Give one of its updates `every=1`, and none less.")
    updated = {id(parameter) for each in updates for parameter in each.parameters}
    if updated - set(map(id, parameters.values())):
        raise UsageError(f"{key}: an update has parameters that would not be saved. Return their module from `build`.")
    if name := next((name for name, p in parameters.items() if p.requires_grad and id(p) not in updated), None):
        raise UsageError(f"{key}: no update trains {name}. Add it to one, or freeze it with `requires_grad_(False)`.")


def build_optimizer(config: OptimizerConfig, groups: list[dict[str, Any]], lr: float) -> torch.optim.Optimizer:
    if config.kind != "adafactor":
        kind = Muon if config.kind == "muon" else torch.optim.AdamW
        return kind(groups, lr, config.betas, config.eps, config.weight_decay, fused=True)
    # torch's own Adafactor only has relative steps, under which `lr` would mean something else.
    from transformers.optimization import Adafactor

    optimizer: torch.optim.Optimizer = Adafactor(
        groups, lr, weight_decay=config.weight_decay, scale_parameter=False, relative_step=False
    )
    return optimizer


def learning_rate(config: OptimizerConfig, step: int, steps: int) -> float:
    """Returns the rate for `step`, counted from 1, in a stage that lasts `steps`."""
    warmup = config.warmup_steps
    if step <= warmup:
        return config.lr * step / warmup
    match config.schedule:
        case "constant":
            rate = config.lr
        case "cosine":
            first = max(warmup, config.decay_from or 0)
            progress = max(step - 1 - first, 0) / max(steps - first, 1)
            rate = config.min_lr + (config.lr - config.min_lr) * (1 + math.cos(math.pi * progress)) / 2
        case "inverse_sqrt":
            rate = config.lr * math.sqrt(max(warmup, 1) / step)
        case "step":
            rate = config.lr * config.gamma ** sum(step > milestone for milestone in config.milestones)
    return max(rate, config.min_lr)
