"""`shard_optimizer`: each parameter has one worker that keeps its optimizer state and its EMA, as in ZeRO stage 1.

Parameters are never split, so the arithmetic and the saved files are those of an unsharded stage.
"""

import heapq
from collections.abc import Mapping

from torch import Tensor, nn

from workers.distributed.process_group import ProcessGroup, Values


class Shards:
    def __init__(self, parameters: Mapping[str, nn.Parameter], process_group: ProcessGroup, *, sharded: bool) -> None:
        self._process_group = process_group
        self._by_rank = _deal(parameters, process_group.world_size) if sharded and process_group.world_size > 1 else []
        self.own = self._by_rank[process_group.rank] if self._by_rank else dict(parameters)
        self._others = [parameter for name, parameter in parameters.items() if name not in self.own]

    def keep_own_gradients(self) -> None:
        """An optimizer neither updates a parameter without a gradient, nor keeps state for it."""
        for parameter in self._others:
            parameter.grad = None

    def exchange_weights(self) -> None:
        for rank, parameters in enumerate(self._by_rank):
            self._process_group.broadcast([parameter.detach() for parameter in parameters.values()], source=rank)

    def collect(self, own: Values) -> dict[str, Tensor | float]:
        """For the leader, everyone's values. Those of other workers arrive in host memory."""
        collected = dict(own)
        for rank in range(1, len(self._by_rank)):
            collected |= self._process_group.send(own, source=rank, keep=self._process_group.is_main)
        return collected


def _deal(parameters: Mapping[str, nn.Parameter], workers: int) -> list[dict[str, nn.Parameter]]:
    """The largest first, each to the worker that holds the least."""
    hands: list[dict[str, nn.Parameter]] = [{} for _ in range(workers)]
    loads = [(0, rank) for rank in range(workers)]
    for name in sorted(parameters, key=lambda name: -parameters[name].numel()):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + parameters[name].numel(), rank))
        hands[rank][name] = parameters[name]
    return hands
