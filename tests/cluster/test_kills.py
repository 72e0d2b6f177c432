"""Signals to an embedded Ray's processes."""

import random

import psutil

from benchmarks.chaos import ALLOWED_LOSS, ChaosRun
from tests.ray_cluster import held_worker
from tests.support import alive, base_only, changed, versions_of, wait_until, write_config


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
