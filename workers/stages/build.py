"""Creates a stage and its callbacks from their config, and builds the stage's model."""

import contextlib
import copy
import functools
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from schemas.config.code import Code, Plugin, is_instance
from schemas.config.stage import StageConfig
from schemas.errors import RunError, UsageError
from schemas.jobs import StageSpec
from workers.checkpoint.snapshot import Tensors
from workers.encoders.padding import lazy_text_mask
from workers.runtime.global_rng import HOST, fork_global_rng, seed_global_rng
from workers.runtime.keyed_random import derive
from workers.runtime.process import gc_paused
from workers.stages.base import Callback, Context, FrozenStage, Stage
from workers.stages.frozen_parameters import frozen_pretrained_parameters, is_pretrained
from workers.stages.lora import add_lora, has_lora_weights
from workers.stages.pickling import register_reducers
from workers.stages.plain_module import ModuleStage, is_criterion, supervised
from workers.user_code import create, resolve


class WeightsDoNotFit(RunError):
    """Saved tensors do not match the model or the optimizer that should load them."""


def construct_stage(config: StageConfig, seed: int, code: Code) -> Stage:
    """Returns the stage as its constructor left it. A user's constructor may be slow, and so runs only once."""
    key = f"stages.{config.name}.model"
    register_reducers()
    with fork_global_rng(), gc_paused():
        seed_global_rng(derive(seed, config.name, "stage"))
        if not isinstance(config.model, Plugin):
            # An adapter imports its library first, which unpickling the user's object would do in its own way.
            given = [functools.partial(create, code, key, config.model.plugin)] if config.model.plugin else []
            built_in: Stage = pkgutil.resolve_name(config.model.stage_factory)(config.model, key, *given)
            return built_in
        if config.name not in code.stages:
            new = _user_stage(config, config.model, key, code)
            code.stages[config.name] = new, vars(new)
    stage: Stage = code.stages[config.name][0]
    stage.__dict__ = dict(code.stages[config.name][1])
    return stage


def _user_stage(config: StageConfig, plugin: Plugin, key: str, code: Code) -> Stage:
    stage = create(code, key, plugin)
    if isinstance(stage, nn.Module) and not isinstance(stage, Stage):
        return _module_stage(config, stage, code)
    if config.loss:
        raise UsageError(f"stages.{config.name}.loss: is for a `model` that is a plain module. Remove it.")
    if not isinstance(stage, Stage):
        raise UsageError(f"{key}: {plugin.target} gave a {type(stage).__name__}. Subclass `orchestrator.Stage`.")
    if not stage.defines("build") or not (stage.defines("loss") or stage.defines("updates")):
        raise UsageError(f"{key}: {plugin.target} is not complete. Define `build`, and `loss` or `updates`.")
    if not isinstance(stage.goals, Mapping) or any(goal not in ("min", "max") for goal in stage.goals.values()):
        raise UsageError(f"{key}: its `goals` are {stage.goals!r}. Give each score 'min' or 'max'.")
    return copy.copy(stage) if is_instance(plugin.target) else stage  # its owner may give it to other stages too


def _module_stage(config: StageConfig, module: nn.Module, code: Code) -> Stage:
    key = f"stages.{config.name}.loss"
    if config.loss is None:
        if not callable(getattr(module, "loss", None)):
            raise UsageError(
                f"{key}: is missing, and {type(module).__name__} is a plain module. Give a function "
                "`loss(model, batch)`, or subclass `orchestrator.Stage`."
            )
        return ModuleStage(module, None)
    function = resolve(code, key, config.loss)
    if isinstance(function, type):
        function = create(code, key, config.loss)
    elif not callable(function):
        raise UsageError(f"{key}: {config.loss.target} cannot be called. Give a function `loss(model, batch)`.")
    elif config.loss.options:
        function = functools.partial(function, **config.loss.options)
    is_torchs = is_criterion(getattr(function, "func", function))
    return ModuleStage(module, supervised(function) if is_torchs else function)


def make_stage(spec: StageSpec) -> Stage:
    """Returns the stage with its context, and without a model."""
    stage = construct_stage(spec.config, spec.start.config.seed, spec.code)
    stage.context = Context(spec.config, spec.start.config, spec.example, spec.plan.steps, lazy_text_mask(spec.encoder))
    return stage


def make_callbacks(spec: StageSpec) -> list[Callback]:
    callbacks = []
    for number, plugin in enumerate(spec.config.callbacks):
        key = f"stages.{spec.name}.callbacks[{number}]"
        callbacks.append(create(spec.code, key, plugin))
        if not isinstance(callbacks[-1], Callback):
            raise UsageError(f"{key}: {plugin.target} is no callback. Subclass `orchestrator.Callback`.")
    return callbacks


