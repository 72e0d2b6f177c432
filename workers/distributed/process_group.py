"""The collectives among the workers that train a stage together. With a single worker, they do nothing."""

import contextlib
import functools
import os
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate.utils import check_cuda_p2p_ib_support
from torch import Tensor

from schemas.config.run import DeviceKind
from schemas.records.checkpoints import WorkerInfo
from workers.runtime.failures import CollectiveError, is_out_of_memory

T = TypeVar("T")
Values = Mapping[str, Tensor | float]
Items = Iterable[tuple[str, Tensor | float]]

_BUCKET_BYTES = 2**24
_BACKGROUND_TIMEOUT = timedelta(days=1)  # a rank waits there for the slowest upload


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
        gpu_name = torch.cuda.get_device_name(self.device) if kind == "cuda" else None
        self.info = WorkerInfo(
            host=socket.gethostname(), pid=os.getpid(), gpu_ids=list(gpu_ids), node=node, gpu_name=gpu_name
        )

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def local_batch(self, positions: range) -> range:
        """Returns this rank's part of a batch. Taking every n-th position keeps it to its own lanes of the data."""
        return positions[(self.rank - positions.start) % self.world_size :: self.world_size]

    def all_gather_object(self, value: T, group: dist.ProcessGroup | None = None) -> list[T]:
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        with collective():
            dist.all_gather_object(values, value, group)
        return values

    def broadcast_object(self, value: T, source: int = 0) -> T:
        box = [value]
        if self.world_size > 1:
            with collective():
                dist.broadcast_object_list(box, source)
        return box[0]

    def broadcast_each(self, items: Items, source: int = 0) -> Iterator[tuple[str, Tensor | float]]:
        """Yields the source's items on every rank. They are sent a bucket at a time, and arrive on the device."""
        if self.world_size == 1:
            yield from items
            return
        sends = self.rank == source
        buckets = _buckets(items if sends else ())
        layout: dict[str, Any]
        while True:
            bucket = next(buckets, {})
            layout = {name: (v.shape, v.dtype) if isinstance(v, Tensor) else v for name, v in bucket.items()}
            if not (layout := self.broadcast_object(layout, source)):
                return
            if not sends:
                for name, entry in layout.items():
                    is_tensor = isinstance(entry, tuple)
                    bucket[name] = torch.empty(entry[0], dtype=entry[1], device=self.device) if is_tensor else entry
            self.broadcast([value for value in bucket.values() if isinstance(value, Tensor)], source=source)
            yield from bucket.items()

    def all_to_all(self, outgoing: Sequence[Sequence[Tensor]], incoming: Sequence[Sequence[Tensor]]) -> None:
        """Sends `outgoing[r]` to rank r, and overwrites `incoming[r]` with what that rank sends."""
        sent = self._packed([tensor for tensors in outgoing for tensor in tensors])
        sizes_out, sizes_in = ([sum(t.nbytes for t in tensors) for tensors in side] for side in (outgoing, incoming))
        received = sent.new_empty(sum(sizes_in))
        with collective():
            dist.all_to_all_single(received, sent, sizes_in, sizes_out)
        _unpack(received, [tensor for tensors in incoming for tensor in tensors])

    def for_another_thread(self) -> Callable[[T], list[T]]:
        """Returns an `all_gather_object` on a gloo group of its own, which cannot mix with training's collectives."""
        with collective():
            group = dist.new_group(backend="gloo", timeout=_BACKGROUND_TIMEOUT)
        return functools.partial(self.all_gather_object, group=group)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Replaces the tensor by its sum over the ranks, and returns it."""
        if self.world_size > 1:
            with collective():
                dist.all_reduce(tensor)
        return tensor

    def broadcast(self, tensors: Sequence[Tensor], *, source: int) -> None:
        """Overwrites the tensors with the source's."""
        if self.world_size == 1 or not tensors:
            return
        packed = self._packed(tensors)
        with collective():
            dist.broadcast(packed, source)
        if self.rank != source:
            _unpack(packed, tensors)

    def _packed(self, tensors: Sequence[Tensor]) -> Tensor:
        """Joins the tensors' bytes on the device, since one large collective is much faster than many small ones."""
        parts = [tensor.detach().to(self.device).reshape(-1) for tensor in tensors if tensor.numel()]
        nothing = torch.empty(0, dtype=torch.uint8, device=self.device)
        return torch.cat([nothing, *(part.contiguous().view(torch.uint8) for part in parts)])


def on_host(items: Items) -> Iterator[tuple[str, Tensor | float]]:
    """Moves each tensor to host memory as it arrives, so that they never fill the device."""
    for name, value in items:
        yield name, value.cpu() if isinstance(value, Tensor) else value


@torch.no_grad()
def _unpack(packed: Tensor, tensors: Sequence[Tensor]) -> None:
    for tensor, part in zip(tensors, packed.split([tensor.nbytes for tensor in tensors]), strict=True):
        if tensor.numel():
            tensor.copy_(part.clone().view(tensor.dtype).view(tensor.shape))  # the clone is aligned


def _buckets(items: Items) -> Iterator[dict[str, Tensor | float]]:
    bucket: dict[str, Tensor | float] = {}
    size = 0
    for name, value in items:
        bucket[name] = value
        size += value.nbytes if isinstance(value, Tensor) else 0
        if size >= _BUCKET_BYTES:
            yield bucket
            bucket, size = {}, 0
    if bucket:
        yield bucket


@contextlib.contextmanager
def collective(*, among_other_work: bool = False) -> Iterator[None]:
    """Turns the failure of a collective into a `CollectiveError`."""
    try:
        yield
    except RuntimeError as error:
        # gloo has no exception of its own, but its messages name its source files.
        is_collective = not among_other_work or isinstance(error, dist.DistError) or "gloo" in str(error).lower()
        if is_out_of_memory(error) or "device-side assert" in str(error) or not is_collective:
            raise
        raise CollectiveError(str(error)) from error
