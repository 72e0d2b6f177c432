"""Tests each verdict on a real run with that fault, and which of its weights the default `keep` spares."""

import contextlib
import time

import numpy as np
import pytest
from PIL import Image

from orchestrator import RunError, UsageError, load
from orchestrator.driver import stage_tracker
from orchestrator.status import diagnosis
from tests.support import (
    base_only,
    blob_file,
    cascade,
    changed,
    copied_run,
    numbers_with_weights,
    stored_scores,
    tiny_config,
    train,
    write_images,
)
from tests.toys import Numbers, toy_config

NO_FAULT = "no fault"


def kinds(config):
    return [verdict.kind for verdict in load(config).status()[0].diagnosis]


def advice(config):
    return " ".join(verdict.text for verdict in load(config).status()[0].diagnosis)


def page(config, tmp_path):
    load(config).report(tmp_path / "page.html")
    return (tmp_path / "page.html").read_text()


def learner(store, data):
    settings = {"batch_size": 16, "steps": 80, "steps_per_job": 20, "optimizer": {"lr": 1e-2, "warmup_steps": 2}}
    config = base_only(
        tiny_config(store, data), data__validation=0.3, evaluation={"every": 1, "validation_examples": 32}
    )
    # Which checkpoint is the best depends on the images that are held out.
    return changed(config, data__split_by="path", defaults=config["defaults"] | settings)


@pytest.fixture(scope="module")
def learnt(tmp_path_factory, data):
    config = learner(tmp_path_factory.mktemp("learnt") / "run", data)
    train(config)
    return config


@pytest.fixture
def healthy(learnt, tmp_path):
    """Returns a copy of a run that has learnt for four rounds."""
    return copied_run(learnt, tmp_path / "run")


def test_a_run_that_learns_has_no_fault(healthy, tmp_path):
    assert kinds(healthy) == []
    assert NO_FAULT in page(healthy, tmp_path)


@pytest.mark.parametrize("evaluation", [{"validation_examples": 32}, None])
def test_a_blow_up_fails_the_run_and_can_be_rolled_back(healthy, tmp_path, evaluation):
    config = changed(healthy, evaluation=evaluation, defaults__steps=160)
    ruined = changed(config, defaults__optimizer__lr=0.5)
    for _ in range(2):  # and again when there is nothing left to do
        with pytest.raises(RunError, match=r"Lower `optimizer.lr` .*rollback\(.base., step=80\)"):
            train(ruined)

    assert (load(config).status()[0].state, kinds(config)) == ("failed", ["diverging"])
    assert numbers_with_weights(config["store"]) == [4, 6, 7, 8]
    assert NO_FAULT not in page(config, tmp_path)
    with pytest.warns(UserWarning, match="from after its loss blew up"):
        load(config).sample()
    load(config).export(tmp_path / "best", at="best")
    assert (tmp_path / "best/base.safetensors").read_bytes() == blob_file(config["store"], 4, "ema").read_bytes()

    with pytest.raises(UsageError, match="ruined its latest weights"):
        train(changed(config, store=tmp_path / "next", defaults__init_from=config["store"]))

    load(config).rollback(step=80)
    assert train(changed(config, defaults__steps=100)).status()[0].state == "done"


def test_the_last_healthy_checkpoint_stays_beside_an_earlier_best(healthy):
    """Validation ends at step 80, so that checkpoint stays the best."""
    config = changed(healthy, evaluation=None, defaults__steps=100)
    train(config)
    with pytest.raises(RunError, match="step=100"):
        train(changed(config, defaults__steps=180, defaults__optimizer__lr=0.5))
    assert numbers_with_weights(config["store"]) == [4, 5, 7, 8, 9]


def test_a_stage_that_does_not_recover_gives_up_its_devices(healthy, monkeypatch):
    monkeypatch.setattr(stage_tracker, "_MAX_STEPS_TO_RECOVER", 40)
    with pytest.raises(RunError, match="has not recovered"):
        train(changed(healthy, defaults__steps=100_000, defaults__optimizer__lr=0.5))
    assert load(healthy).status()[0].step <= 160


@pytest.mark.parametrize(("lr", "evaluation"), [(0.1, {"validation_examples": 32}), (0.5, None)])
def test_a_diverged_fine_tuning_fails_and_keeps_the_weights_that_it_began_with(learnt, tmp_path, lr, evaluation):
    config = changed(learnt, store=tmp_path / "run", defaults__init_from=learnt["store"], evaluation=evaluation)
    with pytest.raises(RunError, match=r"rollback\(.base., step=0\)"):
        train(changed(config, defaults__optimizer__lr=lr))
    assert kinds(config) == ["diverging"]
    assert load(config).rollback(step=0)[0].step == 0


