"""Frees a trainer's memory while another stage has the device, and refills it from its snapshot.

The tensors stay the same objects, so a stage's turn costs one copy, and no building or compiling.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from workers.checkpoint.snapshot import Snapshot

_SMALLEST_BYTES = 1024

LiveState = Mapping[str, Mapping[str, Tensor | float]]
"""By blob and name."""


def _owns_its_storage(tensor: Tensor) -> bool:
    return tensor.untyped_storage().nbytes() == tensor.nbytes >= _SMALLEST_BYTES


class Parked:
    def __init__(self, live: LiveState, snapshot: Snapshot) -> None:
        """`snapshot` must hold the present values. Until `refill`, the tensors are empty."""
        self._emptied: list[tuple[Tensor, tuple[int, ...], Tensor]] = []
        for blob, values in live.items():
            copies = snapshot[blob].by_name()
            for name, tensor in values.items():
                if isinstance(tensor, Tensor) and _owns_its_storage(tensor):
                    self._emptied.append((tensor, tensor.stride(), copies[name]))
                    tensor.data = tensor.new_empty(0)  # MPS cannot resize a storage

    @torch.no_grad()
    def refill(self) -> None:
        for tensor, strides, copy in self._emptied:
            tensor.data = tensor.new_empty_strided(copy.shape, strides).copy_(copy, non_blocking=tensor.is_cuda)
