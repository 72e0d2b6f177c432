"""The recipes in CONTRIBUTING.md for a new objective and a new backbone, followed in a copy of the source."""

import json
import re
import shutil
import subprocess
import sys

from tests.support import REPOSITORY, changed, stored_scores, write_config

PACKAGES = ("orchestrator", "workers", "schemas")
SCRIPT = """
import json, sys, orchestrator
run = orchestrator.train(sys.argv[1], backend="sequential", quiet=True)
print(json.dumps([run.sample("a red dot")[0].size, [path.name for path in run.export("out")]]))
"""


def test_an_objective_and_a_backbone_take_one_file_and_one_registration_each(config, tmp_path):
    for package in PACKAGES:
        shutil.copytree(REPOSITORY / package, tmp_path / package)
    registry = tmp_path / "schemas/config/models.py"
    blocks = re.findall(r"```python\n# (\S+)\n(.*?)```", (REPOSITORY / "CONTRIBUTING.md").read_text(), re.DOTALL)
    files = {path: code for path, code in blocks if tmp_path / path != registry}
    assert list(files) == ["workers/diffusion/linear.py", "workers/models/conv.py"]
    for path, code in files.items():
        (tmp_path / path).write_text(code)
    text = registry.read_text()
    for code in (code for path, code in blocks if path not in files):
        listed = re.search(r"^(\w.*?) = ", code, re.MULTILINE)[1]
        text, count = re.subn(rf"^{re.escape(listed)} = (\[\n[^]]*\]|.*)\n", code, text, flags=re.MULTILINE)
        assert count == 1
    registry.write_text(text)

    config = changed(config, defaults__model={"kind": "conv", "width": 16}, defaults__diffusion={"objective": "linear"})
    config = changed(config, defaults__steps=60, defaults__steps_per_job=30, defaults__optimizer__lr=1e-2)
    config = changed(config, preview={"count": 2}, evaluation={"validation_examples": 32})
    command = [sys.executable, "-c", SCRIPT, write_config(tmp_path / "cascade.yaml", config)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "Warning: " in done.stderr) == (0, False), done.stderr
    assert json.loads(done.stdout) == [[16, 16], ["base.safetensors", "sr.safetensors"]]
    for stage in ("base", "sr"):
        scores = stored_scores(config["store"], stage)[60]
        assert scores["validation_loss/train"] < scores["untrained_loss/train"] / 2


def test_only_the_registry_asks_for_a_models_kind():
    asks = re.compile(r"model\.kind\s*(==|!=|in |not in )|isinstance\([^)]*(UNetConfig|(Custom|Imagen|Denoising)Model)")
    sources = [path for package in PACKAGES for path in (REPOSITORY / package).rglob("*.py")]
    assert asks.search("isinstance(stage.model, UNetConfig)") and sources
    assert [path.name for path in sources if asks.search(path.read_text())] == []
