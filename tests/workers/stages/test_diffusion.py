from types import SimpleNamespace

import pytest
import torch

from schemas.config.diffusion import MAX_SAMPLING_STEPS, SamplingConfig
from schemas.jobs import StageSpec
from tests.support import changed, make_spec, make_start, tiny_config
from workers.data.batches import Batch
from workers.stages.base import SampleInputs
from workers.stages.build import make_stage
from workers.standalone.sampling import sampling_timesteps

TINY = tiny_config("run", "data")


def imagen(*presets):
    stages = [
        {"name": f"s{n}", "image_size": n, "model": {"preset": p}}
        for n, p in zip((64, 256, 1024), presets, strict=True)
    ]
    return TINY | {"stages": stages, "defaults": {"steps": 1}, "text": {}}


@pytest.mark.parametrize(
    ("presets", "millions"),
    [
        (["tiny"] * 3, (1, 60)),
        (["small"] * 3, (20, 100)),
        (["medium"] * 3, (100, 300)),
        (["large"] * 3, (300, 700)),
        (["imagen-64", "imagen-256", "imagen-1024"], (400, 2600)),
    ],
)
def test_presets_run_at_64_256_and_1024_px(presets, millions):
    start = make_start(imagen(*presets), text_dim=4096)
    for stage in start.config.stages:
        size, upsamples = stage.image_size, stage.upsamples is not None
        with torch.device("meta"):
            unet = make_stage(StageSpec(start, stage.name)).build()
            image, level = torch.empty(1, 6 if upsamples else 3, size, size), torch.zeros(1)
            output = unet(image, level, torch.empty(1, 77, 4096), class_labels=level if upsamples else None).sample
        assert output.shape == (1, 3, size, size)
        assert millions[0] < sum(parameter.numel() for parameter in unet.parameters()) / 1e6 < millions[1]


class Oracle(torch.nn.Module):
    """The perfect denoiser for a dataset in which each caption has one flat image, of the embedding's value."""

    def __init__(self, stage):
        super().__init__()
        self.unused = torch.nn.Parameter(torch.zeros(1))
        self.stage = stage
        self.calls = []
        self.signals = stage.objective.noising_scheduler().alphas_cumprod

    def forward(self, inputs, timesteps, text, class_labels):
        timesteps = timesteps.long()
        self.calls.append(SimpleNamespace(inputs=inputs, timesteps=timesteps, levels=class_labels))
        noisy, clean = inputs[:, :3], text[:, 0, 0].view(-1, 1, 1, 1)
        signal = self.signals[timesteps].view(-1, 1, 1, 1)
        noise = (noisy - signal.sqrt() * clean) / (1 - signal).sqrt()
        velocity = signal.sqrt() * noise - (1 - signal).sqrt() * clean
        return SimpleNamespace(sample=velocity if self.stage.config.diffusion.prediction == "v" else noise)


def stage_of(name="base", **overrides):
    return make_stage(make_spec(changed(TINY, **overrides), name, text_dim=4))


def flat_batch(count, value=191, told=None):
    images = torch.full((count, 8, 8, 3), value, dtype=torch.uint8)
    text = torch.full((count, 6, 4), (told or value) / 127.5 - 1)
    return Batch(range(count), list(range(count)), images, None, text)


@pytest.mark.parametrize("prediction", ["v", "epsilon"])
def test_only_the_perfect_denoiser_has_no_loss(prediction):
    stage = stage_of(defaults__diffusion={"prediction": prediction})
    assert stage.loss(Oracle(stage), flat_batch(50)).max() < 1e-6
    assert stage.loss(Oracle(stage), flat_batch(50, told=50)).median() > 0.1


@pytest.mark.parametrize("prediction", ["v", "epsilon"])
def test_min_snr_weights_the_error_in_the_image_by_the_capped_snr(prediction):
    stage = stage_of(defaults__diffusion={"prediction": prediction, "min_snr_gamma": 5})
    oracle = Oracle(stage)
    losses = stage.loss(oracle, flat_batch(50, value=191, told=140))
    signal = oracle.signals[oracle.calls[0].timesteps]
    torch.testing.assert_close(losses, (signal / (1 - signal)).clamp(max=5) * 0.4**2, rtol=1e-2, atol=1e-6)


