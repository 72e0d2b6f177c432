"""Flow matching, residual upsamplers and guidance, against denoisers that are known to be perfect."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from schemas.config.diffusion import TIMESTEPS
from tests.support import changed, make_spec, tiny_config
from workers.data.batches import Batch
from workers.stages.base import SampleInputs
from workers.stages.build import make_stage
from workers.standalone import sampling
from workers.standalone.sampling import enlarge

FLOW = changed(tiny_config("run", "data"), defaults__diffusion={"objective": "flow"}, defaults__sampling={})
SAMPLERS = ["dpm++", "dpm++sde", "ddim", "ddpm"]


class Oracle(torch.nn.Module):
    """The perfect denoiser for Gaussian pixels. The embedding's first value is their mean, its second their spread."""

    def __init__(self, stage, offset=0.0):
        super().__init__()
        self.unused = torch.nn.Parameter(torch.zeros(1))
        self.settings = stage.config.diffusion
        self.offset = offset
        self.calls = []

    def forward(self, inputs, timesteps, text, class_labels):
        self.calls.append(timesteps)
        odds = self.settings.shift * timesteps / (1000 - timesteps)
        sigma = (1 / (1 + 1 / odds)).view(-1, 1, 1, 1)
        mean, spread = (text[:, 0, place].view(-1, 1, 1, 1) for place in (0, 1))
        noisy, mean = inputs[:, :3], mean + self.offset
        gain = (1 - sigma) * spread**2 / ((1 - sigma) ** 2 * spread**2 + sigma**2)
        clean = mean + gain * (noisy - (1 - sigma) * mean)
        return SimpleNamespace(sample=clean if self.settings.prediction == "x" else (noisy - clean) / sigma)


def stage_of(name="base", **overrides):
    return make_stage(make_spec(changed(FLOW, **overrides), name, text_dim=4))


def told(mean, spread=0.0, count=1):
    return torch.tensor([mean, spread, 0, 0]).expand(count, 6, 4)


def drawn(stage, text, low=None, model=None, **settings):
    seeds = list(range(len(text)))
    settings = stage.config.sampling.model_copy(update=settings)
    return stage.sample(model or Oracle(stage), SampleInputs(seeds, [""] * len(text), text, told(0.1), low, settings))


def grey_batch(count, text, size=8, low=None):
    def flat(value, size):
        return torch.full((count, size, size, 3), value, dtype=torch.uint8)

    return Batch(range(count), list(range(count)), flat(153, size), low and flat(low, 8), text)  # 153 is 0.2


@pytest.mark.parametrize("shift", [1, 3])
@pytest.mark.parametrize("prediction", ["v", "x"])
def test_the_loss_is_the_squared_error_of_the_velocity(prediction, shift):
    stage = stage_of(defaults__diffusion__prediction=prediction, defaults__diffusion__shift=shift)
    assert stage.loss(Oracle(stage), grey_batch(50, told(0.2, count=50))).max() < 1e-6
    errors, _ = stage.denoising_errors(Oracle(stage), grey_batch(1, told(0.5)), [500])
    assert errors.item() == pytest.approx((0.3 / (shift / (shift + 1))) ** 2, rel=1e-4)


def test_an_error_in_a_nearly_clean_image_counts_at_most_four_times():
    stage = stage_of(defaults__diffusion__prediction="x")
    errors, _ = stage.denoising_errors(Oracle(stage), grey_batch(2, told(0.5, count=2)), [10, 250])
    assert errors.tolist() == pytest.approx([(4 * 0.3) ** 2] * 2, rel=1e-4)


def test_exported_pipelines_count_timesteps_as_configs_do():
    assert sampling.TIMESTEPS == TIMESTEPS


@pytest.mark.parametrize(("density", "middle"), [("uniform", 0.5), ("logit_normal", 0.9 * 0.728 + 0.1 * 0.5)])
def test_training_and_validation_draw_from_the_same_density(density, middle):
    stage = stage_of(defaults__diffusion__density=density)
    oracle = Oracle(stage)
    stage.loss(oracle, grey_batch(1000, told(0.2, count=1000)))
    validated = torch.tensor(stage.validation_timesteps([(number + 0.5) / 1000 for number in range(1000)]))
    for timesteps in (oracle.calls[0], validated):
        assert ((timesteps >= 250) & (timesteps < 750)).float().mean() == pytest.approx(middle, abs=0.01)
        assert timesteps.min() < 15
        assert timesteps.max() > 985


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("diffusion", [{}, {"prediction": "x", "shift": 3}])
def test_every_sampler_draws_the_distribution_of_the_data(sampler, diffusion):
    stage = stage_of(defaults__diffusion={"objective": "flow"} | diffusion)
    images = drawn(stage, told(0.2, 0.2, count=32), sampler=sampler, steps=200, guidance=1)
    assert images.mean() == pytest.approx(0.2, abs=0.01)
    assert images.std() == pytest.approx(0.2, rel=0.05)


