"""Decides which frozen parameters a checkpoint leaves out, because they are stored elsewhere already."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from workers.distributed.process_group import ProcessGroup
from workers.distributed.shards import local_shard


class FrozenParameters:
    """The frozen parameters that still have the values with which the model was loaded.

    Users' code may write into one, as it does for a target network. From then on, every checkpoint holds it.
    """

    def __init__(
        self, model: nn.Module, pretrained: Collection[str], changed: Collection[str], group: ProcessGroup | None
    ) -> None:
        """`changed` are known to differ from their stored values. The `group` is given if code may write into any."""
        saved = model.state_dict(keep_vars=True)
        self._group = group
        self._pretrained = set(pretrained)
        self.tensors: dict[str, Tensor] = {
            name: value
            for name, value in saved.items()
            if isinstance(value, nn.Parameter) and not value.requires_grad and name not in changed
        }
        self._model = model
        self._checksums = _checksums(self.tensors) if group else {}

    @property
    def in_a_checkpoint(self) -> set[str]:
        """The names of those that only a checkpoint can supply. `build` loads the others from a pretrained model."""
        return self.tensors.keys() - self._pretrained

    def drop_changed(self) -> None:
        """Every rank must call it."""
        if self._group and self.tensors:
            live = self._model.state_dict(keep_vars=True)
            now = _checksums({name: live[name] for name in self.tensors})
            of_ranks = self._group.all_gather_object({name for name in now if now[name] != self._checksums[name]})
            changed = set[str]().union(*of_ranks)
            self.tensors = {name: tensor for name, tensor in self.tensors.items() if name not in changed}


def _checksums(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """Sums each tensor's bits, with weights by place so that neither a swap nor opposite changes go unseen."""

    def checksum(tensor: Tensor) -> Tensor:
        bits = local_shard(tensor.detach()).float().flatten().view(torch.int32)
        return (bits * (torch.arange(len(bits), dtype=torch.int32, device=bits.device) | 1)).sum()

    return {name: int(checksum(tensor)) for name, tensor in tensors.items()}
