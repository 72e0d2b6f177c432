import importlib.util

import pytest
import torch
import transformers
from torchmetrics.image.fid import FrechetInceptionDistance
from torchmetrics.image.kid import KernelInceptionDistance

from schemas.errors import UsageError
from workers.evaluation.distances import frechet_distance, kernel_distance
from workers.evaluation.features import FeatureNetwork


class Identity(torch.nn.Module):
    num_features = 24

    def forward(self, features):
        return features


def features(count, seed):
    generator = torch.Generator().manual_seed(seed)
    mixing = torch.randn(24, 24, generator=generator, dtype=torch.float64) / 4
    return torch.randn(count, 24, generator=generator, dtype=torch.float64) @ mixing + seed / 10


def by_torchmetrics(metric, generated, real):
    metric.update(real, real=True)
    metric.update(generated, real=False)
    return metric.compute()


@pytest.mark.parametrize(("generated", "real"), [(300, 1100), (10, 12)])
def test_fid_agrees_with_torchmetrics_also_with_fewer_images_than_features(generated, real):
    first, second = features(generated, 1), features(real, 2)
    expected = by_torchmetrics(FrechetInceptionDistance(Identity()), first, second)
    assert frechet_distance(first, second) == pytest.approx(float(expected), rel=1e-6)
    assert frechet_distance(first, first) == pytest.approx(0, abs=1e-9)


def test_kid_agrees_with_torchmetrics_on_one_subset_of_everything():
    first, second = features(1200, 1), features(1200, 2)
    expected, _ = by_torchmetrics(KernelInceptionDistance(Identity(), subsets=2, subset_size=1200), first, second)
    assert kernel_distance(first, second) == pytest.approx(float(expected), rel=1e-9)


def test_kid_is_unbiased_for_sets_of_different_sizes():
    pool = features(11_000, 1)
    estimates = torch.tensor([kernel_distance(part[:10], part[10:]) for part in pool.split(55)])
    assert abs(estimates.mean()) < 3 * estimates.std() / len(estimates) ** 0.5


SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
VISION = SMALL | {"image_size": 16, "patch_size": 8}


def features_of(source):
    grey = torch.arange(2 * 64, dtype=torch.uint8).view(2, 8, 8, 1)
    with FeatureNetwork(str(source)).on_device(torch.device("cpu"), lambda: None) as extract:
        return extract(grey)


@pytest.mark.parametrize(
    "build",
    [
        lambda: transformers.ViTForImageClassification(transformers.ViTConfig(**VISION)),  # it has no pooler
        lambda: transformers.ResNetModel(transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])),
        lambda: transformers.CLIPModel(
            transformers.CLIPConfig(text_config=SMALL, vision_config=VISION, projection_dim=16)
        ),
    ],
)
def test_features_do_not_depend_on_randomly_initialised_weights(build, tmp_path):
    build().save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text('{"size": 16, "image_mean": [0.4, 0.5, 0.6]}')
    torch.manual_seed(1)
    first = features_of(tmp_path)
    torch.manual_seed(2)
    assert first.shape == (2, 16)
    assert torch.equal(first, features_of(tmp_path))
    assert not torch.equal(first[0], first[1])


def test_a_text_model_is_refused(encoder):
    with pytest.raises(UsageError, match=r"evaluation.network: cannot load .* or a vision model"):
        features_of(encoder)


@pytest.mark.skipif(bool(importlib.util.find_spec("torch_fidelity")), reason="the extra is installed")
def test_inception_names_its_extra():
    with pytest.raises(UsageError, match=r"pip install '.\[inception\]'"):
        features_of("inception")