def test_timesteps_cover_the_schedule_evenly():
    stage = stage_of()
    oracle = Oracle(stage)
    stage.loss(oracle, flat_batch(100))
    assert set(torch.bincount(oracle.calls[0].timesteps // 100).tolist()) <= {9, 10, 11}


def test_an_upsamplers_crop_lines_up_with_its_input():
    stage = stage_of("sr", defaults__diffusion={"max_noise_level": 0})
    ramp = (torch.arange(16.0)[:, None] * 11 + torch.arange(16.0) * 6)[None, :, :, None].expand(200, -1, -1, 3)
    low = torch.nn.functional.interpolate(ramp.permute(0, 3, 1, 2), 8, mode="bilinear", align_corners=True)
    batch = Batch(range(200), list(range(200)), ramp.byte(), low.permute(0, 2, 3, 1).byte(), torch.zeros(200, 6, 4))
    oracle = Oracle(stage)
    stage.loss(oracle, batch)
    (call,) = oracle.calls
    clean = call.inputs[call.timesteps < 20]
    assert clean.shape[1:] == (6, 8, 8)
    assert (clean[:, :3] - clean[:, 3:]).mean(dim=(1, 2, 3)).abs().max() < 0.02
    corners = call.inputs[:, 3, 0, 0]
    assert corners.max() - corners.min() > 0.8 * (batch.images[0, 0, 8, 8] + 1)


@pytest.mark.parametrize("sampler", ["dpm++", "dpm++sde", "ddim", "ddpm"])
@pytest.mark.parametrize("diffusion", [{}, {"prediction": "epsilon", "schedule": "linear"}])
def test_every_sampler_reaches_the_guided_image_in_the_steps_asked_for(sampler, diffusion):
    stage = stage_of(defaults__diffusion=diffusion)
    oracle, settings = Oracle(stage), SamplingConfig(sampler=sampler, steps=7, guidance=3)
    images = stage.sample(
        oracle, SampleInputs([1, 2], ["", ""], torch.full((2, 6, 4), 0.3), torch.full((1, 6, 4), 0.1), None, settings)
    )
    torch.testing.assert_close(images, torch.full_like(images, 0.1 + 3 * 0.2), atol=1e-3, rtol=0)
    assert len(oracle.calls) == 7


@pytest.mark.parametrize("steps", [1, MAX_SAMPLING_STEPS])
def test_the_fewest_and_the_most_steps_work(steps):
    stage, text = stage_of(), torch.full((1, 6, 4), 0.3)
    images = stage.sample(
        Oracle(stage), SampleInputs([1], [""], text, text, None, SamplingConfig(steps=steps, guidance=1))
    )
    torch.testing.assert_close(images, torch.full_like(images, 0.3), atol=1e-3, rtol=0)


@pytest.mark.parametrize("prediction", ["v", "epsilon"])
def test_redrawing_with_the_perfect_denoiser_gives_its_image(prediction):
    stage, text = stage_of(defaults__diffusion={"prediction": prediction}), torch.full((2, 6, 4), 0.3)
    oracle = Oracle(stage)
    images = stage.redraw(oracle, torch.zeros(2, 3, 8, 8), text, [1, 2], [300, 90], steps=3)
    torch.testing.assert_close(images, torch.full_like(images, 0.3), atol=1e-3, rtol=0)
    assert [call.timesteps.tolist() for call in oracle.calls] == [[300, 90], [200, 60], [100, 30]]


class GrainOracle(Oracle):
    """The perfect denoiser for images of independent Gaussian pixels, whose deviation is the embedding's value."""

    def forward(self, inputs, timesteps, text, class_labels):
        signal, variance = self.signals[timesteps.long()].view(-1, 1, 1, 1), text[:, 0, 0].view(-1, 1, 1, 1) ** 2
        clean = signal.sqrt() * variance / (signal * variance + 1 - signal) * inputs
        return SimpleNamespace(sample=(signal.sqrt() * inputs - clean) / (1 - signal).sqrt())


def surviving_grain(sampler):
    """The shares of a deviation of 0.02 and of 0.05."""
    stage, deviations = stage_of(stages__base__image_size=14), torch.tensor([0.02, 0.05])
    text = deviations.repeat_interleave(8).view(-1, 1, 1).expand(-1, 6, 4)
    inputs = SampleInputs(list(range(16)), [""] * 16, text, None, None, SamplingConfig(sampler=sampler, guidance=1))
    return stage.sample(GrainOracle(stage), inputs).view(2, -1).std(1) / deviations


@pytest.mark.parametrize(
    ("sampler", "least"),
    [("dpm++", [0.85, 0.95]), ("dpm++sde", [0.85, 0.95]), ("ddim", [0.8, 0.85]), ("ddpm", [0.7, 0.75])],
)
def test_fine_grain_survives_the_default_steps(sampler, least):
    survived = surviving_grain(sampler)
    assert (torch.tensor(least) < survived).all()
    assert (survived < 1.1).all()


def test_every_number_of_steps_visits_as_many_timesteps():
    for steps in range(1, MAX_SAMPLING_STEPS + 1):
        visited = sampling_timesteps(steps)
        assert (len(visited), visited[0]) == (steps, 995)
        assert visited == sorted(set(visited), reverse=True)
