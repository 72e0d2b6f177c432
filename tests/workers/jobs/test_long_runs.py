"""Stops, the clock, divergence, memory and changed settings."""

import errno
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

from orchestrator import RunError, Stopped, UsageError, load
from schemas.config.fields import parse_duration
from tests.support import base_only, changed, checksums, train, versions_of, write_images
from workers.io.local import LocalFiles
from workers.stages.diffusion import DiffusionStage
from workers.store import RunStore
from workers.training.micro_batch import largest_that_fits


def before_each_pass(monkeypatch, action):
    losses = DiffusionStage.loss
    monkeypatch.setattr(DiffusionStage, "loss", lambda self, unet, batch: action(batch) * losses(self, unet, batch))


def test_lengths_of_time():
    assert [parse_duration(text) for text in ("90", "90s", "1h 30m", "1.5h", "01:30:00", "2d")] == [
        *(90, 90, 5400, 5400, 5400, 172800)
    ]
    with pytest.raises(UsageError, match="max_time: 'soon' is not a length of time"):
        train({}, max_time="soon")


@pytest.mark.parametrize("name", [name for name in ("SIGTERM", "SIGINT", "SIGUSR1", "SIGHUP") if hasattr(signal, name)])
def test_a_signal_saves_the_step_reached_and_changes_no_weight(config, monkeypatch, name):
    config = base_only(config, defaults__steps=100000, defaults__steps_per_job=100000)
    with monkeypatch.context() as patch:
        before_each_pass(
            patch, lambda batch: (batch.positions[0] == 10 and os.kill(os.getpid(), getattr(signal, name))) or 1
        )
        with pytest.raises(Stopped):
            train(config)
    (version,) = versions_of(config["store"], "base")
    assert version.step >= 3
    assert version.round is None
    steps = max(version.step + 1, 20)
    train(changed(config, defaults__steps=steps))
    train(changed(config, defaults__steps=steps, store=f"{config['store']}-whole"))
    assert checksums(config["store"]) == checksums(f"{config['store']}-whole")


def test_the_time_limit_stops_a_run_with_its_work_saved(config):
    train(base_only(config, defaults__steps=1))
    with pytest.raises(Stopped, match="The same call continues"):
        train(base_only(config, defaults__steps=100000), max_time=1)
    assert load(config).status()[0].state == "stopped"


def test_a_slow_job_saves_by_the_clock_and_changes_no_weight(config, trained):
    train(changed(config, defaults__save_every=1e-9, preview={"count": 1}))
    assert [version.round for version in versions_of(config["store"], "sr")] == [1, *[None] * 19]
    assert checksums(config["store"]) == checksums(trained["store"])
    assert len(list(Path(config["store"]).glob("previews/round-*.png"))) == 1


def test_a_full_disk_stops_the_whole_run_and_leaves_no_part_behind(config, monkeypatch):
    config, put = changed(config, defaults__steps_per_job=2), LocalFiles._put

    def fill_up(self, path, write):
        if path.startswith("stages/base/blobs/00000002") and "optimizer" in path:
            raise OSError(errno.ENOSPC, "No space left on device")
        return put(self, path, write)

    with monkeypatch.context() as patch:
        patch.setattr(LocalFiles, "_put", fill_up)
        with pytest.raises(RunError, match=r"saved at step 2: The store .* ran out of space"):
            train(changed(config, defaults__steps=100000))
    assert len(RunStore.at(config["store"]).stage("base").with_blobs()) == 1
    assert load(config).verify().ok


def test_weights_that_give_only_nan_are_not_published_even_at_the_last_step(config, trained):
    config = base_only(config, defaults__steps_per_job=4)
    train(changed(config, defaults__steps=4))
    with pytest.raises(RunError, match=r"saved at step 4: it diverged: from step 6"):
        train(changed(config, defaults__steps=8, defaults__optimizer__lr=1e30, defaults__max_skipped_steps=6))
    train(config)
    assert checksums(config["store"])["base"] == checksums(trained["store"])["base"]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_job_may_end_inside_a_streak_that_passes(config, tmp_path, monkeypatch, precision):
    before_each_pass(monkeypatch, lambda batch: torch.nan if batch.positions[0] in (10, 15, 20) else 1)
    config = base_only(config, defaults__steps=6, defaults__precision=precision)
    train(changed(config, defaults__steps_per_job=2))
    train(changed(config, store=tmp_path / "whole"))
    assert [(v.skipped_steps, v.nonfinite_streak) for v in versions_of(config["store"], "base")] == [
        (3, 0),
        (2, 2),
        (0, 0),
    ]
    assert checksums(config["store"]) == checksums(tmp_path / "whole")


def memory_for(monkeypatch, examples):
    def allocate(batch):
        if len(batch.seeds) > examples:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return 1

    before_each_pass(monkeypatch, allocate)


def test_out_of_memory_names_the_setting(config, monkeypatch):
    memory_for(monkeypatch, 0)
    with pytest.raises(RunError, match=r"out of memory\. Set a lower `micro_batch_size`"):
        train(base_only(config))
    with pytest.raises(RunError, match="out of memory with a single example"):
        train(base_only(config, defaults__micro_batch_size="auto"))


def test_an_automatic_micro_batch_is_found_recorded_and_reused_with_more_memory(config, tmp_path, monkeypatch):
    config = base_only(config, defaults__micro_batch_size="auto")
    with monkeypatch.context() as patch:
        memory_for(patch, 2)
        train(changed(config, defaults__steps=2))
    train(changed(config, defaults__steps=4))
    train(changed(config, defaults__steps=4, defaults__micro_batch_size=2, store=tmp_path / "fixed"))
    assert [version.micro_batch_size for version in versions_of(config["store"], "base")] == [2, 2]
    assert checksums(config["store"]) == checksums(tmp_path / "fixed")


def test_a_real_failed_allocation_counts_as_out_of_memory():
    assert largest_that_fits(64, 64, lambda size: torch.empty(2**60 if size > 20 else 1, dtype=torch.uint8)) == 16


def test_a_new_rate_batch_and_data_take_effect_and_are_recorded(config, data, tmp_path):
    folder = shutil.copytree(data, tmp_path / "data")
    config = base_only(config, data__path=folder, defaults__steps=3)
    train(config)
    write_images(folder, count=30)
    train(changed(config, defaults__steps=5, defaults__batch_size=8, defaults__optimizer__lr=5e-4, defaults__devices=1))
    store = RunStore.at(config["store"])
    version = store.stage("base").latest()
    assert (version.cursor, store.stage("base").metrics(version)[0].lr) == (3 * 5 + 2 * 8, 5e-4)
    assert store.start(version.start).changes == [
        "stages.base.steps 3 -> 5",
        "stages.base.batch_size 5 -> 8",
        'stages.base.devices "auto" -> 1',
        "stages.base.optimizer.lr 0.001 -> 0.0005",
        "the data (24 -> 30 training images)",
    ]
