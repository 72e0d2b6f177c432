"""Tests early stopping, keeping the best checkpoint, and the options that choose among checkpoints."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from orchestrator import RunError, UsageError, load
from schemas.config.loading import load_config
from schemas.records.checkpoints import VersionId
from schemas.records.scores import Score
from tests.support import base_only, blob_file, cascade, changed, damage, numbers_with_weights, stored_scores, train
from workers.evaluation import validation
from workers.stages.diffusion import DiffusionStage
from workers.store import RunStore
from workers.store.retention import collect_garbage


@pytest.fixture
def scripted(config, monkeypatch):
    """Returns a config of one step a round, whose validation loss is lowest at step 3."""

    def scores(context, *_):
        step = context.weights[context.spec.name].version.step
        return [Score(name="validation_loss", data="validation", value=abs(step - 3) + 1, count=1)]

    monkeypatch.setattr(validation, "scores", scores)
    settings = {"defaults__steps_per_job": 1, "defaults__keep": {"last": 2}, "data__validation": 0.3, "text": None}
    return changed(config, evaluation={"every": 1, "validation_examples": 1, "psnr_images": 0}, **settings)


@given(st.lists(st.one_of(st.none(), st.integers(0, 6)), min_size=1), st.sampled_from(["fid", "psnr"]))
def test_the_newest_score_knows_the_best_and_how_long_ago_it_was(series, name):
    score = None
    for step, value in enumerate(series):
        score = Score(name=name, data="", value=value, count=1).ranked(
            VersionId(number=step, nonce="0"), step, score, 0, higher_is_better=name == "psnr"
        )
    if finite := [value for value in series if value is not None]:
        best = series.index((max if name == "psnr" else min)(finite))
        assert (score.standing.best.number, score.standing.waited) == (best, len(series) - 1 - best)
    else:
        assert score.standing is None


def test_small_gains_add_up_and_another_basis_begins_anew():
    score, waits = None, []
    for value, basis in [(1.0, "a"), (0.94, "a"), (0.88, "a"), (0.87, "a"), (5, "b")]:
        score = Score(name="fid", data="", value=value, count=1, basis=basis).ranked(
            VersionId(number=1, nonce="0"), 0, score, 0.1
        )
        waits.append((score.standing.waited, score.standing.best_value))
    assert waits == [(0, 1.0), (1, 0.94), (0, 0.88), (1, 0.87), (0, 5)]


def test_patience_survives_a_crash_before_a_score_and_more_of_it_trains_on(scripted, tmp_path):
    config = base_only(scripted, defaults__early_stopping={"patience": 4})
    train(changed(config, defaults__steps=5))
    shutil.rmtree(next(Path(config["store"]).glob("stages/base/evals/00000005-*")))
    (status,) = (run := train(config)).status()
    assert (status.step, status.steps, status.state) == (7, 20, "done")
    assert "has not improved for 4 evaluations, and was best at step 3" in status.stopped_early
    assert numbers_with_weights(config["store"]) == [3, 6, 7]
    run.export(tmp_path / "best", at="best", raw=True)
    assert (tmp_path / "best/base.safetensors").read_bytes() == blob_file(config["store"], 3).read_bytes()

    assert train(config).status()[0].step == 7
    assert len(RunStore.at(config["store"]).start_numbers()) == 2
    assert train(changed(config, defaults__early_stopping__patience=6)).status()[0].step == 9
    run.rollback("base", step=3)
    assert train(config).status()[0].step == 7


def test_one_stage_can_stop_the_run_and_a_resumed_run_catches_up_with_it(scripted):
    config = changed(
        scripted, stages__base__early_stopping={"patience": 1, "stops": "run"}, stages__sr__steps_per_job=2
    )
    assert [(s.step, s.state) for s in train(config, stages=["base"]).status()] == [(4, "done"), (0, "waiting")]
    assert [(s.step, s.state) for s in train(config).status()] == [(4, "done"), (8, "done")]


def test_checkpoints_that_wait_for_a_score_keep_their_weights(scripted):
    config = base_only(scripted, defaults__steps=6, defaults__keep={"last": "all"}, evaluation__every=2)
    train(config)
    for number in (2, 4, 6):
        shutil.rmtree(next(Path(config["store"]).glob(f"stages/base/evals/{number:08d}-*")))
    collect_garbage(RunStore.at(config["store"]).stage("base"), load_config(scripted).stages[0].keep)
    best = RunStore.at(config["store"]).stage("base").latest().best.version.number  # by training loss, without scores
    assert numbers_with_weights(config["store"]) == sorted({best, 4, 5, 6})
    train(config)
    assert list(stored_scores(config["store"])) == [4, 6]


def test_an_average_is_the_mean_of_the_last_checkpoints(evaluated, tmp_path):
    load(evaluated).export(tmp_path, average=3)
    versions = [load_file(blob_file(evaluated["store"], number, "ema")) for number in (1, 2, 3)]
    expected = {name: sum(version[name] for version in versions) / 3 for name in versions[0]}
    torch.testing.assert_close(load_file(tmp_path / "base.safetensors"), expected)


def test_each_stage_samples_from_its_own_choice(evaluated, tmp_path):
    said = cascade("sample", evaluated["store"], "a dot", "--at=10", "--at=sr=20", "--raw", "--out", tmp_path).stdout
    assert "base (step 10) -> sr (step 20)" in said
    assert json.loads((tmp_path / "metadata.jsonl").read_text())["step"] == 20
    run = load(evaluated)
    ways = ({}, {"raw": True}, {"at": {"base": 10}}, {"average": 2})
    assert len({run.sample("a dot", **way)[0].tobytes() for way in ways}) == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"at": 15}, r"no weights for step 15. It has them for checkpoint 1 \(step 10\)"),
        ({"at": "bets"}, "Write latest, best"),
        ({"at": "best:fdi"}, "there is no metric 'fdi'"),
        ({"at": "best:psnr"}, "'base' has no checkpoint with a score for psnr"),
        ({"at": {"bas": 10}}, "Did you mean 'base'"),
        ({"average": 4}, "has the weights of 3 such checkpoints"),
        ({"average": 0}, "should be 1 or more"),
    ],
)
def test_a_bad_choice_is_explained_and_writes_nothing(evaluated, tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        load(evaluated).export(tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"defaults__keep": {"best": "validation_los"}}, "Did you mean 'validation_loss'"),
        ({"defaults__keep": {"best": "fid"}}, "Add fid to `evaluation.metrics`"),
        ({"defaults__early_stopping": {}, "evaluation": None}, "not measured with `evaluation: null`"),
        ({"defaults__early_stopping": {"metric": "psnr"}}, "stages.base.early_stopping.metric: psnr is for upsamplers"),
        ({"defaults__early_stopping": {}, "data__validation": 0}, "needs held-out examples"),
        ({"defaults__keep": {"best": "validation_loss/birds"}}, "is not measured on 'birds'"),
        ({"evaluation": {"metrics": "fid", "reference": "birds"}}, "has no set 'birds'"),
    ],
)
def test_a_metric_that_would_never_come_is_refused(scripted, overrides, message):
    with pytest.raises(UsageError, match=message):
        train(changed(scripted, **overrides))


def test_a_checkpoint_that_gives_no_numbers_leaves_the_best_in_place(config, monkeypatch):
    losses = DiffusionStage.denoising_errors
    evaluation = {"validation_examples": 4, "psnr_images": 1}
    config = changed(config, defaults__steps_per_job=1, data__validation=0.3, evaluation=evaluation)
    config = changed(config, stages__sr__keep={"last": 2, "best": "psnr"})
    train(changed(config, defaults__steps=1), stages=["sr"])
    monkeypatch.setattr(DiffusionStage, "denoising_errors", lambda *a: (losses(*a)[0] * torch.nan, losses(*a)[1]))
    with pytest.raises(RunError, match="its validation loss is not finite"):
        train(changed(config, defaults__steps=4), stages=["sr"])
    assert numbers_with_weights(config["store"], "sr") == [1, 3, 4]
    assert [verdict.kind for verdict in load(config).status()[1].diagnosis] == ["diverging"]


def test_an_evaluation_that_no_start_finishes_is_given_up(scripted, capsys):
    config = base_only(scripted, defaults__steps=1)
    train(config)
    stage = RunStore.at(config["store"]).stage("base")
    next(Path(config["store"]).glob("stages/base/evals/*/validation.json")).unlink()
    for start in (8, 9):
        stage.record_attempt(stage.latest().id, "validation", start)
    train(config)
    assert "3 starts have not finished it" in capsys.readouterr().err
    train(config)
    assert len(RunStore.at(config["store"]).start_numbers()) == 2


def test_damage_to_the_last_checkpoint_of_a_stopped_stage_is_repaired(scripted):
    config = base_only(scripted, defaults__early_stopping={"patience": 1})
    train(config)
    damage(blob_file(config["store"], 4))
    run = train(config)
    assert [(version.number, version.step) for version in run.history()][-1] == (5, 4)


def test_the_best_of_a_stage_without_validation_says_how_it_was_chosen(config):
    run = train(base_only(config, defaults__steps=2))
    with pytest.warns(UserWarning, match="'base' has no validation scores, so .* by training loss"):
        run.model("base", at="best")
