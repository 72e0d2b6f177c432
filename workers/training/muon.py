"""Muon (Jordan et al. 2024), at AdamW's size of update (Liu et al. 2025).

torch's own takes no convolutions, leaves the other parameters to a second optimizer, and computes in bf16 on a CPU too.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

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


def orthogonalised_together(stacks: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Does the same for stacks of different shapes, in one batch. Rows and columns of zeros stay zero in it."""
    if len(stacks) == 1:
        return [orthogonalised(stacks[0], dtype)]
    wide = [stack.mT if stack.shape[1] > stack.shape[2] else stack for stack in stacks]
    rows, columns = (max(stack.shape[axis] for stack in wide) for axis in (1, 2))
    padded = [functional.pad(stack, (0, columns - stack.shape[2], 0, rows - stack.shape[1])) for stack in wide]
    results = orthogonalised(torch.cat(padded), dtype).split([len(stack) for stack in stacks])
    return [
        (result.mT if stack.shape[1] > stack.shape[2] else result)[:, : stack.shape[1], : stack.shape[2]]
        for result, stack in zip(results, stacks, strict=True)
    ]


def batches(matrices: Sequence[Tensor], *, mix_shapes: bool) -> Iterator[list[list[Tensor]]]:
    """Divides the matrices into batches of bounded size. A batch is a list of matrices for each of its shapes."""

    def sides(matrix: Tensor) -> list[int]:
        return sorted((matrix.shape[0], matrix.numel() // matrix.shape[0]), reverse=True)

    batch: dict[Any, list[Tensor]] = defaultdict(list)
    count = columns = rows = 0
    for matrix in sorted(matrices, key=lambda matrix: (sides(matrix), matrix.shape), reverse=True):
        long, short = sides(matrix)
        kind = matrix.shape, matrix.dtype
        is_full = (count + 1) * columns * max(rows, short) > _MAX_BATCH_VALUES
        if batch and (is_full or not (mix_shapes or kind in batch)):
            yield list(batch.values())
            batch.clear()
            count = columns = rows = 0
        batch[kind].append(matrix)
        count, columns, rows = count + 1, max(columns, long), max(rows, short)
    if batch:
        yield list(batch.values())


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
            by_device = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None and is_muon_matrix(parameter.shape):
                    by_device[parameter.device].append(parameter)
            for device, matrices in by_device.items():
                # On a GPU, launching a small matrix product takes longer than computing its padding.
                for batch in batches(matrices, mix_shapes=device.type == "cuda"):
                    momenta = [self._nesterov(alike, group["betas"][0]) for alike in batch]
                    directions = orthogonalised_together(momenta, _working_type(device))
                    for alike, stack in zip(batch, directions, strict=True):
                        _move(alike, stack, group["lr"], group["weight_decay"])
        return super().step(closure)

    def _nesterov(self, parameters: list[Tensor], beta: float) -> Tensor:
        """Moves the gradients into the momenta, and returns Nesterov's look-ahead as `[B, rows, columns]`."""
        gradients, momenta = [], []
        for parameter in parameters:
            assert parameter.grad is not None
            if not (state := self.state[parameter]):
                state["momentum"] = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
            momenta.append(state["momentum"])
            parameter.grad = None
        torch._foreach_lerp_(momenta, gradients, 1 - beta)
        return torch.stack(torch._foreach_lerp(gradients, momenta, beta)).flatten(2).float()


def _move(parameters: list[Tensor], directions: Tensor, lr: float, weight_decay: float) -> None:
    rate = lr * _ADAMW_RMS * max(directions.shape[1:]) ** 0.5
    if weight_decay:
        torch._foreach_mul_(parameters, 1 - lr * weight_decay)
    # One kernel serves all parameters only if the directions have their type and their strides.
    steps = directions.contiguous().to(parameters[0].dtype).view(-1, *parameters[0].shape)
    torch._foreach_sub_(parameters, steps.unbind(), alpha=rate)
