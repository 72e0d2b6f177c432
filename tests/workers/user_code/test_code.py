"""Tests which user code runs, and how it gets to the workers."""

import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import orchestrator
from orchestrator import UsageError, load
from orchestrator.submit.targets import Submission
from schemas.config.code import Plugin
from schemas.config.loading import load_config
from tests import toys
from tests.support import cascade, changed, checksums, files_of, train, write_config
from tests.toys import toy_config
from workers.user_code import code_of, create

MODEL = """
from pathlib import Path
from toy_copy import Line

Path({marker!r}).touch()

class Mine(Line):
    def build(self):
        from sizes.widths import WIDTH
        self.width = WIDTH
        return super().build()
"""


@pytest.fixture
def project(tmp_path):
    """Returns a config file whose model is in `code.py`, a standard module's name, and imports from files beside it."""
    (folder := tmp_path / "my project").joinpath("sizes").mkdir(parents=True)
    shutil.copy(toys.__file__, folder / "toy_copy.py")
    (folder / "code.py").write_text(MODEL.format(marker=str(tmp_path / "ran")))
    (folder / "sizes/widths.py").write_text("from .base import BASE\nWIDTH = BASE + 1\n")
    (folder / "sizes/base.py").write_text("BASE = 2\n")
    (folder / "unrelated.py").write_text("SECRET = 1\n")
    config = toy_config(tmp_path / "run", model="code.py:Mine", dataset="toy_copy:Numbers", steps=4)
    return write_config(folder / "cascade.yaml", config)


def test_code_that_a_store_names_runs_only_if_trusted(project, tmp_path):
    train(project)
    (marker := tmp_path / "ran").unlink()
    # Whoever wrote the store may also have put code into its records.
    start = tmp_path / "run/starts/0001.json"
    planted = json.loads(code_of(load_config(project)).model_dump_json())
    start.write_text(json.dumps(json.loads(start.read_text()) | {"code": planted, "_code": planted}))
    (project.parent / "sizes/base.py").write_text("BASE = 1 + 1\n")  # so that loading it would run it again

    run = load(tmp_path / "run")
    for refused in (run.sample, run.evaluate, lambda: run.model("base")):
        with pytest.raises(UsageError, match=r"names the code .*trust_code=True"):
            refused()
    assert run.status() and run.history() and run.report() and run.verify().ok and run.export(tmp_path / "out")
    assert not marker.exists()
    cascade("sample", tmp_path / "run", "--trust-code", "--out", tmp_path / "samples")
    assert marker.exists()


def test_the_users_config_decides_what_runs_whatever_the_store_names(project, tmp_path):
    train(project)
    (tmp_path / "theirs.py").write_text("raise SystemExit('their code ran')")
    start = tmp_path / "run/starts/0001.json"
    start.write_text(start.read_text().replace(str(project.parent / "code.py"), str(tmp_path / "theirs.py")))
    assert load(project).model("base").last.in_features == 3


def test_submitted_code_runs_where_its_files_are_not(project, tmp_path):
    train(project)
    submission = Submission(load_config(project), project, [], [])
    assert {Path(module.path).name for module in submission.code.modules.values()} == {
        *("code.py", "toy_copy.py", "__init__.py", "widths.py", "base.py")
    }
    (file := tmp_path / "sent.json").write_text(json.dumps(submission.portable_config() | {"store": "elsewhere"}))
    shutil.rmtree(project.parent)
    cascade("train", file)
    assert checksums(tmp_path / "elsewhere") == checksums(tmp_path / "run")
    assert load(tmp_path / "elsewhere", trust_code=True).model("base").last.in_features == 3


def test_an_edit_is_picked_up_by_the_next_start_and_recorded(project, capsys):
    train(project)
    (project.parent / "sizes/base.py").write_text("BASE = 2\nprint('edited')\n")
    orchestrator.train(project, overrides={"defaults.steps": 5})
    said = capsys.readouterr().out
    assert "edited" in said
    assert f"Changed: the code in {project.parent / 'sizes/base.py'}" in said


def test_what_a_script_defines_reaches_a_worker_without_running_the_script(project, tmp_path):
    (script := project.with_name("script.py")).write_text(
        "import pickle, sys\n"
        "from toy_copy import Line, toy_config\n"
        "from schemas.config.loading import load_config\n"
        "from workers.user_code import code_of\n"
        "class Own(Line):\n"
        "    answer = 42\n"
        "open(sys.argv[1], 'wb').write(pickle.dumps(code_of(load_config(toy_config('run', model=Own)))))\n"
    )
    subprocess.run([sys.executable, script, tmp_path / "code"], check=True)
    shutil.rmtree(project.parent)
    code = pickle.loads((tmp_path / "code").read_bytes())
    assert create(code, "stages.base.model", Plugin(target="__main__:Own")).answer == 42


def test_a_file_that_fails_is_named_with_its_line(project):
    (project.parent / "code.py").write_text("\n1 / 0\n")
    with pytest.raises(UsageError, match=r"raised ZeroDivisionError at .*code.py:2"):
        train(project)
    (project.parent / "code.py").write_text("def (:\n")
    with pytest.raises(UsageError, match=r"cannot read .*code.py: .*line 1"):
        train(project)


def test_debugging_tries_every_stage_and_leaves_the_store_alone(config, trained, tmp_path, capsys):
    orchestrator.debug(changed(config, defaults__diffusion={"redraw_share": 1}))
    assert files_of(tmp_path) == {}
    before = files_of(trained["store"])
    orchestrator.debug(trained)
    assert files_of(trained["store"]) == before
    said = capsys.readouterr().out
    assert all(f"{stage}  step {step} " in said for stage in ("base", "sr") for step in (1, 3, 21, 23))
    assert said.count("sampled an image of 16 x 16 px") == 2


def test_debugging_shows_the_whole_traceback(tmp_path):
    config = changed(toy_config(tmp_path / "run"), defaults__model__options={"fails_at": 2})
    done = cascade("train", write_config(tmp_path / "cascade.yaml", config), "--debug", expect=1)
    assert "base  step 1 " in done.stdout
    assert 'toys.py", line' in done.stderr
    assert done.stderr.endswith("ZeroDivisionError: a bug in the model\n")
    assert not (tmp_path / "run").exists()
