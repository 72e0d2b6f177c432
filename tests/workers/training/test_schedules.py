import pytest
import torch

from schemas.config.stage import EmaConfig, OptimizerConfig
from workers.training.ema import Ema, ema_decay
from workers.training.optimizer import learning_rate


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        ({}, {1: 0.1, 5: 0.5, 10: 1, 110: 1}),
        ({"warmup_steps": 0}, {1: 1}),
        ({"schedule": "cosine", "min_lr": 0.2}, {11: 1, 61: 0.6, 110: 0.2002}),
        ({"schedule": "cosine", "decay_from": 90}, {5: 0.5, 11: 1, 91: 1, 101: 0.5, 110: 0.0062}),
        ({"schedule": "inverse_sqrt"}, {10: 1, 40: 0.5, 90: 1 / 3}),
        ({"schedule": "step", "milestones": [20, 30], "gamma": 0.5}, {20: 1, 21: 0.5, 31: 0.25}),
    ],
)
def test_learning_rates(options, rates):
    config = OptimizerConfig(**{"lr": 1, "warmup_steps": 10} | options)
    assert {step: learning_rate(config, step, steps=110) for step in rates} == pytest.approx(rates, abs=1e-4)


def test_the_ema_warms_up_from_a_copy_to_its_decay():
    config = EmaConfig(decay=0.99)
    assert [ema_decay(config, update) for update in (1, 2, 10_000)] == [0, 0.5**8, 0.99]


def test_the_ema_decays_per_step_whatever_its_interval():
    weight = torch.zeros(1)
    often, seldom = (Ema(EmaConfig(decay=0.9, every=every, warmup=False), {"w": weight}) for every in (1, 4))
    weight += 1
    for update in range(1, 5):
        often.update(update)
    seldom.update(1)
    assert often.weights["w"].item() == pytest.approx(1 - 0.9**4) == seldom.weights["w"].item()
