"""The demo and the example, cut to a few steps. Their full runs are measured in docs/reference/results.md."""

import gzip
import json
import re
import shutil
import subprocess
import sys
import tarfile

import numpy as np
import pytest
import yaml
from PIL import Image

from orchestrator.api.demo import set_up
from schemas.config.loading import load_config
from schemas.config.text import TextConfig
from schemas.errors import UsageError
from tests.support import REPOSITORY, cascade, changed, stored_scores, train, write_config, write_images
from workers.encoders.resolve import resolve_encoder

EXAMPLE = REPOSITORY / "examples/fashion_mnist"
EMOJI = REPOSITORY / "examples/emoji"
LORA = REPOSITORY / "examples/lora"
TUTORIAL = REPOSITORY / "examples/custom_stage"


def script(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, check=True).stdout


def test_the_demo_runs_with_its_t5_from_the_hub(tmp_path):
    file = set_up(tmp_path / "demo")
    config = yaml.safe_load(file.read_text())
    try:
        resolve_encoder(TextConfig(**config["text"]))
    except UsageError:
        pytest.skip("the Hugging Face Hub cannot be reached")
    for stage in config["stages"]:
        stage.update(steps=2, sampling={"steps": 1})
    write_config(file, config | {"evaluation": {"validation_examples": 8}})
    done = cascade("demo", tmp_path / "demo", "--backend", "sequential", cold=True)
    training, held_out = map(int, re.search(r"(\d+) training images, (\d+) held out", done.stdout).groups())
    assert (training + held_out, held_out) == (1024, pytest.approx(0.05 * 1024, abs=20))
    assert "16 distinct captions" in done.stdout
    assert done.stdout.endswith(f"{tmp_path / 'demo/run/report.html'}\n")
    assert done.stderr == ""
    assert Image.open(tmp_path / "demo/samples.png").height > 16 * 64


