"""Estimates what a stage costs by tracing `Stage.example_loss` with tensors that have no memory."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

from schemas.jobs import StageSpec
from workers.runtime.global_rng import fork_global_rng
from workers.stages.build import BuiltStage, make_stage


@dataclass(frozen=True)
class Footprint:
    parameters: int
    activations: int | None
    """The numbers that one example saves for the backward pass, with fused attention. None if tracing failed."""


def forward_flops(spec: StageSpec) -> int | None:
    """Returns the FLOPs of one example's forward pass, or None if the model cannot run on the meta device."""
    make_stage(spec)  # imports and the constructor must run with real tensors
    try:
        with warnings.catch_warnings(action="ignore"), fork_global_rng(), torch.device("meta"):
            built = BuiltStage(spec, None, torch.device("meta"))
            with FlopCounterMode(display=False) as counter:
                built.stage.example_loss(built.model.eval())
    except Exception:  # any model that reads a tensor's values ends up here
        return None
    return int(counter.get_total_flops()) or None


def footprint(spec: StageSpec) -> Footprint:
    make_stage(spec)
    saved: dict[int, Any] = {}

    def save(tensor: Tensor) -> Tensor:
        saved[id(tensor.untyped_storage())] = tensor.untyped_storage()
        return tensor

    try:
        # Fake CPU tensors choose the fused attention kernel, where meta tensors would save whole attention matrices.
        with warnings.catch_warnings(action="ignore"), fork_global_rng():
            with torch.device("meta"):  # `Module.to` fails on fake parameters, so they cannot be built as such
                built = BuiltStage(spec, None, torch.device("meta"))
            with FakeTensorMode(allow_non_fake_inputs=True):
                built.model.to_empty(device="cpu")
                with torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
                    built.stage.example_loss(built.model.eval())
        weights = {id(parameter.untyped_storage()) for parameter in built.model.parameters()}
        activations = sum(storage.nbytes() for key, storage in saved.items() if key not in weights) // 4
    except Exception:
        built, activations = BuiltStage(spec, None), None
    return Footprint(sum(parameter.numel() for parameter in built.model.parameters()), activations)
