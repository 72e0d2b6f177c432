"""Real Ray, embedded in the command."""

import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support import (
    addresses,
    alive,
    base_only,
    cascade,
    changed,
    checksums,
    history,
    stored_scores,
    train,
    versions_of,
    wait_until,
    write_config,
)
from workers.cores import available_cores
from workers.devices import local_gpus

needs_two_cores = pytest.mark.skipif(available_cores() < 2, reason="on one core the stages take turns")


def overlapping(store):
    pairs = itertools.product(versions_of(store, "base"), versions_of(store, "sr"))
    return [(a, b) for a, b in pairs if max(a.started, b.started) < min(a.finished, b.finished)]


def test_ray_ends_with_the_weights_of_the_sequential_backend_and_makes_no_noise(config, trained, tmp_path):
    config = changed(config, defaults__steps_per_job=5, preview={"count": 2}, evaluation=trained["evaluation"])
    done = cascade("train", write_config(tmp_path / "cascade.yaml", config), "--backend", "ray", cold=True)
    assert checksums(config["store"]) == checksums(trained["store"])
    assert len(list(Path(config["store"]).glob("previews/round-*.png"))) == 4
    assert stored_scores(config["store"], "sr")[20] == stored_scores(trained["store"], "sr")[20]
    assert done.stderr == ""
    assert all(line[:2] == "20" and line[19:21] == "  " for line in done.stdout.splitlines())


@needs_two_cores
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


def test_a_stop_while_workers_start_leaves_the_process_sound(config, tmp_path):
    file = write_config(tmp_path / "cascade.yaml", config)
    script = """import orchestrator, sys
try: orchestrator.train(sys.argv[1], backend="ray", max_time=1)
except orchestrator.Stopped: print("stopped")"""
    done = subprocess.run([sys.executable, "-c", script, file], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "stopped"), done.stderr


@pytest.mark.gpu
def test_ray_on_gpus_ends_with_the_weights_of_the_sequential_backend(config, tmp_path):
    config = changed(config, device="cuda", deterministic=True, defaults__devices=1, defaults__steps_per_job=5)
    file = write_config(tmp_path / "cascade.yaml", config)
    for backend in ("ray", "sequential"):
        cascade("train", file, "--backend", backend, "--set", f"store={backend}")
    assert checksums(tmp_path / "ray") == checksums(tmp_path / "sequential")
    assert all(version["workers"][0]["gpu_ids"] for version in history(tmp_path / "ray"))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_two_gpus_resume_exactly_with_a_sharded_optimizer(config, tmp_path, precision):
    if local_gpus() < 2:
        pytest.skip("needs two CUDA devices")
    config = base_only(config, device="cuda", deterministic=True, defaults__devices=2, defaults__precision=precision)
    file = write_config(tmp_path / "cascade.yaml", config)
    for steps in (7, 20):
        done = cascade("train", file, "--set", f"defaults.steps={steps}", "--set", "defaults.shard_optimizer=true")
    unbroken = cascade("train", file, "--set", "store=unbroken")
    assert checksums(tmp_path / "run") == checksums(tmp_path / "unbroken")
    assert "weights differ" not in done.stderr + unbroken.stderr
    assert len({worker["gpu_ids"][0] for worker in history(file)[-1]["workers"]}) == 2
