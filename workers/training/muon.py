"""Muon (Jordan et al. 2024), at AdamW's size of update (Liu et al. 2025).

torch's own takes no convolutions, leaves the other parameters to a second optimizer, and computes in bf16 on a CPU too.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from schemas.config.stage import is_muon_matrix
from workers.runtime.devices import resolve_precision

_NEWTON_SCHULZ, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5
_ADAMW_RMS = 0.2


def orthogonalised(matrix: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Returns a matrix with the same singular vectors, and singular values of roughly 1."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T, dtype).T
    linear, cubic, quintic = _NEWTON_SCHULZ
    matrix = (matrix / matrix.norm().clamp(min=1e-12)).to(dtype)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix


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
            for parameter in group["params"]:
                if parameter.grad is not None and is_muon_matrix(parameter.shape):
                    self._move(parameter, parameter.grad, group)
                    parameter.grad = None
        return super().step(closure)

    def _move(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state, beta = self.state[parameter], group["betas"][0]
        if not state:
            state["momentum"] = torch.zeros_like(parameter)
        nesterov = gradient.lerp(state["momentum"].lerp_(gradient, 1 - beta), beta)
        direction = orthogonalised(nesterov.flatten(1).float(), _working_type(parameter.device))
        if group["weight_decay"]:
            parameter.mul_(1 - group["lr"] * group["weight_decay"])
        parameter.sub_(direction.reshape_as(parameter), alpha=group["lr"] * _ADAMW_RMS * max(direction.shape) ** 0.5)
