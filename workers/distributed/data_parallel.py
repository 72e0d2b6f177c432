"""Data parallelism, as the training step sees it: wrap the model, sync and clip gradients, and gather the state.

Every rank holds the whole model. With `shard_optimizer`, one rank keeps each parameter's optimizer state and EMA, as in
ZeRO stage 1. Parameters are never split, so the arithmetic and the checkpoints are those of an unsharded stage.
"""

import heapq
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, is_initialized
from accelerate.utils import GradientAccumulationPlugin
from torch import Tensor, nn

from schemas.errors import RunError, UsageError
from workers.distributed.process_group import ProcessGroup, Values

Parameters = dict[str, nn.Parameter]


class DataParallel:
    """Keeps one model in step across a process group. Every rank must call the same methods in the same order."""

    def __init__(self, group: ProcessGroup) -> None:
        self._group = group
        self._accelerator = _accelerator(group)
        self._shards: list[Parameters] = []

    def wrap(self, model: nn.Module) -> nn.Module:
        # Evaluation mode only keeps DDP off the model, since `sync_gradients` does the all-reduce.
        wrapped: nn.Module = self._accelerator.prepare_model(model, evaluation_mode=True)
        return wrapped

    def wrap_optimizer(self, optimizer: torch.optim.Optimizer) -> Any:
        return self._accelerator.prepare_optimizer(optimizer)

    def shard(self, parameters: Parameters) -> Parameters:
        """Divides the parameters among the ranks, largest first, and returns those that this rank optimizes."""
        self._shards = [{} for _ in range(self._group.world_size)]
        loads = [(0, rank) for rank in range(self._group.world_size)]
        for name in sorted(parameters, key=lambda name: -parameters[name].numel()):
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + parameters[name].numel(), rank))
            self._shards[rank][name] = parameters[name]
        return self._shards[self._group.rank]

    def backward(self, loss: Tensor) -> None:
        self._accelerator.backward(loss)

    def sync_gradients(self, parameters: Sequence[Tensor], scalars: Sequence[Tensor]) -> None:
        """Sums the gradients over the ranks. The `scalars` are summed in the same all-reduce."""
        if self._group.world_size == 1:
            return
        # A parameter may be used on one rank and not on another. One that no rank used must keep no gradient.
        unused = [index for index, parameter in enumerate(parameters) if parameter.grad is None]
        uses = torch.ones(len(parameters), device=self._group.device)
        for index in unused:
            parameters[index].grad = torch.zeros_like(parameters[index])
            uses[index] = 0
        self._group.all_reduce([*_gradients(parameters), *scalars, uses])
        counts = uses.tolist() if unused else []
        for index in unused:
            if not counts[index]:
                parameters[index].grad = None

    def grad_norm(self, parameters: Sequence[Tensor]) -> Tensor:
        return torch.nn.utils.get_total_norm(_gradients(parameters)).float()

    def clip(self, parameters: Sequence[Tensor], norm: float, max_norm: float | None) -> None:
        if max_norm and norm > max_norm:
            torch._foreach_mul_(_gradients(parameters), max_norm / norm)

    def step(self, optimizer_step: Callable[[], None]) -> None:
        """Runs the optimizer on this rank's shard, and then gives every rank the new weights."""
        for rank, shard in enumerate(self._shards):
            if rank != self._group.rank:
                for parameter in shard.values():
                    parameter.grad = None  # an optimizer then neither updates it nor keeps state for it
        optimizer_step()
        for rank, shard in enumerate(self._shards):
            self._group.broadcast([parameter.detach() for parameter in shard.values()], source=rank)

    def sync_buffers(self, buffers: Sequence[Tensor]) -> None:
        """Broadcasts rank 0's buffers. Only those are saved, so a resumed run would otherwise differ."""
        self._group.broadcast(buffers, source=0)

    def sum_metrics(self, metrics: Mapping[str, float]) -> dict[str, float]:
        sums: dict[str, float] = {}
        for of_rank in self._group.all_gather_object(metrics):
            for name, value in of_rank.items():
                sums[name] = sums.get(name, 0) + value
        return sums

    def gather_state(self, local: Values) -> dict[str, Tensor | float]:
        """Returns the values of all shards on rank 0. Those of the other ranks arrive in host memory."""
        gathered = dict(local)
        for rank in range(1, len(self._shards)):
            gathered |= self._group.broadcast_to_host(local, source=rank, keep=self._group.is_main)
        return gathered

    def weights_agree(self, model: nn.Module) -> bool:
        """Tells whether all ranks have the same weights, by the sum of their bits."""
        if self._group.world_size == 1:
            return True
        sums = [parameter.detach().float().view(torch.int32).sum() for parameter in model.parameters()]
        return len(set(self._group.all_gather_object(int(torch.stack(sums).sum())))) == 1


def _gradients(parameters: Sequence[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def _accelerator(group: ProcessGroup) -> Accelerator:
    """accelerate's precision and accumulation are process-wide, so they stay off and each stage has its own."""
    if is_initialized() and AcceleratorState().mixed_precision != "no":
        raise UsageError(
            "this process has set up accelerate with mixed precision, which would override the stage's "
            "`precision`. Train before creating that Accelerator, or with the Ray backend."
        )
    accelerator = Accelerator(
        cpu=group.world_size > 1 and group.device.type == "cpu",
        mixed_precision="no",
        device_placement=False,
        gradient_accumulation_plugin=GradientAccumulationPlugin(num_steps=1),
    )
    if accelerator.num_processes != group.world_size:
        raise RunError(
            f"accelerate sees {accelerator.num_processes} processes where the stage has {group.world_size}. "
            "Unset RANK, LOCAL_RANK and WORLD_SIZE, and set the stage's `devices` instead."
        )
    return accelerator
