import pytest
import torch
from torchmetrics.image.fid import FrechetInceptionDistance
from torchmetrics.image.kid import KernelInceptionDistance

from workers.evaluation.fid import frechet_distance, kernel_distance


class AsGiven(torch.nn.Module):
    num_features = 24

    def forward(self, features):
        return features


def features(count, seed):
    generator = torch.Generator().manual_seed(seed)
    mixing = torch.randn(24, 24, generator=generator, dtype=torch.float64) / 4
    return torch.randn(count, 24, generator=generator, dtype=torch.float64) @ mixing + seed / 10


def by_torchmetrics(metric, drawn, real):
    metric.update(real, real=True)
    metric.update(drawn, real=False)
    return metric.compute()


@pytest.mark.parametrize(("drawn", "real"), [(300, 1100), (10, 12)])
def test_fid_agrees_with_torchmetrics_also_with_fewer_images_than_features(drawn, real):
    first, second = features(drawn, 1), features(real, 2)
    expected = by_torchmetrics(FrechetInceptionDistance(AsGiven()), first, second)
    assert frechet_distance(first, second) == pytest.approx(float(expected), rel=1e-6)
    assert frechet_distance(first, first) == pytest.approx(0, abs=1e-9)


def test_kid_agrees_with_torchmetrics_on_one_subset_of_everything():
    first, second = features(1200, 1), features(1200, 2)
    expected, _ = by_torchmetrics(KernelInceptionDistance(AsGiven(), subsets=2, subset_size=1200), first, second)
    assert kernel_distance(first, second) == pytest.approx(float(expected), rel=1e-9)


def test_kid_is_unbiased_for_sets_of_different_sizes():
    pool = features(11_000, 1)
    estimates = torch.tensor([kernel_distance(part[:10], part[10:]) for part in pool.split(55)])
    assert abs(estimates.mean()) < 3 * estimates.std() / len(estimates) ** 0.5
