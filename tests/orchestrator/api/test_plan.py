import json

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from typer.testing import CliRunner

import orchestrator
from orchestrator.cli.commands import app
from orchestrator.cli.common import print_record
from schemas.log import log_to
from tests.support import changed, make_spec, tensors, versions_of, write_config, write_images
from workers.stages.build import BuiltStage
from workers.stages.cost import Footprint, footprint, forward_flops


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
    lines = plan(config, tmp_path).stdout.splitlines()
    assert [line.partition(":")[0] for line in lines if line[1:2] == "."] == ["1. base on 3 GPUs", "2. sr on 3 GPUs"]
    assert "2. sr on 5 GPUs" in plan(config, tmp_path, "--gpus", "8").stdout


def test_a_plan_warns_of_attention_at_a_resolution_that_cannot_fit(config, tmp_path):
    config = changed(config, stages__sr__image_size=256, stages__sr__model={"attention": [True, False]})
    assert "Stage 'sr' has self-attention at 256 px: 8.6 GB" in plan(config, tmp_path).stderr
    assert plan(changed(config, defaults__model__self_attention=False), tmp_path).stderr == ""


def spec_of(size, text_dim=16, **settings):
    stage = {"name": "base", "image_size": size, "steps": 1} | settings
    return make_spec({"store": "-", "data": {"path": "-"}, "stages": [stage]}, text_dim=text_dim)


class Convolution(orchestrator.Stage):
    def __init__(self, reads_values=False):
        self.reads_values = reads_values

    def build(self):
        return torch.nn.Conv2d(3, 5, 3, padding=1)

    def loss(self, model, batch):
        loss = model(batch.images).square().mean()
        return loss * max(loss.item(), 1) if self.reads_values else loss


def test_the_flops_of_any_model_are_counted_unless_it_reads_values():
    assert forward_flops(spec_of(16, model={"target": f"{__file__}:Convolution"})) == 2 * 16 * 16 * 3 * 5 * 9
    reading = spec_of(16, model={"target": f"{__file__}:Convolution", "options": {"reads_values": True}})
    assert (forward_flops(reading), footprint(reading)) == (None, Footprint(3 * 5 * 9 + 5, None))


def test_the_flops_of_the_built_in_model_are_those_of_a_real_pass():
    spec = spec_of(16, model={"preset": "tiny", "dropout": 0.1})
    unet = BuiltStage(spec, None).model.eval()
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        unet(torch.zeros(1, 3, 16, 16), torch.zeros(1), torch.zeros(1, 6, 16))
    assert forward_flops(spec) == counter.get_total_flops()


def test_the_footprint_is_what_a_real_pass_keeps():
    spec = spec_of(32, model={"preset": "tiny"})
    unet = BuiltStage(spec, None).model
    with torch.profiler.profile(profile_memory=True) as profile:
        _kept = unet(torch.zeros(1, 3, 32, 32), torch.zeros(1), torch.zeros(1, 6, 16))
    held = sum(event.self_cpu_memory_usage for event in profile.key_averages())
    assert 4 * footprint(spec).activations == pytest.approx(held, rel=0.1)
    checkpointed = spec_of(32, model={"preset": "tiny"}, gradient_checkpointing=True)
    assert 4 * footprint(checkpointed).activations < held * 0.8
