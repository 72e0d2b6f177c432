from dataclasses import replace

import pytest

from orchestrator.backends import Resources, local_pool
from orchestrator.driver.capacity import check_stages_fit
from orchestrator.scheduler import GroupShape
from orchestrator.scheduler.resources import SLOTS
from orchestrator.startup.placement import Placement, plan_run, plan_stage
from schemas.config.loading import load_config
from schemas.errors import UsageError
from schemas.footprint import Footprint
from schemas.records.checkpoints import Position
from tests.support import changed, draft_after, make_start, tiny_config

CONFIG = changed(tiny_config("run", "data"), defaults__threads="auto", defaults__batch_size=16)


@pytest.fixture(autouse=True)
def _no_thread_limit(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


def machine(device, gpus, cpus, concurrent=True):
    return Resources(device, "GPU" if gpus else "CPU", gpus, cpus, cpus, concurrent, local=True)


def run_plan(resources, previous=None, training=("base", "sr"), versions=(), held_by_others=0, **overrides):
    raw = changed(CONFIG, **overrides)
    config = load_config(raw)
    pools = [replace(local_pool(config, resources, "V100"), held_by_others={SLOTS: held_by_others})]
    versions = {"base": None, "sr": None} | dict(versions)
    examples = dict.fromkeys(versions, 50)
    footprints = {
        s.name: Footprint(1, 4, 4, 8, 4, flops=10**6 * (s.crop_size or s.image_size) ** 2) for s in config.stages
    }
    planned = plan_run(
        config.cascade(), training, examples, versions, previous, resources, pools, footprints=footprints
    )
    check_stages_fit(planned.stages, pools, resources)
    return planned


def placed(*hardware, concurrent=True, **options):
    return [(stage.shape, stage.plan.threads) for stage in run_plan(machine(*hardware, concurrent), **options).stages]


def test_gpus_that_no_stage_asks_for_are_shared_out_by_work():
    assert placed("cuda", 5, 20, stages__base__steps=80) == [(GroupShape(4), 4), (GroupShape(1), 4)]
    assert placed("cuda", 5, 20, stages__sr__crop_size=None) == [(GroupShape(1), 4), (GroupShape(4), 4)]
    assert placed("cuda", 5, 20, stages__base__devices=1) == [(GroupShape(1), 4), (GroupShape(4), 4)]
    assert placed("cuda", 4, 4, training=["sr"]) == [(GroupShape(4), 1)]
    assert placed("cuda", 4, 4, stages__sr__after="base") == [(GroupShape(4), 1), (GroupShape(4), 1)]
    assert placed("cuda", 1, 4) == [(GroupShape(1), 4), (GroupShape(1), 4)]


def test_measured_speeds_replace_the_guess_on_resume():
    previous, worker = make_start(CONFIG).model_copy(update={"device": "cuda"}), {"host": "", "pid": 1, "gpu_ids": []}
    versions = {
        name: draft_after(None, "0", stage=name, train_seconds=seconds, workers=[worker])
        for name, seconds in (("base", 1), ("sr", 4))
    }
    assert [shape.workers for shape, _ in placed("cuda", 5, 20, previous=previous, versions=versions)] == [1, 4]


def test_a_deterministic_run_divides_once_and_resumes_on_as_many():
    first = run_plan(machine("cuda", 4, 4), deterministic=True, held_by_others=3).stages
    assert [(stage.shape.workers, stage.elastic) for stage in first] == [(2, False), (2, False)]
    previous = make_start(changed(CONFIG, deterministic=True)).model_copy(update={"backend": "ray"})
    versions = {"base": draft_after(None, "0", workers=[{"host": "", "pid": 1, "gpu_ids": []}] * 2)}
    later = run_plan(machine("cuda", 10, 4), previous, versions=versions, deterministic=True).stages
    assert [(stage.shape.workers, stage.elastic) for stage in later] == [(2, False), (8, False)]


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"devices": 3}, r"stages\.sr\.devices: 3 were asked for, but this machine has 2 GPUs"),
        ({"gpu_type": "A100"}, r"asks for 1 GPU of type A100, but this machine has 2 GPUs \(2 of type V100\)"),
        (
            {"resources": {"disk": 2}},
            "1 GPU, with 2 'disk' for each worker, but this machine has 2 GPUs, and no 'disk'",
        ),
    ],
)
def test_asking_for_what_does_not_exist_is_an_error_and_not_a_wait(request_, message):
    with pytest.raises(UsageError, match=message):
        placed("cuda", 2, 8, **{f"stages__sr__{key}": value for key, value in request_.items()})


def test_waiting_for_a_stage_that_the_command_does_not_train_is_refused():
    with pytest.raises(UsageError, match=r"sr\.after: 'base' is at step 0 of 20, .* Add --stage base"):
        placed("cpu", 0, 2, training=["sr"], stages__sr__after=["base"])


def test_cores_are_divided_among_the_workers_that_run_concurrently():
    assert placed("cpu", 0, 8) == [(GroupShape(1, 4), 4)] * 2
    assert placed("cpu", 0, 8, concurrent=False, defaults__devices=2) == [(GroupShape(1), 8)] * 2
    assert placed("cpu", 0, 2, stages__base__devices=3) == [(GroupShape(3), 1), (GroupShape(1), 1)]


@pytest.mark.parametrize(("limit", "threads"), [("2", 2), ("3,1", 3), ("64", 8), ("", 8), ("0", 8), ("many", 8)])
def test_automatic_threads_keep_within_omp_num_threads(monkeypatch, limit, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", limit)
    assert [count for _, count in placed("cpu", 0, 8, concurrent=False, stages__sr__threads=4)] == [threads, 4]


def test_gpus_that_have_yet_to_be_added_get_several_threads():
    empty = Resources("cuda", "GPU", 0, 0, 0, True, local=False, autoscaling=True)
    assert [stage.plan.threads for stage in run_plan(empty).stages] == [4, 4]


def test_recorded_threads_are_reused_on_a_larger_machine():
    assert placed("cpu", 0, 8, previous=make_start(CONFIG)) == [(GroupShape(1), 1)] * 2


def test_epochs_count_the_examples_already_seen():
    config = load_config(CONFIG, {"defaults.epochs": 3, "defaults.epochs_per_job": 0.01})
    placement = Placement(1, GroupShape(1))
    plans = [
        plan_stage(config.stages[0], placement, 50, position)
        for position in (None, Position(step=4, cursor=64), Position(step=1, cursor=134), Position(step=10, cursor=160))
    ]
    assert [plan.steps for plan in plans] == [10, 10, 2, 10]
    assert plans[0].steps_per_job == 1
