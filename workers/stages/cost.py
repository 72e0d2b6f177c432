"""Estimates what a stage costs by tracing `Stage.example_loss` with tensors that have no memory."""

import contextlib
import logging
import math
import warnings
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from schemas.config.stage import StageConfig, is_muon_matrix
from schemas.footprint import Footprint
from schemas.jobs import StageSpec
from workers.distributed.shards import blocks_of, gathered_bytes
from workers.runtime.global_rng import fork_global_rng
from workers.stages.build import BuiltStage, make_stage

_META = torch.device("meta")


class Trace(NamedTuple):
    footprint: Footprint | None
    """It is None if the model cannot even be built without memory."""
    problem: str | None = None
    """The error that ended the tracing, if one did."""


def trace(spec: StageSpec, *, activations: bool = True) -> Trace:
    """Returns as much of the stage's footprint as can be traced. `activations` take longer, for the backward pass."""
    make_stage(spec)  # imports and the constructor must run with real tensors
    footprint = None
    # A user's code may fail in any way without real values. If it fails with them too, training will say so.
    with _quietly(), fork_global_rng():
        try:
            with _META:  # `Module.to` fails on fake parameters, so they cannot be built as such
                built = BuiltStage(spec, None, _META)
            footprint = _sizes(built.model, spec.config)
            return Trace(_with_one_pass(footprint, built, backward=activations))
        except Exception as error:
            return Trace(footprint, f"{type(error).__name__}: {error}".splitlines()[0][:200])


def built_footprint(spec: StageSpec) -> Footprint:
    """Returns the sizes of a model that cannot be traced, by really building it."""
    return _sizes(BuiltStage(spec, None).model, spec.config)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Hides torch's warnings about fake tensors, and the traceback that it logs before it raises an error."""
    fake_log = logging.getLogger(FakeTensorMode.__module__)
    was_disabled = fake_log.disabled
    fake_log.disabled = True
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        fake_log.disabled = was_disabled


def _sizes(model: nn.Module, config: StageConfig) -> Footprint:
    parameters = list(model.parameters())
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    gradients = sum(parameter.nbytes for parameter in trainable)
    return Footprint(
        parameters=sum(parameter.numel() for parameter in parameters),
        weights=sum(parameter.nbytes for parameter in parameters),
        gradients=gradients,
        optimizer=sum(_optimizer_values(config.optimizer.kind, p.shape) * p.element_size() for p in trainable),
        frozen=sum(parameter.nbytes for parameter in parameters) - gradients,
        ema=gradients if config.ema else 0,
        largest_block=max(gathered_bytes(model, blocks_of(model, config.model))),
    )


def _optimizer_values(kind: str, shape: torch.Size) -> int:
    """Returns how many numbers the optimizer keeps for a parameter of this shape."""
    if kind == "adafactor":
        # It factors the last two dimensions, which for a 3 x 3 kernel saves only a third.
        return math.prod(shape[:-2]) * (shape[-2] + shape[-1]) if len(shape) > 1 else shape.numel()
    if kind == "muon" and is_muon_matrix(shape):
        return shape.numel()
    return 2 * shape.numel()


def _with_one_pass(sizes: Footprint, built: BuiltStage, *, backward: bool) -> Footprint:
    # Fake CPU tensors choose the fused attention kernel, where meta tensors would save whole attention matrices.
    with FakeTensorMode(allow_non_fake_inputs=True), torch.enable_grad():
        built.model.to_empty(device="cpu").train()
        try:
            return _count(sizes, built, backward=backward)
        except (AssertionError, RuntimeError, ValueError):  # batch norm, for one, cannot train on a single example
            built.model.eval()
            return _count(sizes, built, backward=backward)


def _count(sizes: Footprint, built: BuiltStage, *, backward: bool) -> Footprint:
    fused_attention = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops}
    with _MemoryTracker(built.model) as memory:
        with FlopCounterMode(display=False, custom_mapping=fused_attention) as counter:
            losses = built.stage.example_loss(built.model)
        counted = replace(sizes, flops=int(counter.get_total_flops()) or None, operations=memory.operations)
        if not backward:
            return counted
        # The peak comes early in the backward pass, when the first gradients lie beside all that was saved. Asking
        # for those of biases and scales alone leaves out the weights' large ones, which do not grow with the batch.
        trainable = [parameter for parameter in built.model.parameters() if parameter.requires_grad]
        loss: Any = losses["loss"] if isinstance(losses, Mapping) else losses
        loss.sum().backward(inputs=[parameter for parameter in trainable if parameter.ndim < 2] or trainable[:1])
    # Kernels also copy an operand into the layout that they want, which no trace shows.
    return replace(counted, activations=memory.peak + memory.largest)


def _attention_flops(query: torch.Size, key: torch.Size, value: torch.Size, *_: Any, **__: Any) -> int:
    return int(sdpa_flop_count(query, key, value))


class _MemoryTracker(TorchDispatchMode):
    """Counts the operations that are not mere views, and the most bytes that their results hold at one time."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operations = 0
        self.peak = 0
        self.largest = 0
        self._held = 0
        self._known = weakref.WeakSet(parameter.untyped_storage() for parameter in model.parameters())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        storages = [leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        if storages and not func.is_view:
            self.operations += 1
        for storage in storages:
            if storage not in self._known:
                self._known.add(storage)
                self._held += storage.nbytes()
                self.largest = max(self.largest, storage.nbytes())
                weakref.finalize(storage, self._release, storage.nbytes())
        self.peak = max(self.peak, self._held)
        return result

    def _release(self, size: int) -> None:
        self._held -= size
