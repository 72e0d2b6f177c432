"""Data parallelism as the training step sees it, and its default form, in which every rank holds the whole model.

`DataParallel` uses torch's DDP, which all-reduces the gradients while the backward pass is still running. With
`shard_optimizer`, torch's `ZeroRedundancyOptimizer` keeps each parameter's optimizer state on one rank. Parameters are
never split there, so the arithmetic and the checkpoints are those of an unsharded stage.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from accelerate import Accelerator
from accelerate.utils import DistributedDataParallelKwargs
from torch import Tensor, nn
from torch.optim import Optimizer

from schemas.config.stage import StageConfig
from schemas.errors import RunError
from schemas.log import logger
from workers.distributed.process_group import ProcessGroup, Values, collective, on_host
from workers.distributed.shards import local_shard

T = TypeVar("T")
Groups = list[dict[str, Any]]
MakeOptimizer = Callable[..., Optimizer]
"""It is called with parameter groups and `lr`."""

# DDP reduces a bucket once all of its gradients are ready, so a small model needs small buckets for any overlap.
_MIN_BUCKETS = 16
_MIN_BUCKET_MIB, _MAX_BUCKET_MIB = 0.25, 25


class Runner(nn.Module):
    """Lets DDP and FSDP, which hook into a module's call, wrap a loss that calls the model in any way it likes."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, compute: Callable[[], T]) -> T:
        return compute()


class DataParallel:
    """Keeps one model in step across a process group. Every rank must call the same methods in the same order."""

    def __init__(self, group: ProcessGroup, config: StageConfig) -> None:
        self._group = group
        self._config = config
        self._ddps: dict[str, nn.Module] = {}
        self._ddp: nn.Module | None = None
        self._shards_optimizer = False

    def wrap(self, model: nn.Module, precision: str) -> nn.Module:
        """Returns the model on this rank's device, ready to train."""
        return model.to(self._group.device)

    def build_optimizer(self, make: MakeOptimizer, groups: Groups, lr: float, kind: str | None) -> Optimizer:
        """`kind` is the config's name for the optimizer, or None for a stage's own class."""
        # Muon's step is costly enough that each rank should do only its part.
        if self._group.world_size == 1 or not (self._config.shard_optimizer or kind == "muon"):
            return make(groups, lr=lr)
        if len({parameter.dtype for group in groups for parameter in group["params"]}) > 1:
            logger.warning(f"{self._config.name}: torch cannot shard an optimizer whose parameters differ in type.")
            return make(groups, lr=lr)
        from torch.distributed.optim import ZeroRedundancyOptimizer

        self._shards_optimizer = True
        return ZeroRedundancyOptimizer(groups, make, lr=lr)  # type: ignore[arg-type]

    def optimized_here(self, optimizer: Optimizer) -> tuple[Optimizer, dict[Tensor, Tensor]]:
        """Returns this rank's own optimizer, and maps each parameter that it updates to the key of its state."""
        local = getattr(optimizer, "optim", optimizer) if self._shards_optimizer else optimizer
        return local, {parameter: parameter for group in local.param_groups for parameter in group["params"]}

    def passes(self, own: int, most: int | None) -> int:
        """Returns how many passes a rank with `own` micro-batches must run, given the `most` of any if known."""
        return own

    def begin_update(self, name: str, parameters: Sequence[nn.Parameter]) -> None:
        """Says whose gradients the next passes compute. Each update has its own DDP, so that only these are sent."""
        if self._group.world_size > 1 and name not in self._ddps:
            self._ddps[name] = _ddp(parameters, self._group)
        self._ddp = self._ddps.get(name)

    def forward(self, compute: Callable[[], T]) -> T:
        return compute()

    def backward(self, loss: Tensor, *, sync: bool) -> None:
        """Adds to the gradients. With `sync`, for an update's last pass, they become their sum over the ranks."""
        if self._ddp is None:
            loss.backward()
            return
        loss = loss * self._group.world_size  # DDP takes the mean
        if sync and self._config.model.runs_user_code and not _ddp_can_follow(loss, self._ddp):
            # The gradients are computed first, and a pass that adds zero to one of them starts the all-reduce.
            loss.backward()
            parameters = list(self._ddp.parameters())
            loss = next((each for each in parameters if each.grad is not None), parameters[0]).sum() * 0
        with collective(among_other_work=True):
            (self._ddp(lambda: loss) if sync else loss).backward()

    def grad_norm(self, parameters: Sequence[Tensor]) -> Tensor:
        return torch.nn.utils.get_total_norm(_gradients(parameters)).to(self._group.device, torch.float32)

    def clip(self, parameters: Sequence[Tensor], norm: float, max_norm: float | None) -> None:
        if max_norm and norm > max_norm:
            torch._foreach_mul_(_gradients(parameters), max_norm / norm)

    def sync_buffers(self, buffers: Sequence[Tensor]) -> None:
        """Broadcasts rank 0's buffers. Only those are saved, so a resumed run would otherwise differ."""
        self._group.broadcast(buffers, source=0)

    def sum_metrics(self, metrics: Mapping[str, float]) -> dict[str, float]:
        sums: dict[str, float] = {}
        for of_rank in self._group.all_gather_object(metrics):
            for name, value in of_rank.items():
                sums[name] = sums.get(name, 0) + value
        return sums

    @property
    def saves_here(self) -> bool:
        """Whether this rank writes files of a checkpoint."""
        return self._group.is_main

    def gather_state(self, local: Values) -> dict[str, Tensor | float]:
        """Returns what this rank saves of a sharded optimizer or EMA. Other ranks' values arrive in host memory."""
        gathered = dict(local)
        if not self._shards_optimizer:
            return gathered
        on_main = self._group.broadcast_object(set(local))  # an update that is not sharded has its state everywhere
        own = [(name, value) for name, value in local.items() if name not in on_main]
        for rank in range(1, self._group.world_size):
            received = self._group.broadcast_each(own, source=rank)
            gathered.update(on_host(item for item in received if self._group.is_main))
        return gathered

    def weights_agree(self, model: nn.Module) -> bool:
        """Tells whether all ranks have the same weights, by the sum of their bits."""
        if self._group.world_size == 1:
            return True
        sums = [parameter.detach().float().view(torch.int32).sum() for parameter in model.parameters()]
        return len(set(self._group.all_gather_object(int(torch.stack(sums).sum())))) == 1


