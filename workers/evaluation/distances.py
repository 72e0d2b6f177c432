"""Computes the distances between two sets of features that FID and KID are."""

import torch
from torch import Tensor

_MAX_KERNEL_ROWS = 10_000
_KERNEL_BLOCK_ROWS = 1000


def frechet_distance(first: Tensor, second: Tensor) -> float:
    """Returns the Fréchet distance between two sets of features (Heusel et al. 2017, equation 6).

    With covariances AᵀA and BᵀB, the trace of the root of their product is the sum of the singular values of ABᵀ.
    That needs no root of a matrix, which is unstable with fewer images than features.
    """
    first, second = first.double(), second.double()
    a, b = (torch.linalg.qr((x - x.mean(0)) / (len(x) - 1) ** 0.5, mode="r").R for x in (first, second))
    spread = a.square().sum() + b.square().sum() - 2 * torch.linalg.svdvals(a @ b.T).sum()
    return max(float((first.mean(0) - second.mean(0)).square().sum() + spread), 0.0)


def kernel_distance(first: Tensor, second: Tensor) -> float:
    """Returns the unbiased squared MMD with a cubic kernel (Bińkowski et al. 2018), over all pairs and not subsets."""
    x, y = (features[:_MAX_KERNEL_ROWS].double() for features in (first, second))

    def kernel(products: Tensor) -> float:
        return float((products / x.shape[1] + 1).pow(3).sum())

    def total(rows: Tensor, columns: Tensor) -> float:
        return sum(kernel(block @ columns.T) for block in rows.split(_KERNEL_BLOCK_ROWS))

    within = sum((total(z, z) - kernel(z.square().sum(1))) / (len(z) * (len(z) - 1)) for z in (x, y))
    return within - 2 * total(x, y) / (len(x) * len(y))


DISTANCES = {"fid": frechet_distance, "kid": kernel_distance}
