"""Tells which of a model's frozen parameters are pretrained, and holds frozen layers in half precision."""

import torch
from torch import Tensor, nn

from workers.runtime.devices import DTYPES
from workers.stages.base import HOOKS, Stage

# Autocast rounds these layers' weights to 16 bits in every pass anyway.
_AUTOCAST_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def mark_as_pretrained(model: nn.Module) -> None:
    """Notes that `build` gives these parameters their values, so that no checkpoint needs those that are frozen."""
    for parameter in model.parameters():
        vars(parameter)["is_pretrained"] = True


def is_pretrained(parameter: Tensor) -> bool:
    return hasattr(parameter, "is_pretrained")


def frozen_pretrained_parameters(model: nn.Module) -> dict[str, Tensor]:
    named = model.named_parameters(remove_duplicate=False)
    return {name: each for name, each in named if is_pretrained(each) and not each.requires_grad}


def halve_frozen_layers(stage: Stage, model: nn.Module, precision: str, device: torch.device) -> dict[str, Tensor]:
    """Rounds the frozen layers of a model that is about to run on a GPU. Returns their tensors as they were."""
    config = stage.context.config
    # A hook runs outside autocast, and may update a frozen network in steps that 16 bits would round away.
    has_hooks = bool(config.callbacks) or any(map(stage.defines, HOOKS))
    if device.type != "cuda" or precision == "fp32" or not stage.halves_frozen or (has_hooks and not config.lora):
        return {}
    others = (module for module in model.modules() if not isinstance(module, _AUTOCAST_LAYERS))
    kept = {id(parameter) for module in others for parameter in module.parameters(recurse=False)}
    named = model.named_parameters(remove_duplicate=False)
    frozen = {name: p for name, p in named if not p.requires_grad and p.dtype == torch.float32 and id(p) not in kept}
    originals = {id(parameter): parameter.data for parameter in frozen.values()}
    for parameter in frozen.values():
        parameter.data = parameter.data.to(DTYPES[precision])
    return {name: originals[id(parameter)] for name, parameter in frozen.items()}
