"""Runs as earlier releases stored them. Never regenerate a fixture: a new format adds one of its own.

Beside each run lie its config, data and encoder, a sample of "a red dot", and the losses of steps 11 and 12.
"""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from orchestrator import load
from schemas.records import STORE_FORMAT
from tests.support import REPOSITORY, train
from workers.store import RunStore


@pytest.fixture(params=range(1, STORE_FORMAT + 1))
def project(request, tmp_path):
    return shutil.copytree(REPOSITORY / f"tests/fixtures/format-{request.param}", tmp_path / "project")


def test_it_opens_whole_and_gives_the_same_sample(project):
    run = load(project / "cascade.yaml")
    assert run.verify().ok
    assert [(stage.step, stage.state) for stage in run.status()] == [(6, "done")] * 2
    assert [(v.kind, v.step) for v in run.history() if v.stage == "base"] == [
        ("train", 2),
        ("rollback", 2),
        ("train", 4),
        ("train", 6),
    ]
    (sample,) = run.sample("a red dot")
    assert np.abs(np.asarray(sample, int) - np.asarray(Image.open(project / "sample.png"))).max() <= 2


def test_it_resumes_to_the_same_losses(project):
    """To rounding, since other processors add up in other orders."""
    train(project / "cascade.yaml", overrides={"defaults.steps": 12})
    for name, losses in json.loads((project / "losses.json").read_text()).items():
        stage = RunStore.at(str(project / "run")).stage(name)
        assert [step.loss for step in stage.metrics(stage.latest())] == pytest.approx(losses, rel=1e-3)
