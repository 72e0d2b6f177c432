import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

from orchestrator import UsageError, load
from tests.support import base_only, cascade, changed, checksums, files_of, stored_scores, train, write_images
from workers.evaluation.validation import psnr
from workers.stages.diffusion import DiffusionStage


def values(scores):
    return {f"{score.name}/{score.data}": score.value for score in scores}


def test_each_kind_of_score_comes_at_its_own_interval_and_with_the_last_round(evaluated):
    base, sr = (stored_scores(evaluated["store"], stage) for stage in ("base", "sr"))
    assert [(step, "fid/train" in scores) for step, scores in base.items()] == [(10, False), (20, True), (30, True)]
    added = {"psnr/held", "psnr_averaged/held", "psnr_plain/held", "cascade_fid/train", "cascade_kid/train"}
    assert sr[30].keys() - base[30].keys() == added
    assert base[30]["validation_loss/held"] < base[10]["validation_loss/held"] < base[10]["untrained_loss/held"]
    bands = [value for name, value in base[30].items() if name.startswith("loss_at_")]
    assert (len(bands), sum(bands) / 5) == (5, pytest.approx(base[30]["validation_loss/held"]))
    assert sr[10]["psnr_plain/held"] == sr[30]["psnr_plain/held"]
    assert len(list(Path(evaluated["store"]).glob("data/features/*"))) == 2


def test_a_score_carries_its_network_and_counts(evaluated, network):
    (fid,) = [score for score in load(evaluated).status()[0].scores if score.name == "fid"]
    assert (fid.network, fid.count, fid.reference_count, fid.step) == (str(network), 6, 24, 30)
    assert f"6 samples against 24 of train, {network}" in cascade("status", evaluated["store"]).stdout


def test_measuring_changes_no_weight(evaluated, tmp_path):
    plain = changed(evaluated, store=tmp_path, evaluation=None, preview=None, defaults__steps_per_job=30)
    train(plain)
    assert checksums(tmp_path) == checksums(evaluated["store"])


def test_eval_gives_the_scores_of_training_and_writes_nothing(evaluated):
    before = files_of(evaluated["store"])
    again = values(load(evaluated["store"]).evaluate("sr"))
    assert again == pytest.approx(stored_scores(evaluated["store"], "sr")[30], rel=1e-3, abs=1e-6)
    earlier = values(load(evaluated).evaluate("base", at=10, metrics=[]))
    assert earlier == pytest.approx(stored_scores(evaluated["store"])[10], rel=1e-3, abs=1e-6)
    assert files_of(evaluated["store"]) == before


def test_the_command_sweeps_guidance_and_noise_levels(evaluated):
    sweep = ["--guidance=1", "--guidance=9", "--noise-level=0", "--noise-level=300"]
    scores = json.loads(cascade("eval", evaluated["store"], *sweep, "--metric=fid", "--json").stdout)["scores"]

    def swept(stage, name):
        return {tuple(s["sampling"].values()): s["value"] for s in scores if (s["stage"], s["name"]) == (stage, name)}

    assert list(swept("base", "validation_loss")) == [()]
    assert list(swept("base", "fid")) == [(1,), (9,)]
    for name in ("psnr", "cascade_fid"):
        assert list(swept("sr", name)) == [(1, 0), (1, 300), (9, 0), (9, 300)]
        assert len(set(swept("sr", name).values())) == 4


def test_a_test_set_is_the_datas_own_split_or_any_path(config, tmp_path):
    write_images(tmp_path / "set/train")
    write_images(tmp_path / "set/test", count=5, size=24)
    run = train(changed(config, data__path=tmp_path / "set", defaults__steps=2, evaluation={"validation_examples": 8}))
    own, named, trained_on = (
        run.evaluate("sr", **way) for way in ({"on": "test"}, {"data": tmp_path / "set/test"}, {})
    )
    assert [(score.data, score.count) for score in own if score.name == "psnr"] == [("test", 5)]
    assert [score.value for score in own] == [score.value for score in named] != [score.value for score in trained_on]
    assert run.verify().ok


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on": "hold"}, "Did you mean 'held'"),
        ({"on": "test"}, "has no usable test split"),
        ({"on": "held", "data": "x"}, "either `on` or `data`"),
        ({"metrics": ["fdi"]}, "metrics: Input should be 'fid', 'kid' or"),
        ({"samples": 1}, "samples: Input should be greater"),
        ({"metrics": [], "samples": 9}, 'Add `metrics="fid"`'),
        ({"noise_levels": [301]}, "from 0 to 300"),
        ({"stages": "base", "noise_levels": 5}, "is for upsamplers"),
        ({"stages": "base", "metrics": [], "guidance": [1, 2]}, "would change no score"),
        ({"guidance": math.nan}, "should be 0 or more"),
    ],
)
def test_bad_requests_are_explained(evaluated, tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        load(shutil.copytree(evaluated["store"], tmp_path / "run")).evaluate(**options)


def test_a_failed_metric_stops_nothing_and_is_made_up_for(config, network, tmp_path, capsys):
    (tmp_path / "network").mkdir()
    evaluation = {"metrics": ["fid"], "samples": 2, "validation_examples": 4, "network": str(tmp_path / "network")}
    config = base_only(config, defaults__steps=4, defaults__steps_per_job=1, evaluation=evaluation)
    assert train(changed(config, defaults__early_stopping={"metric": "fid"})).status()[0].state == "done"
    assert "The scoring of samples of 'base' at step 1 failed, and training goes on" in capsys.readouterr().err
    shutil.copytree(network, tmp_path / "network", dirs_exist_ok=True)
    train(config)
    assert [
        len({"validation_loss/train", "fid/train"} & s.keys()) for s in stored_scores(config["store"]).values()
    ] == [1, 1, 2, 2]


def test_shuffled_captions_cost_a_model_that_reads_them_and_no_other(trained, monkeypatch):
    def gap(losses):
        monkeypatch.setattr(DiffusionStage, "denoising_errors", lambda _, __, batch, ___: (losses(batch),) * 2)
        return values(load(trained).evaluate("base"))["caption_gap/train"]

    first_seen = {}

    def reading(batch):
        pairs = zip(batch.positions, batch.text, strict=True)
        return torch.tensor([1.0 if torch.equal(first_seen.setdefault(p, text), text) else 1.5 for p, text in pairs])

    assert (gap(reading), gap(lambda batch: batch.pixels.float().mean(dim=(1, 2, 3)))) == (0.5, 0)


def test_psnr_is_for_a_range_of_one():
    assert psnr(torch.full((1, 3, 4, 4), 0.2), torch.zeros(1, 3, 4, 4)) == pytest.approx([20])


def test_an_upsampler_is_previewed_on_real_images_before_its_base_is_trained(config):
    train(changed(config, defaults__steps=1, preview={"real_images": 3}), stages=["sr"])
    picture = Image.open(Path(config["store"], "previews/latest.png"))
    assert 3 * 64 < picture.height < 4 * 64 < picture.width


@pytest.mark.gpu
def test_evaluation_on_a_gpu_changes_no_weight(evaluated, tmp_path):
    on_gpu = changed(evaluated, device="cuda", deterministic=True)
    train(changed(on_gpu, store=tmp_path / "measured"))
    train(changed(on_gpu, store=tmp_path / "plain", evaluation=None, preview=None))
    assert checksums(tmp_path / "measured") == checksums(tmp_path / "plain")
    assert all(map(math.isfinite, stored_scores(tmp_path / "measured", "sr")[30].values()))
