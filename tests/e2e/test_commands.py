import json
import os
import subprocess
import sys

import pytest
import torch
from PIL import Image

from schemas.config.loading import load_config
from tests.support import COMMAND, cascade, changed, history, write_config, write_images

OFFLINE = {"HF_HUB_OFFLINE": "1"}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"defaults__bach_size": 4}, "defaults.bach_size: unknown key. Did you mean 'batch_size'?"),
        ({"data__path": "absent"}, "absent does not exist"),
        ({"stages__base__image_size": 7}, "stages.base.image_size: 7 is not a multiple of 2"),
        ({"stages__base__image_size": 16}, "stages.sr.image_size: 16 is not larger"),
        ({"text__encoder": "google-t5/t5-smal"}, "text.encoder: 'google-t5/t5-smal' is not a folder"),
        ({"store": "nosuch://run"}, "store: cannot open a nosuch:// URL"),
        pytest.param(
            {"device": "cuda"},
            "device: 'cuda' was asked for",
            marks=[pytest.mark.ray, pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has CUDA")],
        ),
    ],
)
def test_a_bad_config_gives_exit_2_and_one_line_before_anything_is_written(config, tmp_path, overrides, message):
    file = write_config(tmp_path / "cascade.yaml", changed(config, **overrides))
    done = cascade("train", file, "--backend", "ray", expect=2, env=OFFLINE)
    (line,) = done.stderr.splitlines()
    assert message in line
    assert done.stdout == ""
    assert list(tmp_path.iterdir()) == [file]


@pytest.mark.parametrize(
    ("arguments", "env", "message"),
    [
        (["--stage", "bse"], {}, "Did you mean 'base'?"),
        pytest.param(["--address", "127.0.0.1:9"], {}, "No Ray answers at 127.0.0.1:9", marks=pytest.mark.ray),
        ([], {"WORLD_SIZE": "2", "RANK": "0"}, "set each stage's `devices`"),
    ],
)
def test_bad_usage_gives_exit_2(config, tmp_path, arguments, env, message):
    file = write_config(tmp_path / "cascade.yaml", config)
    assert message in cascade("train", file, *arguments, env=env, expect=2).stderr


def imported_by(*arguments):
    lines = cascade(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr.splitlines()
    return {line.rpartition("|")[2].strip() for line in lines}


def test_status_needs_no_torch_and_sequential_training_no_ray(trained, config, tmp_path):
    assert {"fsspec", "torch"} & imported_by("status", trained["store"]) == {"fsspec"}
    file = write_config(tmp_path / "cascade.yaml", changed(config, defaults__steps=1))
    assert {"ray", "torch"} & imported_by("train", file) == {"torch"}


def test_status_and_history(trained):
    status = json.loads(cascade("status", trained["store"], "--json").stdout)
    assert status["format"] == 1
    assert [[stage[key] for key in ("name", "step", "steps", "state")] for stage in status["stages"]] == [
        ["base", 20, 20, "done"],
        ["sr", 20, 20, "done"],
    ]
    last = history(trained["store"])[-1]
    assert [last[key] for key in ("stage", "version", "from_step", "step")] == ["sr", 2, 10, 20]
    assert 0 < last["train_seconds"] < last["finished"] - last["started"]
    assert set(last["workers"][0]) == {"host", "pid", "gpu_ids"}
    assert cascade("status", trained["store"]).stdout.splitlines()[1].split()[:4] == ["base", "done", "20", "20"]
    assert len(cascade("history", trained["store"]).stdout.splitlines()) == 1 + 4


def test_sample_adds_to_its_folder_and_keeps_prompts_as_text(trained, tmp_path):
    hostile = '../[bold]"\x1b[2J é'
    out, grid = tmp_path / "out", tmp_path / "grid.png"
    cascade("sample", trained["store"], "a red dot", hostile, "-n", 2, "--out", out, "--grid", grid)
    cascade("sample", trained["store"], "a red dot", "--to", "base", "--out", out)
    rows = [json.loads(line) for line in (out / "metadata.jsonl").read_text().splitlines()]
    assert [row["text"] for row in rows] == ["a red dot", "a red dot", hostile, hostile, "a red dot"]
    assert [row["file_name"] for row in rows] == sorted(path.name for path in out.glob("*.png"))
    assert [Image.open(out / row["file_name"]).width for row in rows] == [16, 16, 16, 16, 8]
    assert Image.open(grid).width > 4 * 64


def test_export(trained, tmp_path):
    cascade("export", trained["store"], "--out", tmp_path, "--format", "safetensors")
    assert sorted(path.name for path in tmp_path.glob("*.safetensors")) == ["base.safetensors", "sr.safetensors"]
    assert "is a file" in cascade("export", trained["store"], "--out", tmp_path / "sr.json", expect=2).stderr


def test_messages_show_users_text_as_text(tmp_path):
    error = cascade("status", tmp_path / "[red]\x1b[2J:smile:", expect=2).stderr
    assert "[red]\\x1b[2J:smile:" in error


def test_init_writes_a_config_that_trains_and_never_overwrites_one(tmp_path):
    folder = write_images(tmp_path / 'my "photos": #1 é', size=32, captions=False)
    cascade("init", folder.name, cwd=tmp_path)
    config = load_config(tmp_path / "cascade.yaml")
    assert (config.data.path, config.text, config.stages[-1].image_size) == (str(folder), None, 32)
    short = [f"--set={key}" for key in ("stages.base.steps=1", "stages.sr.steps=1", "preview=null")]
    assert "Done" in cascade("train", tmp_path / "cascade.yaml", *short).stdout
    assert "exists" in cascade("init", folder, cwd=tmp_path, expect=2).stderr


def test_init_takes_captions_from_class_folders(tmp_path):
    for name in ("cat", "dog"):
        (tmp_path / "pets" / name).mkdir(parents=True)
        Image.new("L", (16, 16)).save(tmp_path / "pets" / name / "1.png")
    cascade("init", tmp_path / "pets", "--out", tmp_path / "configs/pets.yaml")
    data = load_config(tmp_path / "configs/pets.yaml").data
    assert (data.path, data.captions, data.channels) == (str(tmp_path / "pets"), "folders", 1)


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_live_table(config, tmp_path):
    file = write_config(tmp_path / "cascade.yaml", changed(config, text=None))
    script = "import pty, sys; sys.exit(pty.spawn(sys.argv[1:]))"
    shown = subprocess.run(
        [sys.executable, "-c", script, COMMAND, "train", file],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        env=os.environ | {"TERM": "xterm", "COLUMNS": "100"},
        check=True,
    ).stdout
    assert all(part in shown for part in ("\x1b[2K", "step 20/20", "loss", "images/s", "Done"))
    assert "saved checkpoint" not in shown
