"""Builds a stage's model, as one that belongs to the caller alone."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from schemas.errors import RunError, UsageError
from workers.checkpoint.snapshot import Tensors
from workers.runtime.global_rng import fork_global_rng, seed_global_rng
from workers.runtime.keyed_random import derive
from workers.stages.base import Stage


class WeightsDoNotFit(RunError):
    pass


def build_model(stage: Stage, weights: Tensors | None, device: torch.device) -> nn.Module:
    """Returns the model with these weights, or else with its initial ones, which follow from the seed."""
    if weights is None:
        return _build(stage).to(device)
    model = _build_uninitialised(stage) if stage.builds_empty else None
    if model is None:
        model = _build(stage)
    try:
        model.load_state_dict(weights.values())
    except RuntimeError as error:
        detail = str(error).splitlines()[1].strip()[:300]
        raise WeightsDoNotFit(f"The weights do not fit the model of '{stage.context.config.name}': {detail}") from None
    return model.to(device)


def _build(stage: Stage) -> nn.Module:
    config = stage.context.config
    with fork_global_rng(), _new_parameters() as new:
        seed_global_rng(derive(stage.context.cascade.seed, config.name, "initial weights"))
        built = stage.build()
    model = nn.ModuleDict(built) if isinstance(built, Mapping) else built
    if not isinstance(model, nn.Module):
        raise UsageError(
            f"stages.{config.name}.model: `build` gave a {type(built).__name__}. Return a module, or several."
        )
    if config.is_custom and any(id(parameter) not in new for parameter in model.parameters()):
        return _private_copy(stage, model, new)
    return model


@contextlib.contextmanager
def _new_parameters() -> Iterator[set[int]]:
    """Collects the ids of the parameters that modules are given meanwhile."""
    new: set[int] = set()
    with register_module_parameter_registration_hook(lambda _module, _name, parameter: new.add(id(parameter))):
        yield new


def _private_copy(stage: Stage, model: nn.Module, new: set[int]) -> nn.Module:
    """A module from the user's own scope would otherwise get the raw weights, the EMA and our hooks, all in one."""
    # What `build` did create stays the same object, for whoever refers to it.
    copies: dict[int, Any] = {id(parameter): parameter for parameter in model.parameters() if id(parameter) in new}
    for module in model.modules():
        if (own := set(map(id, module.parameters()))) and own <= new:
            copies[id(module)] = module
    try:
        model = copy.deepcopy(model, copies)
    except (RuntimeError, TypeError) as error:
        raise UsageError(
            f"stages.{stage.context.config.name}.model: `build` gave a module that it did not create, and that "
            f"cannot be copied ({str(error).splitlines()[0]}). Create it inside `build`."
        ) from error
    for name, value in vars(stage).items():
        if isinstance(value, nn.Module | Tensor):
            setattr(stage, name, copies.get(id(value), value))
    return model


class _SkipInitialisation(TorchFunctionMode):
    """Leaves parameters as they were allocated. Drawing their values is most of what building a large model takes."""

    def __init__(self) -> None:
        super().__init__()
        self.skipped: list[nn.Parameter] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        target = args[0] if args else kwargs.get("tensor")
        if isinstance(target, nn.Parameter) and func.__name__ in ("uniform_", "normal_", "kaiming_uniform_"):
            self.skipped.append(target)
            return target
        return func(*args, **kwargs)


def _build_uninitialised(stage: Stage) -> nn.Module | None:
    """None if the model holds a tensor that no checkpoint does, as that may follow from the skipped draws."""
    with _SkipInitialisation() as mode:
        model = _build(stage)
    saved = set(map(id, model.state_dict(keep_vars=True).values()))
    attributes = (value for module in model.modules() for value in vars(module).values() if isinstance(value, Tensor))
    return model if all(id(tensor) in saved for tensor in (*mode.skipped, *model.buffers(), *attributes)) else None
