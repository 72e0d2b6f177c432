from fractions import Fraction

import pytest

from orchestrator.api.train import _describe_rounds
from schemas.config.evaluation_schedule import Schedule, evaluation_schedules
from schemas.config.loading import load_config
from schemas.config.stored_defaults import with_recorded_defaults
from tests.support import base_only, changed, stored_scores, train

CASCADE = {
    "store": "run",
    "data": {"path": "data"},
    "defaults": {"steps": 100_000, "model": {"preset": "small"}},
    "stages": [{"name": "base", "image_size": 64}, {"name": "sr", "image_size": 1024, "crop_size": 256}],
}


def schedules(name, steps_per_job=1000, **overrides):
    return evaluation_schedules(load_config(changed(CASCADE, **overrides)).cascade(), name, Fraction(steps_per_job))


def test_validation_costs_at_most_2_percent_of_the_training_between_two():
    assert schedules("base") == {"validation": Schedule(1, begin=2)}
    crops = 512 * 2 + 16 * (8 * 2 * 25 * 2 + 512 / 4)  # the loss, and whole images that are sampled or loaded
    every = schedules("sr")["validation"].every
    assert crops / every <= 0.02 * 3 * 32_000 < crops / (every - 1)
    due = [round_ for round_ in range(1, 50) if schedules("sr")["validation"].is_due(round_)]
    assert all((count + 1) * crops <= 0.02 * 3 * 32_000 * round_ for count, round_ in enumerate(due, start=1))
    assert [schedules("sr")["validation"].next_after(round_) for round_ in (0, *due[:-1])] == due
    assert schedules("sr", evaluation__psnr_images=0)["validation"].every == 2
    assert schedules("sr", data__validation={"a": "a", "b": "b"})["validation"].every == 17


def test_fid_has_an_interval_of_its_own_and_numbers_are_kept():
    assert schedules("base", evaluation__metrics="fid") == {
        "validation": Schedule(1, begin=2),
        "quality": Schedule(110, begin=220),
    }
    given = {"every": 7, "validation_every": 2, "metrics": "fid"}
    assert schedules("sr", 1, evaluation=given) == {"validation": Schedule(2), "quality": Schedule(7)}


@pytest.mark.parametrize(("name", "steps_per_job", "first"), [("base", 10, 6), ("base", 20, 3), ("sr", 10, 0)])
def test_only_cheap_evaluations_of_a_stage_that_has_hardly_trained_are_free(name, steps_per_job, first):
    assert schedules(name, steps_per_job)["validation"].first == first


def test_a_schedule_ignores_the_devices_and_the_length():
    assert schedules("sr", defaults__devices=8, defaults__steps=5, device="cuda") == schedules("sr")


def test_a_run_keeps_the_intervals_that_it_recorded():
    recorded = load_config(changed(CASCADE, preview__every=1, evaluation__every=1)).cascade()
    assert with_recorded_defaults(load_config(CASCADE), recorded, ["base"])[1] == {
        "preview.every": 1,
        "evaluation.every": 1,
    }


def test_a_small_run_is_evaluated_in_its_first_rounds_on_schedule_and_at_its_end(config):
    config = base_only(config, text=None, defaults__steps=21, defaults__steps_per_job=1, defaults__batch_size=11)
    train(changed(config, evaluation={"validation_examples": 5}))
    assert list(stored_scores(config["store"])) == [*range(1, 9), 20, 21]


@pytest.mark.parametrize("steering", [{"defaults__early_stopping": {}}, {"defaults__keep__best": "validation_loss"}])
def test_a_config_that_decides_by_a_score_is_thinned_out_only_if_it_says_so(steering):
    assert schedules("sr")["validation"].every > 1
    assert schedules("sr", **steering)["validation"].every == 1
    assert schedules("sr", evaluation__every="auto", **steering) == schedules("sr")


@pytest.mark.parametrize(
    ("schedule", "rounds", "text"),
    [
        (Schedule(1), 99, None),
        (Schedule(9, first=8), 4, None),
        (Schedule(9, begin=18), 8, "round 8"),
        (Schedule(11, first=2, begin=22), 99, "rounds 1, 2, 22, 33, 44, ..., 99"),
    ],
)
def test_train_lists_the_rounds_if_it_leaves_any_out(schedule, rounds, text):
    assert _describe_rounds(schedule, rounds) == text