class BuiltStage:
    """A stage with one model that it has built, from these weights or else from the run's seed.

    One `Stage` object serves training, previews and evaluation, each with a model of its own. Its `build` may set
    attributes that belong to that model, so each `BuiltStage` keeps its own set, which `stage` puts in place.
    """

    def __init__(
        self,
        spec: StageSpec,
        weights: Tensors | None,
        device: torch.device = HOST,
        *,
        step: int = 0,
        needs: Mapping[str, FrozenStage] | None = None,
        will_load: bool = False,
    ) -> None:
        """With `will_load`, the caller loads the weights itself, so the parameters may be left uninitialised."""
        self._stage = make_stage(spec)
        self._attributes = vars(self._stage)
        self._attributes |= _copies_of_modules(self._attributes)
        self.context = self._stage.context
        self.context.step = step
        self.context.needs = needs or {}
        config = spec.config
        may_skip = (weights or will_load) and self._stage.builds_empty and not config.model.pretrained_model
        model = _build_uninitialised(self._stage) if may_skip else None
        if model is None:
            model = _build(self._stage)
        is_base_of_lora = bool(config.lora and weights and not has_lora_weights(weights.tensors))
        if weights and is_base_of_lora:
            _load(model, weights, spec.name)
        if config.lora:
            with fork_global_rng():
                seed_global_rng(derive(spec.start.config.seed, spec.name, "lora"))
                add_lora(model, config)
        if weights and not is_base_of_lora:
            _load(model, weights, spec.name)
        # These frozen parameters have their values from a pretrained model, so a checkpoint need not hold them.
        self.pretrained = set[str]() if is_base_of_lora else set(frozen_pretrained_parameters(model))
        self.pretrained -= weights.by_name().keys() if weights else set()
        self.model: Any = model.to(device)

    @property
    def stage(self) -> Stage:
        self._stage.__dict__ = self._attributes
        return self._stage

    @property
    def step(self) -> int:
        return self.context.step


def _load(model: nn.Module, weights: Tensors, stage: str) -> None:
    try:
        if weights.disposable:
            _take_over(model, weights)
        model.load_state_dict(frozen_pretrained_parameters(model) | weights.values())
    except RuntimeError as error:
        detail = str(error).splitlines()[1].strip()[:300]
        raise WeightsDoNotFit(f"The weights do not fit the model of '{stage}': {detail}") from None


def _take_over(model: nn.Module, weights: Tensors) -> None:
    """Makes the weights' memory that of the parameters, in their layout, so that a large model is not held twice."""
    for name, parameter in model.named_parameters():
        tensor = weights.tensors.get(name)
        if tensor is not None and (tensor.shape, tensor.dtype) == (parameter.shape, parameter.dtype):
            weights.tensors[name] = tensor.as_strided(tensor.shape, torch.empty_like(parameter).stride())
            parameter.data = weights.tensors[name].copy_(tensor.clone())


def _copies_of_modules(attributes: Mapping[str, Any]) -> dict[str, nn.Module]:
    """Copies the modules that the constructor made, since `build` may change them. Their parameters stay shared."""
    modules = {name: value for name, value in attributes.items() if isinstance(value, nn.Module)}
    shared: dict[int, Any] = {id(parameter): parameter for each in modules.values() for parameter in each.parameters()}
    with contextlib.suppress(RuntimeError, TypeError):  # one that cannot be copied is fine unless `build` returns it
        return copy.deepcopy(modules, shared)
    return modules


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
    new |= {id(parameter) for parameter in model.parameters() if is_pretrained(parameter)}  # diffusers skips the hook
    if config.model.runs_user_code and any(id(parameter) not in new for parameter in model.parameters()):
        return _private_copy(stage, model, new)
    return model


@contextlib.contextmanager
def _new_parameters() -> Iterator[set[int]]:
    """Collects the ids of the parameters that are registered inside the block."""
    new: set[int] = set()
    with register_module_parameter_registration_hook(lambda _module, _name, parameter: new.add(id(parameter))):
        yield new


def _private_copy(stage: Stage, model: nn.Module, new: set[int]) -> nn.Module:
    """Copies what `build` did not create. Otherwise one module would get the raw weights, the EMA and our hooks."""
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
    """Leaves parameters unwritten. That saves most of the time of building a model, and its memory until it loads."""

    def __init__(self) -> None:
        super().__init__()
        self.skipped: list[nn.Parameter] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        target = args[0] if args else kwargs.get("tensor")
        if isinstance(target, nn.Parameter) and func.__name__ in ("uniform_", "normal_", "kaiming_uniform_", "zero_"):
            self.skipped.append(target)
            return target
        if isinstance(target, nn.Parameter) and func is Tensor.to and not any(args[1:]) and "memory_format" in kwargs:
            self.skipped.append(target)
            return torch.empty_like(target, **kwargs)
        return func(*args, **kwargs)


def _build_uninitialised(stage: Stage) -> nn.Module | None:
    """Returns None if the model has a tensor outside its `state_dict`, which may depend on the skipped draws."""
    with _SkipInitialisation() as mode:
        model = _build(stage)
    saved = set(map(id, model.state_dict(keep_vars=True).values()))
    attributes = (value for module in model.modules() for value in vars(module).values() if isinstance(value, Tensor))
    return model if all(id(tensor) in saved for tensor in (*mode.skipped, *model.buffers(), *attributes)) else None
