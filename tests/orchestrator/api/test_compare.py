import base64
import io
import json
import re
import shlex

import pytest
from PIL import Image

from orchestrator import UsageError, compare, load
from tests.support import (
    REPOSITORY,
    base_only,
    cascade,
    changed,
    files_of,
    tiny_config,
    train,
    write_config,
    write_images,
)


@pytest.fixture(scope="module")
def runs(tmp_path_factory, data, encoder, network):
    """A run, and others that each differ from it in one way."""
    folder = tmp_path_factory.mktemp("sweep")
    config = base_only(
        tiny_config(folder, data, encoder),
        defaults__steps=4,
        data__validation=0.3,
        preview={"count": 2, "prompts": ["a red dot"]},
        evaluation={"validation_examples": 8, "metrics": ["kid"], "samples": 4, "network": str(network)},
    )
    changes = {
        "usual": {},
        "rate": {"defaults__optimizer__lr": 0.01},
        "seed": {"seed": 1, "preview__prompts": ["a blue square"]},
        "flow": {"defaults__diffusion": {"objective": "flow"}},
        "data": {"data__path": write_images(folder / "other-images", seed=5)},
    }
    return {name: train(changed(config, store=folder / name, **own)).location for name, own in changes.items()}


def marked(comparison):
    return {score.name for score in comparison.scores if not score.values[-1].comparable}


def test_it_prints_the_keys_that_differ_and_the_scores_and_writes_to_no_run(runs):
    before = files_of(runs["rate"])
    printed = cascade("compare", runs["usual"], runs["rate"]).stdout
    assert re.match(r"key +usual +rate *\nstages.base.optimizer.lr +0.001 +0.01 *\n\n", printed)
    losses = [load(runs[name]).status()[0].scores[0].value for name in ("usual", "rate")]
    assert re.search(rf"validation_loss +{losses[0]:.4g} +{losses[1]:.4g}", printed)
    assert "*" not in printed

    result = json.loads(cascade("compare", runs["usual"], runs["rate"], "--json").stdout)
    assert result["keys"] == {"stages.base.optimizer.lr": [0.001, 0.01]}
    (score,) = (score for score in result["scores"] if score["name"] == "validation_loss")
    assert [each["value"] for each in score["values"]] == losses
    assert files_of(runs["rate"]) == before


@pytest.mark.parametrize(
    ("other", "scores", "cause"),
    [
        ("seed", set(), ""),
        ("flow", {"loss", "validation_loss", "caption_gap"}, "diffusion.objective"),
        ("data", {"loss", "validation_loss", "caption_gap", "kid"}, "the examples"),
    ],
)
def test_scores_are_marked_if_they_measure_something_else(runs, other, scores, cause):
    comparison = compare([runs["usual"], runs["rate"], runs[other]])
    assert marked(comparison) == scores
    assert cause in " ".join(comparison.notes())
    assert all(own.comparable for score in comparison.scores for own in score.values[:2])


def test_the_page_has_the_same_prompts_and_seed_from_a_run_that_previewed_others(runs, tmp_path, visit):
    done = cascade("compare", runs["usual"], runs["rate"], runs["seed"], "--json", "--out", tmp_path / "page.html")
    assert json.loads(done.stdout) and done.stderr.startswith("Sampling seed,") and done.stderr.count("Sampling") == 1
    page = visit(tmp_path / "page.html")
    assert page.locator("#samples figcaption").all_inner_texts() == ["a red dot"]
    for panel, name in zip(page.locator("#samples .panel").all(), ("usual", "rate", "seed"), strict=True):
        assert panel.inner_text().strip() == f"{name}: base, 8 px, step 4"
        urls = [image.get_attribute("src").partition(",")[2] for image in panel.locator("img").all()]
        shown = [Image.open(io.BytesIO(base64.b64decode(url))).tobytes() for url in urls]
        assert shown == [image.tobytes() for image in load(runs[name]).sample("a red dot", n=2, seed=0)]


def test_runs_with_other_stages_and_the_same_name_are_told_apart(runs, trained, evaluated):
    comparison = compare(trained, evaluated, runs["usual"])
    assert len({run.name for run in comparison.runs}) == 3
    assert comparison.keys["stages"] == [["base", "sr"], ["base", "sr"], ["base"]]
    assert "stages.sr.crop_size" not in comparison.keys
    assert {score.values[2] for score in comparison.scores if score.stage == "sr"} == {None}
    assert "Curves of sr" in comparison.page()


def test_bad_requests_are_refused(runs, tmp_path):
    with pytest.raises(UsageError, match="at least two"):
        compare(runs["usual"])
    with pytest.raises(UsageError, match="given twice"):
        compare(runs["usual"], runs["usual"])
    comparison, page = compare(runs["usual"], runs["rate"]), tmp_path / "page.html"
    comparison.save(page)
    comparison.save(page)
    load(runs["usual"]).report(page, force=True)
    with pytest.raises(UsageError, match="add `force=True`"):
        comparison.save(page)


def test_the_guides_sweep_and_its_final_decay_run_as_written(data, tmp_path):
    write_config(tmp_path / "cascade.yaml", base_only(tiny_config("unused", data), defaults__steps=4))
    guide = (REPOSITORY / "docs/guides/fork-and-compare.md").read_text()
    rates, training, comparing = re.search(r"for lr in (.*); do\n +cascade (.*)\ndone\ncascade (.*)", guide).groups()
    for rate in rates.split():
        cascade(*shlex.split(training.replace("$lr", rate)), cwd=tmp_path)
    stores = sorted(str(path) for path in tmp_path.glob("runs/lr-*"))
    printed = cascade(*shlex.split(comparing.replace("runs/lr-*", shlex.join(stores))), cwd=tmp_path).stdout
    assert re.search(r"optimizer.lr +0.01 +0.001 +0.003", printed)
    assert (tmp_path / "sweep.html").is_file()

    decay = re.search(r"cascade fork runs/birds --to runs/birds-final.*?(?=```)", guide, re.DOTALL)[0]
    for line in decay.replace("\\\n", "").replace("44000", "8").replace("40000", "4").splitlines():
        cascade(*shlex.split(line.replace("runs/birds ", "runs/lr-1e-2 "))[1:], cwd=tmp_path)
    rows = next(tmp_path.glob("runs/birds-final/metrics/base/steps-*")).read_text().splitlines()
    assert [json.loads(row)["lr"] for row in rows[3:]] == pytest.approx([0.01, 0.01, 0.00854, 0.005, 0.00146], abs=1e-5)
