"""Exports in stock diffusers, in a process that cannot import this package."""

import contextlib
import json
import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from PIL import Image

from orchestrator import UsageError, load
from orchestrator.api.models import StoredModels
from orchestrator.api.sample import SampleOptions, draw_samples
from orchestrator.api.sample_folder import save_samples
from tests.support import base_only, borrowing_environment, changed, tensors, train
from workers.store import RunStore

PROMPT = " A Red dot"

# Runs each model card's own code, with a prompt and our noise put in.
SCRIPT = """
import importlib.util, json, os, sys
assert importlib.util.find_spec("workers") is None
for folder, code in json.load(sys.stdin).items():
    os.chdir(folder)
    exec(code + "torch.save(images, 'images.pt')", {})
"""


def card_code(folder, stage, seeds):
    (code,) = re.findall(r"```python(.*?)```", (folder / stage / "README.md").read_text(), re.DOTALL)
    for seed in seeds:
        code = code.replace("generator=generator,", f"generator=torch.Generator().manual_seed({seed}),", 1)
    return code.replace('"your prompt"', repr(PROMPT))


def test_the_stock_pipelines_give_our_images(evaluated, trained, config, tmp_path):
    grey = changed(config, text=None, data__channels=1, defaults__steps=4, defaults__optimizer__lr=0.02)
    train(changed(grey, stages__base__sampling={"sampler": "ddpm"}, stages__sr__sampling={"sampler": "dpm++sde"}))
    codes, ours = {}, {}
    for name, store in (("plain", evaluated["store"]), ("short", trained["store"]), ("grey", config["store"])):
        with (
            pytest.warns(UserWarning, match="trained on 6, so give them `prompt_embeds`")
            if name == "short"
            else contextlib.nullcontext()
        ):
            assert load(store).export(tmp_path / name, format="diffusers") == [
                tmp_path / name / s for s in ("base", "sr")
            ]
        samples = draw_samples(StoredModels(RunStore.at(store)), [PROMPT] * (name != "grey"), SampleOptions())
        (ours[name],) = samples.batches
        save_samples(replace(samples, batches=[ours[name]]), tmp_path / name / "ours")
        seeds = json.loads((tmp_path / name / "ours/metadata.jsonl").read_text())["noise_seeds"]
        codes[str(tmp_path / name)] = card_code(tmp_path / name, "sr", seeds.values())
    assert "prompt_embeds" not in codes[str(tmp_path / "plain")]

    python = borrowing_environment(tmp_path / "environment") / "python"
    done = subprocess.run([python, "-I", "-c", SCRIPT], input=json.dumps(codes), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for name, samples in ours.items():
        error = (torch.load(tmp_path / name / "images.pt") - samples["sr"].images).abs().max()
        print(f"{name}: the largest difference is {error:.1e}", file=sys.stderr)
        assert error < 1e-4
        assert Image.open(tmp_path / name / "sample.png").size == (16, 16)
    (another,) = load(evaluated).sample("a blue square")
    assert another.tobytes() != ours["plain"]["sr"].pictures()[0].tobytes()


@pytest.mark.filterwarnings("ignore:The stock pipelines")
def test_init_from_takes_an_export_back(trained, config, tmp_path):
    load(trained).export(tmp_path / "out", format="diffusers")
    config = changed(
        config, defaults__steps=1, defaults__keep={"last": "all"}, stages__base__init_from=tmp_path / "out"
    )
    run = train(changed(config, stages__sr__init_from=tmp_path / "out/sr"))
    run.rollback(step=0)
    for stage in ("base", "sr"):
        torch.testing.assert_close(
            tensors(run.location, stage), tensors(trained["store"], stage, "ema"), rtol=0, atol=0
        )
    with pytest.raises(UsageError, match=r"has block_out_channels \[8, 16\], and this stage's has \[16, 16\]"):
        train(base_only(config, store=tmp_path / "wider", defaults__model__dims=[16, 16]))


@pytest.mark.filterwarnings("ignore:The stock pipelines")
def test_an_export_replaces_an_earlier_one_and_nothing_else(trained, tmp_path):
    run = load(trained)
    run.export(tmp_path, format="diffusers")
    (tmp_path / "sr/notes.txt").write_text("mine")
    run.export(tmp_path, format="diffusers", at=10)
    assert "| `sr` | 16 px | 10 | EMA |" in (tmp_path / "sr/README.md").read_text()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["base", "sr"]
    (tmp_path / "sr/.cascade-export.json").unlink()
    with pytest.raises(UsageError, match="is not an earlier export"):
        run.export(tmp_path, format="diffusers")
    assert (tmp_path / "sr/notes.txt").read_text() == "mine"


@pytest.mark.filterwarnings("ignore:The stock pipelines")
def test_the_card_of_a_run_that_keeps_the_case_of_its_captions_keeps_that_of_the_prompt(config, tmp_path):
    train(base_only(config, defaults__steps=1, text__lowercase=False)).export(tmp_path / "out", format="diffusers")
    assert "tokenizer([prompt.strip()," in card_code(tmp_path / "out", "base", [])
