import pytest
import torch

from schemas.jobs import StageSpec
from tests.support import changed, make_spec, make_start, tiny_config
from workers.stages.build import make_stage
from workers.standalone.transformer import PixelTransformer, Rotation

TINY = tiny_config("run", "data")


def random_transformer(**changes):
    """Returns a model whose layers that start at zero have random weights too."""
    torch.manual_seed(0)
    arguments = {"channels": 3, "width": 16, "depth": 2, "head_dim": 8, "patch_size": 4, "decoder_channels": 4}
    model = PixelTransformer(**arguments | {"upsamples": False, "text_dim": 5} | changes)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return model.eval()


@pytest.mark.parametrize(
    ("preset", "millions"),
    [("tiny", 0.7), ("small", 28), ("medium", 107), ("large", 364), ("xl", 1460), ("xxl", 4330)],
)
def test_presets_run_at_64_256_and_1024_px(preset, millions):
    stages = [{"name": f"s{size}", "image_size": size} for size in (64, 256, 1024)]
    defaults = {"steps": 1, "model": {"kind": "transformer", "preset": preset}}
    start = make_start(TINY | {"stages": stages, "defaults": defaults, "text": {}}, text_dim=512)
    for stage in start.config.stages:
        size, upsamples = stage.image_size, stage.upsamples is not None
        with torch.device("meta"):
            model = make_stage(StageSpec(start, stage.name)).build()
            image, level = torch.empty(1, 6 if upsamples else 3, size, size), torch.zeros(1)
            output = model(image, level, torch.empty(1, 77, 512), level if upsamples else None).sample
        assert output.shape == (1, 3, size, size)
        if not upsamples:
            assert model.num_parameters() / 1e6 == pytest.approx(millions, rel=0.2)


@pytest.mark.parametrize("size", [(1, 1), (8, 20), (13, 6)])
def test_it_takes_any_height_and_width(size):
    model = random_transformer()
    output = model(torch.randn(2, 3, *size), torch.tensor([10.0, 900.0]), torch.randn(2, 6, 5)).sample
    assert output.shape == (2, 3, *size)
    assert output.isfinite().all()


def test_a_patch_of_the_output_lies_where_its_input_does():
    model = random_transformer(depth=0)
    images = torch.randn(1, 3, 12, 16).repeat(2, 1, 1, 1)
    images[1, 0, 9, 13] += 1
    first, second = model(images, torch.full((2,), 500.0), torch.ones(2, 6, 5)).sample
    expected = torch.zeros(3, 12, 16, dtype=torch.bool)
    expected[:, 6:, 10:] = True  # two convolutions follow
    assert torch.equal(first != second, expected)


def test_padding_changes_nothing_and_a_word_does():
    model, images, timestep = random_transformer(), torch.randn(1, 3, 8, 8), torch.tensor([500.0])
    text, mask = torch.randn(1, 6, 5), torch.arange(6)[None] < 3
    short = model(images, timestep, text[:, :3]).sample
    torch.testing.assert_close(model(images, timestep, text, encoder_attention_mask=mask).sample, short)
    assert (model(images, timestep, text[:, :4]).sample - short).abs().max() > 0.01
    assert model(images, timestep, torch.zeros(1, 6, 5)).sample.isfinite().all()


def test_attention_depends_on_the_offset_between_two_patches_and_not_on_their_place():
    query, key = torch.randn(2, 1, 1, 1, 8, generator=torch.Generator().manual_seed(0))

    def score(first, second):
        here, there = (Rotation.at(torch.tensor([place]), 8) for place in (first, second))
        return float((here.turn(query) * there.turn(key)).sum())

    assert score((0, 1), (2, 5)) == pytest.approx(score((10, 31), (12, 35)), abs=1e-4)
    assert len({round(score((0, 0), other), 3) for other in [(0, 0), (0, 1), (1, 0), (-1, 0)]}) == 4


def test_an_untrained_one_gives_zeros_and_gradient_checkpointing_changes_no_gradient():
    config = changed(TINY, defaults__model={"kind": "transformer", "preset": "tiny"})
    for name, channels, labels in (("base", 3, None), ("sr", 6, torch.ones(1))):
        model = make_stage(make_spec(config, name, text_dim=4)).build()
        assert not model(torch.randn(1, channels, 8, 8), torch.ones(1), torch.randn(1, 6, 4), labels).sample.any()

    gradients = []
    for checkpointing in (False, True):
        model = random_transformer().train()
        if checkpointing:
            model.enable_gradient_checkpointing()
        model(torch.randn(2, 3, 8, 8), torch.ones(2), torch.randn(2, 6, 5)).sample.square().sum().backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*gradients, rtol=0, atol=0)
