import json

import numpy as np
import pytest
import torch
from diffusers import UNet2DConditionModel
from PIL import Image
from safetensors.torch import load_file

from orchestrator import UsageError, load
from tests.support import changed, difference, tensors, train


@pytest.fixture(scope="module")
def run(trained):
    return load(trained["store"])


def distance(first, second):
    return np.abs(np.asarray(first, int) - np.asarray(second, int)).max()


def test_an_image_follows_from_its_prompt_and_seed_alone(run):
    (alone,) = run.sample("a red dot", seed=1)
    _, _, among_others, second = run.sample(["a blue dot", "a red dot"], n=2, seed=1)
    assert distance(alone, among_others) <= 1
    assert min(distance(alone, second), distance(alone, run.sample("a red dot", seed=2)[0])) > 20


@pytest.mark.parametrize("setting", [{"steps": 5}, {"guidance": 30}, {"sampler": "ddpm"}])
def test_sampling_settings_take_effect(run, setting):
    assert distance(run.sample("a red dot")[0], run.sample("a red dot", **setting)[0]) > 0


def test_the_cascade_can_be_run_in_parts(run):
    (low,) = run.sample("a red dot", to_stage="base")
    (high,) = run.sample("a red dot", from_stage="sr", image=low)
    assert (low.size, high.size) == ((8, 8), (16, 16))
    assert distance(high, run.sample("a red dot")[0]) <= 2
    assert distance(high, run.sample("a red dot", from_stage="sr", image=Image.new("RGBA", (30, 20)))[0]) > 2


def test_sampling_stops_at_the_last_trained_stage_and_says_so(config):
    run = train(changed(config, defaults__steps=1), stages=["base"])
    with pytest.warns(UserWarning, match="Stopped at 'base', the last trained stage"):
        assert run.sample("a red dot")[0].size == (8, 8)
    with pytest.raises(UsageError, match="'sr' is not trained yet"):
        run.sample("a red dot", to_stage="sr")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 0}, "n: should be 1 or more"),
        ({"steps": 0}, "steps: should be from 1"),
        ({"guidance": float("nan")}, "guidance: should be"),
        ({"sampler": "dpm+"}, r"Did you mean 'dpm\+\+'"),
        ({"to_stage": "bas"}, "Did you mean 'base'"),
        ({"from_stage": "sr"}, "Give one with `image`"),
        ({"from_stage": "sr", "to_stage": "base"}, "does not follow"),
        ({"from_stage": "sr", "image": "absent.png"}, "Cannot read the image absent.png"),
        ({"image": "x.png"}, "starts from noise"),
    ],
)
def test_bad_sampling_arguments_are_explained(run, options, message):
    with pytest.raises(UsageError, match=message):
        run.sample("a red dot", **options)


def test_an_export_is_the_ema_and_loads_into_diffusers(run, tmp_path):
    assert [path.name for path in run.export(tmp_path)] == ["base.safetensors", "sr.safetensors"]
    exported = load_file(tmp_path / "sr.safetensors")
    UNet2DConditionModel(**json.loads((tmp_path / "sr.json").read_text())).load_state_dict(exported)
    torch.testing.assert_close(exported, tensors(run.location, "sr", "ema"), rtol=0, atol=0)
    assert difference(exported, tensors(run.location, "sr")) > 0


def test_a_config_that_was_never_trained_has_a_status_and_nothing_else(config, tmp_path):
    run = load(config)
    assert [(stage.step, stage.steps, stage.state) for stage in run.status()] == [(0, 20, "waiting")] * 2
    with pytest.raises(UsageError, match="Nothing has been trained"):
        run.export(tmp_path / "out")
    with pytest.raises(UsageError, match="There is no run at"):
        load(config["store"])
