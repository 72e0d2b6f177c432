"""Custom stages on real Ray: the GAN example under kills, several workers, and code that only the driver has."""

import os
import shutil
import signal
import subprocess
import sys

import pytest
import yaml

from tests import toys
from tests.ray_cluster import RayCluster
from tests.support import (
    REPOSITORY,
    cascade,
    changed,
    checksums,
    stored_scores,
    tensors,
    train,
    versions_of,
    wait_until,
    write_config,
)
from tests.toys import toy_config


def test_the_gan_and_its_captioner_learn_and_end_the_same_however_they_are_killed(tmp_path, launch):
    folder = shutil.copytree(REPOSITORY / "examples/gan", tmp_path / "gan", ignore=shutil.ignore_patterns("runs"))
    config = changed(
        yaml.safe_load((folder / "cascade.yaml").read_text()),
        stages__gan__steps=300,
        stages__captioner__early_stopping={"metric": "accuracy", "patience": 1, "min_delta": 0.4},
    )
    stores = {name: tmp_path / name for name in ("whole", "sequential", "ray")}
    files = {
        name: write_config(folder / f"{name}.yaml", changed(config, store=store)) for name, store in stores.items()
    }
    whole = launch("train", files["whole"])

    def reaches(backend, stage, step):
        return lambda: [version for version in versions_of(stores[backend], stage) if version.step >= step]

    for backend in ("sequential", "ray"):
        process = launch("train", files[backend], "--backend", backend)
        (version, *_) = wait_until(reaches(backend, "gan", 60), process, pause=0.2)
        if backend == "ray":
            os.kill(version.workers[0].pid, signal.SIGKILL)
            wait_until(reaches(backend, "gan", 120), process, pause=0.2)
        process.kill()
        process.wait()
        assert not reaches(backend, "gan", 300)()
        cascade("train", files[backend], "--backend", backend)
    assert whole.wait(600) == 0
    assert checksums(stores["whole"]) == checksums(stores["sequential"]) == checksums(stores["ray"])

    assert "'captioner' stops early" in whole.log.read_text()
    accuracy = [scores["accuracy/unseen"] for scores in stored_scores(stores["whole"], "captioner").values()]
    assert accuracy[-1] > max(accuracy[0], 0.25)  # a guess is right once in 24
    assert stored_scores(stores["whole"], "gan")[300]["pixel_error/unseen"] < 0.2  # untrained, it is 0.7


SCRIPT = """
import sys
import orchestrator
from toy_copy import Branches, toy_config

class Own(Branches):
    pass

stages = [{"name": "a", "model": {"target": Own}, "steps": int(sys.argv[2]), "needs": "b"}]
stages += [{"name": "b", "needs": "c", "steps": 4}, {"name": "c", "needs": "b", "steps": 4}]
config = toy_config(sys.argv[1], *stages, devices=2, steps_per_job=2, shard_optimizer=sys.argv[2] != "6")
orchestrator.train(config | {"evaluation": {"validation_examples": 12}}, backend="ray")
"""


def test_several_workers_train_a_scripts_own_class_and_resume_it_exactly(tmp_path):
    shutil.copy(toys.__file__, tmp_path / "toy_copy.py")
    (tmp_path / "script.py").write_text(SCRIPT)
    for store, steps in (("whole", 8), ("parts", 6), ("parts", 8)):
        subprocess.run([sys.executable, tmp_path / "script.py", tmp_path / store, str(steps)], check=True, timeout=600)
    assert checksums(tmp_path / "whole") == checksums(tmp_path / "parts")
    assert len(versions_of(tmp_path / "whole", "a")[0].workers) == 2
    with_state = {name.split("/")[1].partition(".")[0] for name in tensors(tmp_path / "whole", "a", "optimizer")}
    assert with_state == {"even", "odd", "norm"}


@pytest.mark.essential
def test_submit_ships_the_code_of_a_project_that_the_cluster_never_sees(tmp_path):
    (project := tmp_path / "project").mkdir()
    shutil.copy(toys.__file__, project / "toy_copy.py")
    (project / "model.py").write_text("from toy_copy import Line\n")
    dataset = {"target": "toy_copy:Numbers", "workers": 1}
    file = write_config(project / "cascade.yaml", toy_config(tmp_path / "run", model="model.py:Line", dataset=dataset))
    with RayCluster(["--num-cpus=1"]) as cluster:
        user = {"RAY_AUTH_TOKEN": cluster.client["RAY_AUTH_TOKEN"]}
        cascade("submit", file, "--via", "ray", "--address", cluster.head.dashboard, env=user)
        shutil.rmtree(project)
        wait_until((tmp_path / "run/run.json").exists)
        assert "Done, with base at step 8" in cascade("logs", tmp_path / "run", "--follow", env=user).stdout
    train(toy_config(tmp_path / "here"))
    assert checksums(tmp_path / "run") == checksums(tmp_path / "here")


OBJECTS = """
import sys
import torch
from PIL import Image
import orchestrator
from toy_copy import Numbers

class Doubles(orchestrator.Callback):
    def after_step(self, info):
        info.metrics["double"] = 2 * info.step

torch.manual_seed(int(sys.argv[4]))
network = torch.nn.Linear(1, 1)
loss = lambda model, batch: (model(batch["rows"][:, :1]) - 1).square().mean()
colours = [(Image.new("RGB", (8, 8), (80 * label, 0, 0)), label) for label in (0, 1, 2)] * 4
diffusion = orchestrator.DiffusionStage(dims=[8, 8], head_dim=8)
stages = [
    {"name": "module", "model": network, "loss": loss, "dataset": {"target": Numbers(), "workers": 1}},
    {"name": "classes", "model": diffusion, "image_size": 8, "dataset": colours},
]
defaults = {"steps": int(sys.argv[3]), "steps_per_job": 2, "batch_size": 4, "threads": 1, "callbacks": [Doubles()]}
config = {"store": sys.argv[1], "device": "cpu", "defaults": defaults, "stages": stages}
orchestrator.train(config | {"evaluation": {"validation_examples": 4}, "preview": {"count": 1}}, backend=sys.argv[2])
"""


@pytest.mark.essential
def test_a_scripts_objects_train_on_ray_as_they_do_in_its_own_process(tmp_path):
    shutil.copy(toys.__file__, tmp_path / "toy_copy.py")
    (tmp_path / "script.py").write_text(OBJECTS)
    # The second seed gives other initial weights, which a resumed run must not use.
    for store, *arguments in (("here", "sequential", "6", "0"), ("ray", "ray", "4", "0"), ("ray", "ray", "6", "1")):
        subprocess.run([sys.executable, tmp_path / "script.py", tmp_path / store, *arguments], check=True, timeout=600)
    assert checksums(tmp_path / "ray") == checksums(tmp_path / "here")
    assert '"train/double": 12' in next(tmp_path.glob("ray/metrics/module/steps-*")).read_text()
