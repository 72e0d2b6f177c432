import pytest

from orchestrator.backends import Resources
from orchestrator.display import StageRow, seconds_left
from orchestrator.planning import place_stages, plan_stage
from orchestrator.scheduler import Shape
from schemas.config_file import load_config
from schemas.errors import UsageError
from schemas.records import Position, StagePlan
from tests.support import changed, make_start, tiny_config

CONFIG = changed(tiny_config("run", "data"), defaults__threads="auto", defaults__batch_size=16)


def placed(device, gpus, cpus, previous=None, concurrent=True, training=("base", "sr"), **overrides):
    resources = Resources(device, gpus, cpus, cpus, concurrent, local=True)
    placements, capacity = place_stages(load_config(changed(CONFIG, **overrides)).stages, training, resources, previous)
    return [(placements[name].shape, placements[name].threads) for name in training], capacity


def test_gpus_that_no_stage_asks_for_are_shared_out():
    assert placed("cuda", 5, 20) == ([(Shape(3), 4), (Shape(2), 4)], 5)
    assert placed("cuda", 5, 20, stages__base__devices=1) == ([(Shape(1), 4), (Shape(4), 4)], 5)
    assert placed("cuda", 4, 4, training=["sr"]) == ([(Shape(4), 1)], 4)
    assert placed("cuda", 1, 4) == ([(Shape(1), 4), (Shape(1), 4)], 1)


def test_more_gpus_than_exist_is_an_error_and_not_a_wait():
    with pytest.raises(UsageError, match=r"stages\.sr\.devices: 3 were asked for, but this machine has 2 GPUs"):
        placed("cuda", 2, 8, stages__sr__devices=3)


def test_cores_are_divided_among_the_workers_that_run_at_once():
    assert placed("cpu", 0, 8) == ([(Shape(1, 4), 4)] * 2, 8)
    assert placed("cpu", 0, 8, concurrent=False, defaults__devices=2) == ([(Shape(1), 8)] * 2, 1)
    assert placed("cpu", 0, 2, stages__base__devices=3) == ([(Shape(3), 1), (Shape(1), 1)], 3)


def test_recorded_threads_are_reused_on_a_larger_machine():
    assert placed("cpu", 0, 8, previous=make_start(CONFIG)) == ([(Shape(1), 1)] * 2, 8)


def test_epochs_count_the_examples_already_seen():
    config = load_config(CONFIG, {"defaults.epochs": 3, "defaults.epochs_per_job": 0.01})
    placement = place_stages(config.stages, ["base"], Resources("cpu", 0, 1, 1, False, True), None)[0]["base"]
    plans = [
        plan_stage(config.stages[0], placement, 50, position)
        for position in (None, Position(step=4, cursor=64), Position(step=1, cursor=134), Position(step=10, cursor=160))
    ]
    assert [plan.steps for plan in plans] == [10, 10, 2, 10]
    assert plans[0].steps_per_job == 1


def test_time_left_includes_other_stages_turns():
    plan = StagePlan(steps=100, steps_per_job=10, devices=1, threads=1)
    rows = [StageRow(name, "running", 50, plan, 1, 1, None, pace) for name, pace in (("a", 1), ("b", 2))]
    assert (seconds_left(rows[0], rows, capacity=2), seconds_left(rows[0], rows, capacity=1)) == (50, 150)
