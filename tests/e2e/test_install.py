"""The package as users get it, away from the checkout and beside modules that share its names."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import REPOSITORY, borrowing_environment, cascade, changed, checksums, stored_scores, write_config


def run(*command, **options):
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def installed(request, tmp_path, monkeypatch):
    """The bin folder of a new environment with the package in it."""
    monkeypatch.delenv("PYTHONPATH", raising=False)  # `make test-floors` points it at the checkout
    source, environment = tmp_path / "source", tmp_path / "environment"
    for package in ("orchestrator", "workers", "schemas"):
        shutil.copytree(REPOSITORY / package, source / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / name, source)
    if request.param == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", source)
        (requirement,) = (source / "dist").glob("*.whl")
    else:
        for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "x"]):
            run("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *arguments, cwd=source)
        requirement = f"git+{source.as_uri()}"

    borrowing_environment(environment)
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    run(environment / "bin/python", "-m", "pip", "install", *options, requirement, cwd=tmp_path)
    shutil.rmtree(source)
    where = run(environment / "bin/python", "-c", "import workers; print(workers.__file__)", cwd=tmp_path)
    assert where.startswith(str(environment))
    return environment / "bin"


@pytest.mark.skipif(os.name != "posix", reason="needs embedded Ray")
@pytest.mark.parametrize(
    ("installed", "backend"),
    [pytest.param("wheel", "ray", marks=pytest.mark.ray), ("git", "sequential")],
    indirect=["installed"],
)
def test_the_installed_command_trains_beside_the_users_own_modules_to_the_same_weights_without_noise(
    installed, backend, config, trained, data, tmp_path
):
    project = tmp_path / "project"
    project.mkdir()
    for name in ("schemas.py", "workers.py"):
        (project / name).write_text("raise SystemExit('the user\\'s module was imported')")
    config = changed(
        config, defaults__steps_per_job=5, preview={"count": 2, "every": 1}, evaluation=trained["evaluation"]
    )
    write_config(project / "cascade.yaml", config)
    options, store = {"command": installed / "cascade", "cwd": project}, project / "run"

    done = cascade("train", "cascade.yaml", "--backend", backend, "--set", "store=run", **options)
    assert checksums(store) == checksums(trained["store"])
    assert len(list(store.glob("previews/round-*.png"))) == 4
    assert stored_scores(store, "sr")[20] == stored_scores(trained["store"], "sr")[20]
    assert done.stderr == ""
    assert all(line[:2] == "20" and line[19:21] == "  " for line in done.stdout.splitlines())
    cascade("init", data, "--out", "new.yaml", **options)

    api = subprocess.run(
        [installed / "python", "-c", "import orchestrator"], cwd=project, capture_output=True, text=True
    )
    assert "schemas.py hides cascade-trainer's own" in api.stderr
