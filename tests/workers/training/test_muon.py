import pytest
import torch
from torch import nn

from workers.training.muon import Muon

SETTINGS = {"lr": 0.01, "weight_decay": 0.5}


def after_steps(shape, make_optimizer, as_matrix=False):
    """The change of a parameter under three fixed gradients."""
    first, *gradients = torch.randn(4, *shape, generator=torch.Generator().manual_seed(0))
    parameter = nn.Parameter(first.flatten(1).clone() if as_matrix else first.clone())
    if parameter.ndim == 4:
        parameter.data = parameter.data.to(memory_format=torch.channels_last)
    optimizer = make_optimizer([parameter])
    for gradient in gradients:
        parameter.grad = gradient.reshape_as(parameter).clone()
        optimizer.step()
    return parameter.detach().reshape(shape) - first


@pytest.mark.parametrize("shape", [(16, 48), (48, 16), (32, 8, 3, 3)])
def test_matrices_and_kernels_move_as_under_torchs_muon_to_its_precision(shape):
    ours = after_steps(shape, lambda parameters: Muon(parameters, **SETTINGS))
    theirs = after_steps(
        shape, lambda p: torch.optim.Muon(p, momentum=0.9, adjust_lr_fn="match_rms_adamw", **SETTINGS), as_matrix=True
    )
    assert (ours - theirs).norm() < 0.02 * theirs.norm()


@pytest.mark.parametrize("shape", [(), (64,), (3, 64, 3, 3), (64, 1, 3, 3)])
def test_thin_parameters_move_as_under_adamw(shape):
    ours = after_steps(shape, lambda parameters: Muon(parameters, **SETTINGS))
    assert torch.equal(ours, after_steps(shape, lambda parameters: torch.optim.AdamW(parameters, **SETTINGS)))


def test_a_gradient_of_zeros_moves_nothing():
    """As behind a layer that starts at zero."""
    parameter = nn.Parameter(torch.ones(16, 16))
    parameter.grad = torch.zeros(16, 16)
    Muon([parameter], weight_decay=0).step()
    assert torch.equal(parameter, torch.ones(16, 16))
