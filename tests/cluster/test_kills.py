"""Signals to an embedded Ray's processes."""

import itertools
import os
import random
import signal
from pathlib import Path

import loky
import psutil
import pytest

from benchmarks.chaos import ALLOWED_LOSS, ChaosRun
from tests.ray_cluster import held_worker
from tests.support import (
    addresses,
    alive,
    base_only,
    cascade,
    changed,
    checksums,
    train,
    versions_of,
    wait_until,
    write_config,
)

needs_two_cores = pytest.mark.skipif(loky.cpu_count() < 2, reason="on one core the stages take turns")


def overlapping(store):
    pairs = itertools.product(versions_of(store, "base"), versions_of(store, "sr"))
    return [(a, b) for a, b in pairs if max(a.started, b.started) < min(a.finished, b.finished)]


@needs_two_cores
@pytest.mark.essential
def test_stages_run_at_once_privately_and_survive_kills(config, launch, tmp_path):
    store, home = config["store"], tmp_path / "home"
    home.mkdir()
    file = write_config(tmp_path / "cascade.yaml", changed(config, defaults__steps_per_job=10, defaults__steps=100000))
    process = launch("train", file, "--backend", "ray", env={"HOME": str(home)})

    base, sr = wait_until(lambda: overlapping(store), process)[0]
    assert len({base.workers[0].pid, sr.workers[0].pid, process.pid}) == 3

    family = psutil.Process(process.pid).children(recursive=True)
    assert addresses(family)
    assert all(address.is_loopback for address in addresses(family))
    assert psutil.Process(base.workers[0].pid).environ()["HOME"] == str(home)
    folder = Path(family[0].cwd())

    os.kill(base.workers[0].pid, signal.SIGKILL)
    wait_until(lambda: versions_of(store, "base")[0].workers != base.workers, process)
    assert "base: a worker process died" in process.log.read_text()
    assert "raylet" not in process.log.read_text()

    family = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    wait_until(lambda: not alive(family), seconds=60)
    assert not folder.exists()
    assert list(home.iterdir()) == []

    steps = {f"stages__{name}__steps": versions_of(store, name)[0].step + 3 for name in ("base", "sr")}
    cascade("train", write_config(file, changed(config, **steps)))
    train(changed(config, store=tmp_path / "undisturbed", **steps))
    assert checksums(store) == checksums(tmp_path / "undisturbed")


@pytest.mark.essential
def test_a_worker_and_the_driver_killed_mid_publish_change_no_weight(config, minio, tmp_path):
    config = changed(config, store=minio.new_store(), storage_options=minio.options)
    outcome = ChaosRun(tmp_path, config, "ray", random.Random(0)).play([("worker", "publish"), ("driver", "publish")])
    assert (outcome.identical, outcome.verified) == (True, True)
    assert max(kill.lost_steps for kill in outcome.kills) <= ALLOWED_LOSS


def test_sigterm_to_every_process_still_saves(config, orders, launch, tmp_path):
    """As Slurm and systemd send it."""
    config = base_only(config, text=None, defaults__steps=100000, defaults__steps_per_job=100000)
    hold = orders.hold("base", 3)
    file = write_config(tmp_path / "cascade.yaml", config)
    process = launch("train", file, "--backend", "ray", env=orders.environment)
    held_worker(hold, process)
    family = psutil.Process(process.pid).children(recursive=True)
    for member in [*alive(family), process]:
        member.terminate()
    wait_until(lambda: "Stopping" in process.log.read_text(), process)
    hold.unlink()
    assert process.wait(120) == 75
    assert versions_of(config["store"], "base")[0].step >= 3
    assert alive(family) == []
