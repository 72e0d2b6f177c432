"""Which backbone, objective, optimizer and sampler a config gets."""

import pytest

from orchestrator import UsageError
from schemas.config.loading import load_config
from schemas.config.stored_defaults import with_recorded_defaults

TRANSFORMER = {"kind": "transformer"}


def config_of(sizes=(64, 256), **defaults):
    stages = [{"name": name, "image_size": size} for name, size in zip(("base", "sr"), sizes, strict=False)]
    return load_config(
        {"store": "run", "data": {"path": "data"}, "defaults": {"steps": 9} | defaults, "stages": stages}
    )


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, ("transformer", "flow", "muon")),
        ({"model": TRANSFORMER | {"preset": "tiny"}}, ("transformer", "flow", "muon")),
        ({"model": {"preset": "tiny"}}, ("unet", "ddpm", "adamw")),
        ({"model": {"dims": [8, 8]}}, ("unet", "ddpm", "adamw")),
        ({"model": {"dims": [8, 8]}, "diffusion": {"objective": "flow"}}, ("unet", "flow", "adamw")),
        ({"model": {"dims": [8, 8]}, "diffusion": {"prediction": "x"}}, ("unet", "flow", "adamw")),
        ({"diffusion": {"prediction": "v"}}, ("transformer", "ddpm", "muon")),
        ({"diffusion": {"schedule": "cosine"}}, ("transformer", "ddpm", "muon")),
        ({"diffusion": {"min_snr_gamma": 5}}, ("transformer", "ddpm", "muon")),
        ({"diffusion": {"objective": "flow", "prediction": "v"}}, ("transformer", "flow", "muon")),
        ({"model": "mine.py:Mine"}, ("custom", "ddpm", "adamw")),
    ],
)
def test_the_recipe_follows_from_what_the_config_names(keys, expected):
    config = config_of(**keys)
    for stage in (*config.stages, *config.cascade().stages):
        assert (stage.model.kind, stage.diffusion.objective, stage.optimizer.kind) == expected


def test_patches_and_the_shift_follow_the_size():
    stages = [config_of([size]).stages[0] for size in (16, 64, 256, 1024)]
    assert [stage.model.patch_size for stage in stages] == [2, 4, 16, 32]
    assert [stage.diffusion.shift for stage in stages] == [1, 2, 4, 8]


def test_only_an_upsampler_draws_a_residual_and_only_a_base_stage_is_guided():
    base, upsampler = config_of().stages
    assert base.diffusion.residual_scale == 0 < upsampler.diffusion.residual_scale
    assert base.sampling.guidance > 1 == upsampler.sampling.guidance


def test_the_rate_falls_with_the_width():
    rates = [config_of(model=TRANSFORMER | {"width": width}).stages[0].optimizer.lr for width in (32, 64, 128, 1024)]
    assert rates == [8e-3, 8e-3, 4e-3, 5e-4]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {"diffusion": {"objective": "flow", "prediction": "epsilon"}},
            "prediction: epsilon is for the objective ddpm",
        ),
        ({"diffusion": {"objective": "flow", "schedule": "linear"}}, "schedule: linear is for the objective ddpm"),
        ({"diffusion": {"objective": "ddpm", "shift": 3}}, "shift: 3.0 is for the objective flow"),
        ({"model": TRANSFORMER | {"width": 100, "head_dim": 32}}, "model.width: 100 cannot be divided"),
        ({"model": TRANSFORMER | {"head_dim": 6}}, "model.head_dim: .* multiple of 4"),
        ({"model": TRANSFORMER | {"dims": [8]}}, "model.dims: unknown key for a transformer"),
        ({"model": {"width": 64}}, "model.width: .*`kind: transformer`"),
        ({"sampling": {"guidance_interval": [700, 100]}}, "Put the lower one first"),
        ({"degradations": {}}, "stages.base.degradations: is for upsamplers"),
    ],
)
def test_keys_that_do_not_go_together_are_named(keys, message):
    with pytest.raises(UsageError, match=message):
        config_of(**keys)


@pytest.mark.parametrize(
    "then",
    [
        {"model": {"preset": "small"}},
        {"model": {"preset": "small"}, "diffusion": {"objective": "flow"}, "optimizer": {"kind": "muon"}},
        {"model": {"preset": "small"}, "sampling": {"steps": 16, "thresholding": False}},
        {"model": TRANSFORMER | {"preset": "tiny"}, "diffusion": {"prediction": "epsilon"}},
        {"model": TRANSFORMER | {"patch_size": 8}, "diffusion": {"objective": "flow", "prediction": "v"}},
    ],
)
def test_a_config_that_names_no_recipe_goes_on_with_the_recorded_one(then):
    recorded = config_of(**then).cascade()
    resumed, _ = with_recorded_defaults(config_of(), recorded, ["base", "sr"])
    assert resumed.cascade().model_dump() == recorded.model_dump()
