"""The collectives among the workers that train a stage together. With a single worker, they do nothing."""

import contextlib
import os
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate.utils import check_cuda_p2p_ib_support
from torch import Tensor

from schemas.config.run import DeviceKind
from schemas.records.run import WorkerInfo
from workers.runtime.failures import CollectiveError, is_out_of_memory

T = TypeVar("T")
Values = Mapping[str, Tensor | float]

_BUCKET_ELEMENTS = 2**26


class ProcessGroup:
    """One worker's view of its group. The backend has already called `init_process_group`."""

    def __init__(
        self,
        kind: DeviceKind,
        rank: int = 0,
        world_size: int = 1,
        gpu_ids: Sequence[int | str] = (),
        node: str | None = None,
    ) -> None:
        # Without this, accelerate refuses to start on a machine with several RTX 40 cards and an old driver.
        if kind == "cuda" and not check_cuda_p2p_ib_support():
            os.environ.update(NCCL_P2P_DISABLE="1", NCCL_IB_DISABLE="1")
        self.rank = rank
        self.world_size = world_size
        self.device = torch.device("cuda", torch.cuda.current_device()) if kind == "cuda" else torch.device(kind)
        if kind == "cuda" and not gpu_ids:
            gpu_ids = [self.device.index]
        self.info = WorkerInfo(host=socket.gethostname(), pid=os.getpid(), gpu_ids=list(gpu_ids), node=node)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def local_batch(self, positions: range) -> range:
        """Returns this rank's part of a batch. Taking every n-th position keeps it to its own lanes of the data."""
        return positions[(self.rank - positions.start) % self.world_size :: self.world_size]

    def all_gather_object(self, value: T) -> list[T]:
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        with _collective():
            dist.all_gather_object(values, value)
        return values

    def broadcast_object(self, value: T, source: int = 0) -> T:
        box = [value]
        if self.world_size > 1:
            with _collective():
                dist.broadcast_object_list(box, source)
        return box[0]

    def broadcast_to_host(self, values: Values, *, source: int, keep: bool = True) -> dict[str, Tensor | float]:
        """Copies the source's values, one at a time, into the host memory of each other rank that sets `keep`."""
        sends = self.rank == source
        layout = {name: (v.shape, v.dtype) if isinstance(v, Tensor) else v for name, v in values.items() if sends}
        received: dict[str, Tensor | float] = {}
        for name, entry in self.broadcast_object(layout, source).items():
            if isinstance(entry, tuple):
                buffer = torch.empty(entry[0], dtype=entry[1], device=self.device)
                with _collective():
                    dist.broadcast(buffer.copy_(torch.as_tensor(values[name])) if sends else buffer, source)
            if keep and not sends:
                received[name] = buffer.cpu() if isinstance(entry, tuple) else entry
        return received

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        """Replaces each tensor by its sum over the ranks. The buckets are fixed, and so is the rounding."""
        self._in_buckets(tensors, dist.all_reduce)

    def broadcast(self, tensors: Sequence[Tensor], *, source: int) -> None:
        self._in_buckets(tensors, lambda flat: dist.broadcast(flat, source))

    def _in_buckets(self, tensors: Sequence[Tensor], collective: Callable[[Tensor], object]) -> None:
        if self.world_size == 1:
            return
        for bucket in _buckets(tensors):
            flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
            with _collective():
                collective(flat)
            for tensor, result in zip(bucket, flat.split([t.numel() for t in bucket]), strict=True):
                tensor.copy_(result.view(tensor.shape))


@contextlib.contextmanager
def _collective() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # gloo has no exception of its own
        if is_out_of_memory(error):
            raise
        raise CollectiveError(str(error)) from error


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        bucket, elements = [], 0
        for tensor in (tensor for tensor in tensors if tensor.dtype == dtype):
            bucket.append(tensor)
            elements += tensor.numel()
            if elements >= _BUCKET_ELEMENTS:
                yield bucket
                bucket, elements = [], 0
        if bucket:
            yield bucket
