import json

import pytest
import torch
from typer.testing import CliRunner

import orchestrator
from orchestrator.cli.commands import app
from orchestrator.cli.common import print_record
from schemas.errors import UsageError
from schemas.log import log_to
from tests.support import base_only, changed, tensors, versions_of, write_config, write_images
from workers.jobs import measure


def plan(config, tmp_path, *options):
    arguments = ["plan", str(write_config(tmp_path / "cascade.yaml", config)), *options]
    with log_to(print_record):
        return CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_a_plan_predicts_the_run_and_writes_nothing(trained, tmp_path):
    made = json.loads(plan(changed(trained, store=tmp_path / "new"), tmp_path, "--json").stdout)
    assert not (tmp_path / "new").exists()
    for needs in made["stages"]:
        assert needs["parameters"] == sum(t.numel() for t in tensors(trained["store"], needs["name"]).values())
        versions = versions_of(trained["store"], needs["name"])
        assert needs["jobs"] == len(versions)
        headers = sum(file.size for file in versions[0].files.values()) - needs["version_bytes"]
        assert 0 < headers < needs["version_bytes"] / 3
    assert [(phase["workers"], phase["in_turns"]) for phase in made["phases"]] == [({"base": 1, "sr": 1}, True)]
    assert "Every stage has reached its steps" in plan(trained, tmp_path).stdout


def test_a_plan_predicts_the_disk_of_the_data(config, tmp_path):
    def disk(**changes):
        return json.loads(plan(changed(config, **changes), tmp_path, "--json").stdout)["data"]

    config = changed(config, data__path=write_images(tmp_path / "data", count=200), stages__sr__image_size=160)
    guess = disk()
    assert disk(text__budget=100)["embedding_mode"] == "computed"
    orchestrator.prepare(config, quiet=True)
    known, written = disk(), sum(path.stat().st_size for path in tmp_path.glob("run/data/shards/*"))
    assert (guess["measured"], known["measured"], guess["embeddings"]) == (False, True, known["embeddings"])
    assert guess["images"] == pytest.approx(known["images"], rel=0.05)
    assert known["images"] == pytest.approx(written, rel=0.05)


def test_a_plan_for_the_cluster_block_needs_neither_the_cluster_nor_its_data(config, tmp_path):
    config = changed(config, device="cuda", data__path="/on/the/cluster", cluster={"nodes": 2, "gpus_per_node": 2})
    config = changed(config, stages__base__devices=3, stages__sr__after="base", stages__sr__gpu_type="H100")
    config = changed(config, stages__sr__batch_size=2**20)  # enough work for every GPU
    lines = plan(config, tmp_path).stdout.splitlines()
    assert [line.partition(":")[0] for line in lines if line[1:2] == "."] == ["1. base on 3 GPUs", "2. sr on 4 GPUs"]
    assert "2. sr on 8 GPUs" in plan(config, tmp_path, "--gpus", "8").stdout


def test_a_plan_warns_of_attention_at_a_resolution_that_cannot_fit(config, tmp_path):
    config = changed(config, stages__sr__image_size=256, stages__sr__model={"attention": [True, False]})
    assert "Stage 'sr' has self-attention at 256 px: 8.6 GB" in plan(config, tmp_path).stderr
    assert plan(changed(config, defaults__model__self_attention=False), tmp_path).stderr == ""


def test_a_small_model_is_not_spread_over_gpus_that_would_not_speed_it_up(config, tmp_path):
    done = plan(base_only(config, defaults__batch_size=64), tmp_path, "--gpus", "8")
    assert "1. base on 1 GPU:" in done.stdout
    assert "uses at most 1 of the 8 GPUs" in done.stderr


def test_a_sharded_stage_gets_the_gpus_that_it_needs_to_fit(config):
    wide = {"dims": [2048], "attention": [False]}
    config = base_only(config, defaults__model=wide, defaults__batch_size=16, stages__base__image_size=4)
    whole = orchestrator.plan(config, gpus=16, gpu_type="RTX 4090", overrides={"defaults.precision": "fp32"})
    gigabytes = 0.9 * whole.stages[0].memory / 2**30
    sharded = orchestrator.plan(changed(config, defaults__shard_model=True), gpus=16, gpu_memory=gigabytes)
    assert (whole.stages[0].devices, sharded.stages[0].devices > 1) == (1, True)
    assert sharded.stages[0].memory < gigabytes * 2**30
    assert "Set `shard_model: true`" in orchestrator.plan(config, gpus=16, gpu_memory=gigabytes).warnings[0]


def test_measuring_takes_real_steps_without_prepared_data_and_writes_nothing(config, tmp_path, monkeypatch):
    monkeypatch.setattr(measure, "_MAX_STEPS", 3)
    made = json.loads(plan(config, tmp_path, "--measure", "--json").stdout)
    assert not (tmp_path / "run").exists()
    for stage in made["stages"]:
        found = stage["measurement"]
        assert (found["device"], found["local_batch"], found["steps"], found["mfu"]) == ("cpu", 5, 3, None)
        assert found["peak_memory"] > stage["memory"]
        assert 3600 * stage["hours"] == pytest.approx(20 * found["seconds_per_step"])
    assert made["hours"] == pytest.approx(sum(stage["hours"] for stage in made["stages"]))
    assert (made["measured"], made["gpu_hours"]) == (True, None)


@pytest.mark.ray
def test_one_device_is_measured_with_the_batch_of_one_worker(config, tmp_path, monkeypatch):
    monkeypatch.setattr(measure, "_MAX_STEPS", 3)
    done = plan(base_only(config, defaults__devices=2, text=None), tmp_path, "--measure", "--backend", "ray")
    assert "with 3 examples a step" in done.stderr
    assert all(text in done.stdout for text in ("Measured on this machine (cpu)", "Not measured", "Extrapolated"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_cpu_is_not_timed_in_place_of_gpus(config):
    with pytest.raises(UsageError, match="this machine has none to time"):
        orchestrator.plan(base_only(config, text=None), gpus=2, measure=True)


@pytest.mark.gpu
def test_the_estimated_memory_is_near_the_peak_on_a_gpu(config):
    config = base_only(config, device="cuda", defaults__model={"preset": "small"}, defaults__batch_size=64)
    made = orchestrator.plan(changed(config, stages__base__image_size=32), backend="sequential", measure=True)
    (stage,) = made.stages
    assert stage.memory == pytest.approx(stage.measurement.peak_memory, rel=0.3)
    assert made.gpu_hours == pytest.approx(made.hours)
    assert stage.measurement.mfu is None or 0 < stage.measurement.mfu < 1
