"""Muon (Jordan et al. 2024), at AdamW's size of update (Liu et al. 2025).

torch's own takes no convolutions, leaves the other parameters to a second optimizer, and computes in bf16 on a CPU too.
"""

import functools
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from schemas.config.stage import is_muon_matrix
from workers.runtime.devices import resolve_precision

_NEWTON_SCHULZ, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5
_ADAMW_RMS = 0.2
_MAX_BATCH_VALUES = 2**24  # bounds the memory of the iteration


def orthogonalised(matrices: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Returns matrices `[B, rows, columns]` with the same singular vectors, and singular values of roughly 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT, dtype).mT
    linear, cubic, quintic = _NEWTON_SCHULZ
    matrices = (matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)).to(dtype)
    for _ in range(_ITERATIONS):
        gram = matrices @ matrices.mT
        factor = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrices = torch.baddbmm(matrices, factor, matrices, beta=linear)
    return matrices


@functools.cache
def _working_type(device: torch.device) -> torch.dtype:
    """The iteration is stable in bf16, which is several times faster, but only on a GPU that has it."""
    return torch.bfloat16 if resolve_precision("auto", device) == "bf16" else torch.float32


class Muon(torch.optim.AdamW):
    """Matrices and kernels follow their orthogonalised momentum. The rest is left to AdamW."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Updates all parameters, and sets the gradients of the matrices to None."""
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None and is_muon_matrix(parameter.shape):
                    by_shape[parameter.shape, parameter.dtype, parameter.device].append(parameter)
            for alike in by_shape.values():
                size = max(_MAX_BATCH_VALUES // alike[0].numel(), 1)
                for first in range(0, len(alike), size):
                    self._move(alike[first : first + size], group)
        return super().step(closure)

    def _move(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        """Updates matrices of one shape together, which takes far fewer kernels than one by one."""
        beta = group["betas"][0]
        nesterov = []
        for parameter in parameters:
            state, gradient = self.state[parameter], parameter.grad
            assert gradient is not None
            if not state:
                state["momentum"] = torch.zeros_like(parameter)
            nesterov.append(gradient.lerp(state["momentum"].lerp_(gradient, 1 - beta), beta).flatten(1))
            parameter.grad = None
        directions = orthogonalised(torch.stack(nesterov).float(), _working_type(parameters[0].device))
        rate = group["lr"] * _ADAMW_RMS * max(directions.shape[1:]) ** 0.5
        for parameter, direction in zip(parameters, directions, strict=True):
            if group["weight_decay"]:
                parameter.mul_(1 - group["lr"] * group["weight_decay"])
            parameter.sub_(direction.reshape_as(parameter), alpha=rate)
