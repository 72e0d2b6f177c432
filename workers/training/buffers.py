"""A model's saved buffers, such as running statistics, which a forward pass changes without any optimizer."""

from torch import Tensor, nn

from workers.distributed.process_group import ProcessGroup


class Buffers:
    def __init__(self, model: nn.Module) -> None:
        saved = model.state_dict().keys()
        self.names = frozenset(name for name, _ in model.named_buffers(remove_duplicate=False) if name in saved)
        # Looked up each time, since a module may replace its buffer rather than write into it.
        places = (name.rpartition(".") for name in sorted(self.names))
        self._places = [(model.get_submodule(owner), name) for owner, _, name in places]

    def _now(self) -> list[Tensor]:
        return [getattr(module, name).detach() for module, name in self._places]

    def copies(self) -> list[Tensor]:
        return [buffer.clone() for buffer in self._now()]

    def put_back(self, copies: list[Tensor]) -> None:
        for buffer, copy in zip(self._now(), copies, strict=True):
            buffer.copy_(copy)

    def follow_leader(self, process_group: ProcessGroup) -> None:
        """Only the leader's are saved, so a resumed team would otherwise differ from an unbroken one."""
        process_group.broadcast(self._now(), source=0)