def _gradients(parameters: Sequence[Tensor]) -> list[Tensor]:
    return [local_shard(parameter.grad) for parameter in parameters if parameter.grad is not None]


def _ddp(parameters: Sequence[nn.Parameter], group: ProcessGroup) -> nn.Module:
    mebibytes = sum(parameter.nbytes for parameter in parameters) / 2**20
    settings = DistributedDataParallelKwargs(
        # Without this, DDP regroups its buckets after the first step, and a resumed run would round differently.
        find_unused_parameters=True,
        gradient_as_bucket_view=True,
        bucket_cap_mb=min(max(mebibytes / _MIN_BUCKETS, _MIN_BUCKET_MIB), _MAX_BUCKET_MIB),
    )
    # accelerate's precision is process-wide, and each stage has its own, so the trainer applies that itself.
    accelerator = Accelerator(
        cpu=group.device.type == "cpu", mixed_precision="no", device_placement=False, kwargs_handlers=[settings]
    )
    if accelerator.num_processes != group.world_size:
        raise RunError(
            f"accelerate sees {accelerator.num_processes} processes where the stage has {group.world_size}. "
            "Do not create an `Accelerator` or set RANK or WORLD_SIZE yourself, but set the stage's `devices`."
        )
    with collective():
        ddp: nn.Module = accelerator.prepare_model(Runner(nn.ParameterList(parameters)))
    return ddp


def graph_of(loss: Tensor) -> list[Any]:
    """Returns the nodes of the backward pass. The node of a parameter has it as its `variable`."""
    nodes = [loss.grad_fn] if loss.grad_fn else []
    seen = set(nodes)
    for node in nodes:
        for parent, _ in node.next_functions:
            if parent is not None and parent not in seen:
                seen.add(parent)
                nodes.append(parent)
    return nodes


def _ddp_can_follow(loss: Tensor, ddp: nn.Module) -> bool:
    """DDP must find a parameter in the graph, and all that get a gradient. Reentrant checkpointing hides some."""
    nodes = graph_of(loss)
    own = set(map(id, ddp.parameters()))
    is_reentrant = any(node.name() == "CheckpointFunctionBackward" for node in nodes)
    return not is_reentrant and any(id(getattr(node, "variable", None)) in own for node in nodes)