def test_a_run_without_held_out_images_says_what_it_cannot_show(learnt, tmp_path):
    config = changed(learnt, store=tmp_path / "run", defaults__init_from=learnt["store"], data__validation=0)
    train(changed(config, defaults__steps=20))
    assert "cannot show overfitting" in page(config, tmp_path)


def test_a_custom_stage_that_blows_up_fails_too(tmp_path):
    config = toy_config(tmp_path / "run", steps=60, steps_per_job=20)
    train(config)
    with pytest.raises(RunError, match="blew up"):
        train(changed(config, defaults__steps=100, defaults__optimizer__lr=100))


@pytest.mark.parametrize(
    ("lr", "word", "never"), [(1, "ower", "raise"), (0.15, "ower", "raise"), (1e-6, "raise", "ower")]
)
def test_a_run_that_its_rate_keeps_from_learning_is_told_which_way_to_go(data, tmp_path, lr, word, never):
    config = changed(learner(tmp_path / "run", data), defaults__optimizer__lr=lr, defaults__steps=40)
    with contextlib.suppress(RunError):
        train(config)
    assert word in advice(config)
    assert never not in advice(config)


def test_a_flat_curve_is_no_success(healthy, tmp_path):
    train(changed(healthy, defaults__steps=200, defaults__optimizer__lr=1e-9))
    assert kinds(healthy) == ["stalled"]
    assert "raise it" in advice(healthy)
    assert NO_FAULT not in page(healthy, tmp_path)


@pytest.mark.parametrize("schedule", ["constant", "cosine"])
def test_only_a_constant_rate_is_advised_to_decay(healthy, monkeypatch, schedule):
    train(changed(healthy, defaults__steps=200, defaults__optimizer__lr=1e-9, defaults__optimizer__schedule=schedule))
    monkeypatch.setattr(diagnosis, "_advice_on_rate", lambda _: None)
    assert "Add data" in advice(healthy)
    assert ("decay" in advice(healthy)) == (schedule == "constant")


def test_a_failed_stage_is_no_success(tmp_path):
    config = toy_config(tmp_path / "run") | {"evaluation": {"validation_examples": 6}}
    with pytest.raises(RunError, match="a bug in the model"):
        train(changed(config, defaults__model__options={"fails_at": 6}))
    assert kinds(config) == ["failed"]
    assert NO_FAULT not in page(config, tmp_path)


def test_an_overfitted_run_is_told_so_and_has_its_best_weights(tmp_path):
    rng = np.random.default_rng(0)
    for folder, count in (("few", 2), ("held", 16)):
        (tmp_path / folder).mkdir()
        for number in range(count):
            colours = Image.fromarray(rng.integers(0, 256, (2, 2, 3), dtype=np.uint8))
            colours.resize((8, 8), Image.Resampling.NEAREST).save(tmp_path / folder / f"{number}.png")
    config = changed(learner(tmp_path / "run", tmp_path / "few"), data__validation=tmp_path / "held")
    train(changed(config, defaults__steps=240, defaults__steps_per_job=30, defaults__model__dims=[16, 16]))

    assert kinds(config) == ["overfitting"]
    losses = {step: scores["validation_loss/validation"] for step, scores in stored_scores(config["store"]).items()}
    best = min(losses, key=losses.get)
    assert best < 180
    assert f"base (step {best})" in cascade("sample", config["store"], "--at=best", "--out", tmp_path / "out").stdout


def test_captions_that_say_nothing_are_detected(encoder, tmp_path):
    folder = write_images(tmp_path / "data", count=48)
    for number in range(48):  # the colour follows the number modulo 3
        (folder / f"{number:03d}.txt").write_text(["a dot", "a square"][number // 3 % 2])
    config = changed(learner(tmp_path / "run", folder), text={"encoder": str(encoder), "max_tokens": 4})
    train(changed(config, evaluation__validation_examples=128))
    assert kinds(config) == ["ignoring_captions"]


def test_an_upsampler_that_has_only_begun_is_no_better_than_bicubic(data, tmp_path):
    config = learner(tmp_path / "run", data)
    config["stages"].append({"name": "sr", "image_size": 16, "crop_size": 8})
    (_, sr) = train(changed(config, evaluation__psnr_images=2), stages=["sr"]).status()
    assert [verdict.kind for verdict in sr.diagnosis] == ["no_better_than_plain"]


def test_a_slow_dataset_is_detected(tmp_path, monkeypatch):
    class Slow(Numbers):
        def __getitem__(self, index):
            time.sleep(0.01)
            return super().__getitem__(index)

    monkeypatch.setattr(diagnosis, "_MIN_SECONDS_WAITED", 0.1)
    config = toy_config(tmp_path / "run", dataset=Slow)
    train(config)
    assert kinds(config) == ["waiting_for_data"]
