import pytest
import torch
from torch import nn

from workers.training.muon import Muon, batches, orthogonalised, orthogonalised_together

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


def test_padding_to_one_shape_changes_no_direction():
    generator = torch.Generator().manual_seed(0)
    stacks = [torch.randn(shape, generator=generator) for shape in [(2, 96, 32), (3, 24, 24), (1, 16, 50), (1, 40, 17)]]
    for together, stack in zip(orthogonalised_together(stacks, torch.float32), stacks, strict=True):
        torch.testing.assert_close(together, orthogonalised(stack), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("mix_shapes", "sizes"), [(True, [[1], [4], [1, 2, 1], [1]]), (False, [[1], [4], [1], [2], [1], [1]])]
)
def test_a_batch_stays_under_its_bound_with_its_padding_unless_it_is_one_matrix(mix_shapes, sizes):
    shapes = [(16, 16), (32, 8, 3, 3), (64, 512), (64, 512), *[(4096, 1024)] * 5, (8192, 8192)]
    made = list(batches([torch.empty(shape, device="meta") for shape in shapes], mix_shapes=mix_shapes))
    assert [[len(alike) for alike in batch] for batch in made] == sizes


@pytest.mark.gpu
def test_a_gpu_moves_parameters_of_many_shapes_as_the_cpu_does(gpu_device):
    def changes(device):
        generator = torch.Generator().manual_seed(0)
        shapes = [(16, 48), (48, 16), (48, 16), (32, 8, 3, 3), (64, 64), (64,)]
        parameters = [nn.Parameter(torch.zeros(shape, device=device)) for shape in shapes]
        optimizer = Muon(parameters, **SETTINGS)
        for _ in range(3):
            for parameter in parameters:
                parameter.grad = torch.randn(parameter.shape, generator=generator).to(device)
            optimizer.step()
        return [parameter.detach().cpu() for parameter in parameters]

    for ours, exact in zip(changes(gpu_device), changes("cpu"), strict=True):
        assert (ours - exact).norm() < 0.05 * exact.norm()