def test_the_demo_leaves_a_folder_in_use_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert "Give a new or empty one" in cascade("demo", tmp_path, expect=2).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_the_fashion_mnist_example_goes_from_the_publishers_format_to_a_score(tmp_path, encoder):
    images = np.random.default_rng(0).integers(0, 256, (20, 28, 28), dtype=np.uint8)
    for split in ("train", "t10k"):
        (tmp_path / f"{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + images.tobytes()))
        (tmp_path / f"{split}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + bytes(range(10)) * 2))

    script(EXAMPLE / "make_folder.py", "--source", tmp_path, "--out", tmp_path / "data")
    assert np.array_equal(np.asarray(Image.open(tmp_path / "data/00003.png"))[2:30, 2:30], images[3])
    config = load_config(EXAMPLE / "cascade.yaml").model_dump()
    config = changed(
        config,
        store=tmp_path / "run",
        data__path=tmp_path / "data",
        text__encoder=encoder,
        preview=None,
        evaluation=None,
    )
    for stage in config["stages"]:
        stage.update(steps=1, sampling={"steps": 1})
    train(config)
    said = script(EXAMPLE / "score.py", tmp_path / "run", "--source", tmp_path, "-n", 1, "--classifier-steps", 1)
    assert "10 samples: " in said


def test_the_emoji_example_goes_from_the_npm_package_to_the_nearest_images(tmp_path, encoder):
    pictures = tmp_path / "package/img/google/64"
    pictures.mkdir(parents=True)
    for name, colour in {"a": (0, 0, 0, 0), "b": (245, 245, 245, 255), "c": (225, 225, 225, 255)}.items():
        Image.new("RGBA", (64, 64), colour).save(pictures / f"{name}.png")
    tones = {"1F3FF": {"image": "c.png"}, "1F3FB-1F3FF": {"image": "pair.png"}}
    shared = {"has_img_google": True, "category": "People"}
    entries = [
        shared | {"name": "GHOST", "image": "a.png"},
        shared | {"name": "HAND", "image": "b.png", "skin_variations": tones},
        shared | {"name": "UNDRAWN", "image": "none.png", "has_img_google": False},
    ]
    (tmp_path / "package/emoji.json").write_text(json.dumps(entries))
    with tarfile.open(tmp_path / "emoji.tgz", "w:gz") as archive:
        archive.add(tmp_path / "package", "package")

    data = tmp_path / "data"
    script(EMOJI / "make_folder.py", "--source", tmp_path / "emoji.tgz", "--out", data)
    for name, captions in {"train": ["ghost", "hand"], "held_out": ["hand, dark skin"]}.items():
        lines = (data / name / "metadata.jsonl").read_text().splitlines()
        assert [json.loads(line)["text"] for line in lines] == captions
    config = yaml.safe_load((EMOJI / "cascade.yaml").read_text())
    config = changed(
        config, store=tmp_path / "run", data__path=data / "train", text__encoder=encoder, preview=None, evaluation=None
    )
    config["data"]["validation"] = {"held_out": str(data / "held_out")}
    for stage in config["stages"]:
        stage.update(steps=1, batch_size=1, sampling={"steps": 1})
    train(config)
    said = script(EMOJI / "nearest.py", tmp_path / "run", "--data", data, "--out", tmp_path / "sheet.png", "-n", 3)
    assert [line.split("|")[4].strip() for line in said.splitlines()[1:]] == ["10.0", "20.0"]  # transparent is white
    assert Image.open(tmp_path / "sheet.png").size == (13 * 64, 5 * 64)


def test_the_lora_example_is_compared_with_its_base_and_with_stock_diffusers(tmp_path, pipeline):
    config = yaml.safe_load((LORA / "cascade.yaml").read_text())
    config = changed(config, store=tmp_path / "run", data__path=write_images(tmp_path / "data", count=8), preview=None)
    config["stages"][0].update(model={"pretrained": str(pipeline("ddpm"))}, steps=20, optimizer={"warmup_steps": 0})
    (status,) = train(config).status()
    assert [verdict.text.endswith("Train it longer.") for verdict in status.diagnosis] == [True]  # its rate is right
    said = script(LORA / "compare.py", tmp_path / "run", "--out", tmp_path / "sheet.png", "-n", 2)
    assert float(re.search(r"moved a pixel by ([\d.]+)", said)[1]) > 1
    assert int(re.search(r"differs by at most (\d+)", said)[1]) <= 1
    assert Image.open(tmp_path / "sheet.png").size == (32, 32)


def test_the_upscaler_guides_config_trains_and_enlarges_a_photo(tmp_path):
    page = (REPOSITORY / "docs/guides/train-an-upscaler.md").read_text()
    (tmp_path / "upscaler.yaml").write_text(re.search(r"```yaml(.*?)```", page, re.DOTALL)[1])
    write_images(tmp_path / "photos", count=8, captions=False)
    run = train(
        tmp_path / "upscaler.yaml", overrides={"defaults.threads": 1, "stages.upscaler.steps": 2, "preview": None}
    )
    assert run.upscale(Image.new("RGB", (37, 21)), steps=1).size == (74, 42)


def test_the_tutorial_is_short_is_in_the_docs_and_learns_in_both_phases(tmp_path):
    folder = shutil.copytree(TUTORIAL, tmp_path / "tutorial", ignore=shutil.ignore_patterns("data", "runs"))
    page = (REPOSITORY / "docs/guides/your-own-model.md").read_text()
    assert len((folder / "flow.py").read_text().splitlines()) < 60
    assert (folder / "flow.py").read_text().partition("class Flow")[2] in page
    assert (folder / "cascade.yaml").read_text() in page
    subprocess.run([sys.executable, folder / "make_data.py"], check=True)
    short = {"defaults.steps_per_job": 10, "defaults.batch_size": 8, "defaults.threads": 1, "preview.count": 2}
    short |= {"stages.dots.steps": 40, "stages.dots.optimizer.milestones": [30], "stages.rings.steps": 20}
    short |= {"stages.dots.curriculum": [{"where": {"marks": {"max": 1}}}, {"from_step": 10}]}
    run = train(folder / "cascade.yaml", overrides=short | {"evaluation.validation_examples": 64})
    dots, rings = (stored_scores(run.location, stage) for stage in ("dots", "rings"))
    assert all(
        dots[40][f"validation_loss/{name}"] < 0.7 * dots[10][f"validation_loss/{name}"] for name in ("few", "many")
    )
    assert rings[20]["validation_loss/validation"] < rings[10]["validation_loss/validation"]
    assert [(v.stage, v.kind) for v in run.history()][3:5] == [("dots", "train"), ("rings", "import")]
    assert run.sample()[0].size == (16, 16)
