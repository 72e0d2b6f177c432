import json

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from typer.testing import CliRunner

import orchestrator
from orchestrator.cli.commands import app
from schemas.config.loading import load_config
from schemas.records.run import Encoder
from tests.support import changed, tensors, versions_of, write_config, write_images
from workers.models.unet import build_unet
from workers.models.unet_cost import forward_flops
from workers.stages.memory_estimate import measure


def plan(config, tmp_path, *options):
    arguments = ["plan", str(write_config(tmp_path / "cascade.yaml", config)), *options]
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_a_plan_foresees_the_run_and_writes_nothing(trained, tmp_path):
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


def test_a_plan_foresees_the_disk_of_the_data(config, tmp_path):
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
    lines = plan(config, tmp_path).stdout.splitlines()
    assert [line.partition(":")[0] for line in lines if line[1:2] == "."] == ["1. base on 3 GPUs", "2. sr on 3 GPUs"]
    assert "2. sr on 5 GPUs" in plan(config, tmp_path, "--gpus", "8").stdout


def test_a_plan_warns_of_attention_at_a_resolution_that_cannot_fit(config, tmp_path):
    config = changed(config, stages__sr__image_size=256, stages__sr__model={"attention": [True, False]})
    assert "Stage 'sr' has self-attention at 256 px: 8.6 GB" in plan(config, tmp_path).stderr
    assert plan(changed(config, defaults__model__self_attention=False), tmp_path).stderr == ""


def stage_of(size, **settings):
    stage = {"name": "a", "image_size": size, "steps": 1} | settings
    return load_config({"store": "-", "data": {"path": "-"}, "stages": [stage]}).stages[0]


@pytest.mark.parametrize(("preset", "size"), [("small", 32), ("imagen-64", 64), ("imagen-1024", 256)])
def test_the_estimate_of_arithmetic_is_near_torchs_count(preset, size):
    stage = stage_of(size, model={"preset": preset})
    with torch.device("meta"):
        unet = build_unet(stage, 3, 512)
        with FlopCounterMode(display=False) as counter:
            unet(torch.zeros(1, 3, size, size), torch.zeros(1), torch.zeros(1, 77, 512))
    assert forward_flops(stage, 77) == pytest.approx(counter.get_total_flops(), rel=0.05)


def test_the_footprint_is_what_a_real_pass_keeps():
    stage, encoder = stage_of(32, model={"preset": "tiny"}), Encoder(source="", revision="", dim=16, max_tokens=6)
    unet = build_unet(stage, 3, 16)
    with torch.profiler.profile(profile_memory=True) as profile:
        _kept = unet(torch.zeros(1, 3, 32, 32), torch.zeros(1), torch.zeros(1, 6, 16))
    held = sum(event.self_cpu_memory_usage for event in profile.key_averages())
    assert 4 * measure(stage, 3, encoder).activations == pytest.approx(held, rel=0.1)
    checkpointed = stage_of(32, model={"preset": "tiny"}, gradient_checkpointing=True)
    assert 4 * measure(checkpointed, 3, encoder).activations < held * 0.8
