import numpy as np
import pytest

from schemas.records.checkpoints import StepMetrics
from tests.support import base_only, draft_after, make_start, tiny_config
from workers.checkpoint.metadata import update_loss_trend


def last_checkpoint(losses, batch_size=32, steps_per_job=100, **changes):
    """Returns the last checkpoint of a run with these losses."""
    start, parent = make_start(base_only(tiny_config("run", "data"), defaults__batch_size=batch_size, **changes)), None
    steps = [StepMetrics(step=step, loss=loss, grad_norm=1, lr=1) for step, loss in enumerate(losses, start=1)]
    for first in range(0, len(steps), steps_per_job):
        job = steps[first : first + steps_per_job]
        parent = draft_after(
            parent,
            "0",
            step=job[-1].step,
            loss=np.mean([s.loss for s in job]),
            trend=update_loss_trend(start, "base", parent, job),
        )
    return parent


@pytest.mark.parametrize("batch_size", [1, 4, 256])
@pytest.mark.parametrize("seed", range(3))
def test_the_noise_of_fine_tuning_is_no_blow_up(batch_size, seed):
    """As with epsilon prediction, the loss spans three decades over the timesteps, which are drawn evenly."""
    rng, count = np.random.default_rng(seed), 4000 * batch_size
    levels = (rng.random() + np.arange(count) * 0.6180339887) % 1
    losses = 0.001 + 0.8 * np.exp(-20 * levels) * rng.lognormal(0, 0.5, count)
    assert last_checkpoint(losses.reshape(-1, batch_size).mean(1).tolist(), batch_size).trend.blow_up is None


def test_a_predictor_of_images_has_blown_up_long_before_it_is_back_at_its_first_loss():
    flow = {"objective": "flow", "prediction": "x"}
    assert last_checkpoint([4, *[0.17] * 500, *[1.2] * 100], defaults__diffusion=flow).blow_up.step > 500
    assert last_checkpoint([4, *[0.17] * 500, *[0.4] * 100], defaults__diffusion=flow).blow_up is None


def test_blank_first_crops_do_not_make_the_next_ones_a_blow_up():
    upsampler = {"stages__base__scale": 2, "defaults__diffusion": {"objective": "flow"}}
    assert last_checkpoint([0.3] * 2 + [1.0] * 20, 4, **upsampler).blow_up is None
    assert last_checkpoint([0.3] * 2 + [10.0] * 20, 4, **upsampler).blow_up


def test_a_spike_that_passes_is_recovered_from():
    version = last_checkpoint([0.8, *[0.1] * 500, 1e6, *[0.1] * 200])
    assert (version.trend.blow_up.step, version.blow_up) == (502, None)


@pytest.mark.parametrize("steps_per_job", [10, 100])
def test_a_slow_collapse_leaves_a_checkpoint_from_before_it_as_the_last_healthy_one(steps_per_job):
    version = last_checkpoint([0.8, *[0.1] * 299, *np.linspace(0.1, 0.7, 400)], steps_per_job=steps_per_job)
    assert version.blow_up.step > 500
    assert 300 <= version.trend.last_healthy_step <= 320
