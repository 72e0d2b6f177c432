"""Runs as earlier releases stored them. Never regenerate a fixture: a new release adds one of its own.

Beside each run lie its config, data and encoder, a sample of "a red dot", and the losses of steps 11 and 12.
`release-0.1.0` was written by that release, in /cascade-fixture. `format-1` has data that were prepared before it.
"""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from orchestrator import compare, load
from schemas.config import stored_defaults
from schemas.config.loading import load_config
from schemas.config.run import Cascade
from schemas.config.unet import UNetConfig
from schemas.jobs import WorkerConfig
from tests.support import REPOSITORY, stored_scores, train
from workers.data.prepared_data import PreparedData
from workers.diffusion.noise import GeneratorNoise
from workers.store import RunStore

FIXTURES = REPOSITORY / "tests/fixtures"
HISTORIES = {
    "format-1": [("train", 2), ("rollback", 2), ("train", 4), ("train", 6)],
    "release-0.1.0": [("train", 2), ("train", 4), ("train", 6), ("train", 8)],
}


@pytest.fixture(autouse=True)
def noise_of_the_release(monkeypatch):
    """0.1.0 trained on the noise that validation still draws. With it, equal losses show that all else was restored."""
    monkeypatch.setattr("workers.stages.diffusion.CounterNoise", GeneratorNoise)


@pytest.fixture(params=HISTORIES)
def project(request, tmp_path):
    return shutil.copytree(FIXTURES / request.param, tmp_path / request.param)


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(FIXTURES / "release-0.1.0", tmp_path / "project")


def assert_the_same_losses(project):
    """To rounding, since other processors add up in other orders."""
    for name, losses in json.loads((project / "losses.json").read_text()).items():
        stage = RunStore.at(str(project / "run")).stage(name)
        assert [step.loss for step in stage.metrics(stage.latest())] == pytest.approx(losses, rel=1e-3)


def test_it_opens_whole_and_gives_the_same_sample(project, monkeypatch):
    monkeypatch.setattr("workers.stages.diffusion.sampling_timesteps", lambda _: [995, 498])  # those of 0.1.0
    run, history = load(project / "cascade.yaml"), HISTORIES[project.name]
    assert run.verify().ok
    assert [(stage.step, stage.state) for stage in run.status()] == [(history[-1][1], "done")] * 2
    assert [(v.kind, v.step) for v in run.history() if v.stage == "base"] == history

    (sample,) = run.sample("a red dot")
    assert np.abs(np.asarray(sample, int) - np.asarray(Image.open(project / "sample.png"))).max() <= 2


def test_it_resumes_to_the_same_losses(project):
    train(project / "cascade.yaml", overrides={"defaults.steps": 12})
    assert_the_same_losses(project)


def test_it_is_forked_and_compared_and_its_report_shows_its_previews_whole(released, tmp_path, visit):
    parent = load(released / "cascade.yaml")
    fork = train(parent.fork(released / "fork").location, overrides={"defaults.steps": 12})
    assert fork.verify().ok
    assert all(own.comparable for score in compare(parent, fork).scores for own in score.values if own)
    page = visit(parent.report(tmp_path / "page.html"))
    assert page.locator(".preview img").count() == 1
    assert page.locator(".preview li").all_inner_texts() == parent.store.preview().prompts
    assert "It saved base up to step 8" in page.locator(".start").first.inner_text()
    shutil.rmtree(released / "run")
    assert_the_same_losses((released / "fork").rename(released / "run").parent)


def test_it_validates_to_the_scores_that_it_stored(released, monkeypatch):
    monkeypatch.setattr("workers.stages.diffusion.CounterNoise", None)
    stored = stored_scores(released / "run", "sr")[8]
    again = {f"{score.name}/{score.data}": score.value for score in load(released / "cascade.yaml").evaluate("sr")}
    losses = {name: value for name, value in stored.items() if "loss" in name}
    assert losses
    assert {name: again[name] for name in losses} == pytest.approx(losses, rel=1e-4)


def test_it_resumes_from_its_prepared_data_when_their_source_is_gone(released):
    train(released / "cascade.yaml", overrides={"defaults.steps": 12, "data.path": "/cascade-fixture/data"})
    assert_the_same_losses(released)
    assert len(list(released.glob("run/data/sets/*"))) == 1


def test_its_files_are_read_again_into_the_same_captions_and_split(released):
    def examples(dataset):
        data = PreparedData(store.prepared, store.prepared.dataset(dataset), WorkerConfig.of(config))
        part, (held_out,) = data.part(0), data.dataset.held_out["base"]["validation"]
        return [part.captions(row) for row in range(part.count)], part.rows(held_out).tolist()

    config, store = load_config(released / "cascade.yaml"), RunStore.at(str(released / "run"))
    captions, held_out = examples(store.latest_start().dataset)
    (released / "data/000.txt").write_bytes("un café\n红".encode())
    (released / "data/001.txt").write_bytes("un café\n“noir”".encode("cp1252"))
    train(config, overrides={"defaults.steps": 9})
    edited = [["un café", "红"], ["un café", "“noir”"]]
    assert examples(store.latest_start().dataset) == ([*edited, *captions[2:]], held_out)


def test_it_keeps_its_own_default_when_that_of_a_later_release_differs(released, monkeypatch):
    monkeypatch.setattr(UNetConfig, "default_lr", lambda *_: 0.05)
    train(released / "cascade.yaml", overrides={"defaults.steps": 12})
    assert_the_same_losses(released)


def test_a_key_that_is_newer_than_the_run_takes_the_value_that_describes_it(released, monkeypatch):
    for path in released.glob("run/starts/*.json"):
        path.write_text(path.read_text().replace('"clip": 1.0,', ""))
    monkeypatch.setitem(stored_defaults.VALUES_BEFORE_A_KEY_EXISTED, "stages.optimizer.clip", 0.5)
    train(released / "cascade.yaml", overrides={"defaults.steps": 10})
    assert [s.optimizer.clip for s in RunStore.at(str(released / "run")).latest_start().config.stages] == [0.5, 0.5]


def test_every_key_that_the_release_did_not_record_has_a_value_for_its_runs():
    def keys(value, prefix=""):
        if isinstance(value, list):
            return {key for item in value for key in keys(item, prefix)}
        items = value.items() if isinstance(value, dict) else ()
        return {key for name, item in items for key in (prefix + name, *keys(item, f"{prefix}{name}."))}

    record = json.loads((FIXTURES / "release-0.1.0/run/starts/0002.json").read_text())
    today = Cascade.model_validate(record["config"]).model_dump(mode="json")
    assert keys(today) == keys(stored_defaults.migrate_start(record)["config"])
