"""`shard_model`: torch's FSDP2 divides each parameter, with its gradient, optimizer state and EMA, among the ranks.

A block's weights are all-gathered just before it runs, and freed again afterwards. Every pass is therefore a
collective: all ranks must run as many passes, through the same blocks.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.optim import Optimizer

from schemas.errors import UsageError
from workers.distributed.data_parallel import DataParallel, Groups, MakeOptimizer, Runner, T, graph_of
from workers.distributed.process_group import Values, collective
from workers.distributed.shards import blocks_of, is_sharded
from workers.distributed.whole_tensors import WholeTensorOptimizer, assign_owners
from workers.runtime.devices import DTYPES


class FullyShardedDataParallel(DataParallel):
    """Trains a model of which each rank holds only some rows of every parameter."""

    def wrap(self, model: nn.Module, precision: str) -> nn.Module:
        """Shards a model that is in host memory. Only one block at a time is ever whole on the device."""
        for name, parameter in model.named_parameters():
            if not parameter.ndim:
                raise UsageError(
                    f"stages.{self._config.name}.shard_model: FSDP cannot shard {name}, which is a scalar. "
                    "Give it the shape (1,)."
                )
        self._runner = Runner(model)
        assert dist.group.WORLD is not None
        mesh = DeviceMesh.from_group(dist.group.WORLD, self._group.device.type)
        # Autocast would keep a 16-bit copy of every block until the backward pass, so they are gathered in 16 bits.
        half = MixedPrecisionPolicy(DTYPES[precision], torch.float32, cast_forward_inputs=False)
        blocks = blocks_of(model, self._config.model)
        for block in blocks:
            keeps_precision = precision == "fp32" or any(True for _ in block.buffers())
            fully_shard(_contiguous(block), mesh=mesh, mp_policy=MixedPrecisionPolicy() if keeps_precision else half)
        root = fully_shard(_contiguous(self._runner), mesh=mesh)
        # In its first pass FSDP notes the types of what is trainable, and a real one may freeze another update's.
        with torch.no_grad():
            self.forward(lambda: None)
        root.reshard()
        self._owners = assign_owners(list(model.parameters()), self._group.world_size)
        self._names: dict[int, str] = {}
        if self._config.model.runs_user_code:
            paths = {module: path for path, module in model.named_modules()}
            for module in [*blocks, self._runner]:
                module.register_forward_pre_hook(functools.partial(self._note_names, paths.get(module)))
        return model

    def _note_names(self, path: str | None, module: Any, _inputs: object) -> None:
        """A graph refers to the gathered parameters, which are in their modules only while those run."""
        named = module.module.named_parameters() if path is None else module.named_parameters(path)
        self._names |= {id(parameter): name for name, parameter in named}

    def build_optimizer(self, make: MakeOptimizer, groups: Groups, lr: float, kind: str | None) -> Optimizer:
        if kind == "adamw":  # it treats each number by itself, and so works on shards
            return make(groups, lr=lr)
        return WholeTensorOptimizer(make, groups, lr, self._owners, self._group)

    def optimized_here(self, optimizer: Optimizer) -> tuple[Optimizer, dict[Tensor, Tensor]]:
        if isinstance(optimizer, WholeTensorOptimizer):
            return optimizer.local, optimizer.wholes
        return super().optimized_here(optimizer)

    def passes(self, own: int, most: int | None) -> int:
        return most or max(self._group.all_gather_object(own))

    def begin_update(self, name: str, parameters: Sequence[nn.Parameter]) -> None:
        pass

    def forward(self, compute: Callable[[], T]) -> T:
        with collective(among_other_work=True):
            output: T = self._runner(compute)
        return output

    def backward(self, loss: Tensor, *, sync: bool) -> None:
        """Reduce-scatters in every pass, since waiting for the last would need the whole gradient on each rank."""
        if self._config.model.runs_user_code:
            self._check_same_parameters(loss)
        with collective(among_other_work=True):
            (loss * self._group.world_size).backward()  # FSDP takes the mean

    def _check_same_parameters(self, loss: Tensor) -> None:
        """FSDP would add up the gradients of different parameters without noticing, if their sizes agreed."""
        used = {self._names.get(id(getattr(node, "variable", None)), "") for node in graph_of(loss)}
        of_ranks = self._group.all_gather_object(used - {""})
        if differing := set.union(*of_ranks) - set.intersection(*of_ranks):
            raise UsageError(
                f"stages.{self._config.name}.shard_model: only some of its workers used {min(differing)} in a pass. "
                "Make every pass use the same parameters, or use `shard_optimizer` instead."
            )

    def grad_norm(self, parameters: Sequence[Tensor]) -> Tensor:
        return self._group.all_reduce(super().grad_norm(parameters).square()).sqrt()

    @property
    def saves_here(self) -> bool:
        return True

    def gather_state(self, local: Values) -> dict[str, Tensor | float]:
        return dict(local)

    def weights_agree(self, model: nn.Module) -> bool:
        return True  # there is only one copy of each weight


def _contiguous(module: nn.Module) -> nn.Module:
    """FSDP refuses `channels_last` parameters. Convolutions still use that layout, as their inputs have it."""
    for parameter in module.parameters():
        if not is_sharded(parameter):
            parameter.data = parameter.data.contiguous()
    return module
