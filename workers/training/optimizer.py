"""Optimizers, and the learning rate as a function of the step."""

import math
from collections.abc import Iterable

import torch
from torch import nn

from schemas.stage import OptimizerConfig


def build_optimizer(config: OptimizerConfig, parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
    if config.kind == "adamw":
        return torch.optim.AdamW(parameters, config.lr, config.betas, config.eps, config.weight_decay, fused=True)
    # torch's own Adafactor only has relative steps, under which `lr` would mean something else.
    from transformers.optimization import Adafactor

    optimizer: torch.optim.Optimizer = Adafactor(
        parameters, config.lr, weight_decay=config.weight_decay, scale_parameter=False, relative_step=False
    )
    return optimizer


def learning_rate(config: OptimizerConfig, step: int, steps: int) -> float:
    """The rate of the update that leads to `step`, counted from 1, in a stage of `steps`."""
    warmup = config.warmup_steps
    if step <= warmup:
        return config.lr * step / warmup
    match config.schedule:
        case "constant":
            rate = config.lr
        case "cosine":
            progress = (step - 1 - warmup) / max(steps - warmup, 1)
            rate = config.min_lr + (config.lr - config.min_lr) * (1 + math.cos(math.pi * progress)) / 2
        case "inverse_sqrt":
            rate = config.lr * math.sqrt(max(warmup, 1) / step)
        case "step":
            rate = config.lr * config.gamma ** sum(step > milestone for milestone in config.milestones)
    return max(rate, config.min_lr)
