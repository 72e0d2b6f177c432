"""LoRA on a pretrained latent model and on aspect buckets, where ranks take different numbers of passes."""

import shutil

import pytest

from schemas.jobs import TrainJob
from tests.support import changed, checksums, difference, tensors, train
from tests.workers.distributed.ranks import Script, on_ranks, run
from workers.store import RunStore
from workers.user_code import gather

MODES = {"ddp": False, "fsdp": True}


def _play(group, finish, folder, start):
    for mode, is_sharded in MODES.items():
        stages = [stage.model_copy(update={"shard_model": is_sharded}) for stage in start.config.stages]
        own = start.model_copy(update={"config": start.config.model_copy(update={"stages": stages})})
        for store, steps in ((f"{mode}-unbroken", [6]), (f"{mode}-resumed", [3, 6])):
            for step in steps:
                job = TrainJob(start=own, code=gather({}), stage="base", to_step=step, resumed_version=99)
                run(group, folder / store, Script([job]))
                group.all_gather_object(None)


def test_two_ranks_resume_exactly_and_agree_with_one(pipeline, shapes, tmp_path):
    stage = {"name": "base", "model": {"pretrained": str(pipeline("sd2"))}, "lora": 2, "image_size": 16, "steps": 6}
    stage |= {"batch_size": 5, "threads": 1, "optimizer": {"lr": 1e-2, "warmup_steps": 0, "eps": 1e-4}}
    data = {"path": str(shapes), "fit": "buckets", "validation": 0}
    config = {"store": str(tmp_path / "one"), "device": "cpu", "data": data, "stages": [stage]}
    train(changed(config, preview=None, evaluation=None))
    for name in (f"{mode}-{kind}" for mode in MODES for kind in ("unbroken", "resumed")):
        shutil.copytree(tmp_path / "one", tmp_path / name, ignore=shutil.ignore_patterns("stages"))

    on_ranks(2, tmp_path, _play, tmp_path, RunStore.at(config["store"]).current_start())
    for mode in MODES:
        assert checksums(tmp_path / f"{mode}-resumed") == checksums(tmp_path / f"{mode}-unbroken")
        assert difference(tensors(tmp_path / "one"), tensors(tmp_path / f"{mode}-resumed")) == pytest.approx(
            0, abs=1e-5
        )