def test_the_second_order_needs_fewer_steps():
    stage, text = stage_of(), told(0.2, 0.2, count=4)
    exact = drawn(stage, text, steps=500, guidance=1)
    first, second = (drawn(stage, text, sampler=sampler, guidance=1) - exact for sampler in ("ddim", "dpm++"))
    assert second.abs().mean() < first.abs().mean() / 2


@pytest.mark.parametrize("steps", [1, 2, 500])
def test_the_fewest_and_the_most_steps_work(steps):
    images = drawn(stage_of(), told(0.3), steps=steps, guidance=1)
    torch.testing.assert_close(images, torch.full_like(images, 0.3), atol=1e-3, rtol=0)


def test_guidance_applies_only_within_its_interval():
    stage = stage_of()
    oracle = Oracle(stage)
    images = drawn(stage, told(0.3), model=oracle, guidance=3, guidance_interval=(0, 500))
    assert {len(timesteps) for timesteps in oracle.calls if timesteps[0] > 500} == {1}
    assert {len(timesteps) for timesteps in oracle.calls if timesteps[0] <= 500} == {2}
    assert images.mean() == pytest.approx(0.1 + 3 * 0.2, abs=1e-3)
    assert drawn(stage, told(0.3), guidance=3, guidance_interval=(500, 999)).mean() == pytest.approx(0.3, abs=1e-3)


def test_autoguidance_moves_away_from_the_guide_and_adds_to_guidance():
    def mean(guidance):
        return drawn(stage, told(0.3), guidance=guidance, autoguidance=3, guidance_interval=(0, 999)).mean()

    stage = stage_of()
    assert mean(guidance=1) == pytest.approx(0.3, abs=1e-3)
    stage.context = replace(stage.context, guide=lambda: Oracle(stage, offset=0.05))
    assert mean(guidance=1) == pytest.approx(0.2, abs=1e-3)
    assert mean(guidance=2) == pytest.approx(0.4, abs=1e-3)


def test_an_upsampler_learns_the_scaled_difference_from_its_input():
    stage = stage_of("sr", defaults__diffusion__residual_scale=0.5)
    difference = (153 - 102) / 127.5
    batch = grey_batch(50, told(difference / 0.5, count=50), size=16, low=102)
    assert stage.loss(Oracle(stage), batch).max() < 1e-4

    low = torch.rand(2, 3, 8, 8, generator=torch.Generator().manual_seed(0)) - 0.5
    images = drawn(stage, told(0.2, count=2), low)
    torch.testing.assert_close(images, enlarge(low, (16, 16)) + 0.1, atol=1e-3, rtol=0)
    assert drawn(stage, told(9.0, count=2), low).flatten().tolist() == pytest.approx([1] * images.numel())


def test_an_upsampler_of_images_that_enlarge_perfectly_is_not_measured_against_a_loss_of_zero():
    stage = stage_of("sr", defaults__diffusion__prediction="x")
    batch = grey_batch(4, told(0, count=4), size=16, low=153)
    _, untrained = stage.denoising_errors(Oracle(stage), batch, [100, 300, 600, 900])
    assert untrained.mean() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(("name", "expected"), [("base", 0.2), ("sr", 0.4 + 0.3 * 0.2)])
def test_redrawing_with_the_perfect_denoiser_gives_its_image(name, expected):
    stage = stage_of(name)
    images = torch.full((2, *stage.context.example.shape), 0.4)
    images = stage.redraw(Oracle(stage), images, told(0.2, count=2), [1, 2], [300, 90], steps=3)
    torch.testing.assert_close(images, torch.full_like(images, expected), atol=1e-3, rtol=0)


def test_fine_grain_survives_an_upsamplers_default_steps():
    stage = stage_of("sr")
    images = drawn(stage, told(0, 0.03 / stage.config.diffusion.residual_scale, count=16), torch.zeros(16, 3, 8, 8))
    assert images.std() == pytest.approx(0.03, rel=0.15)
