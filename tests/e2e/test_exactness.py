"""The same weights, bit for bit, however a run got to them."""

import json
import os
import signal
import subprocess

import pytest

from tests.support import (
    COMMAND,
    base_only,
    cascade,
    changed,
    checksums,
    files_of,
    history,
    train,
    versions_of,
    wait_until,
    write_config,
)

ENDLESS = ("--set", "defaults.steps=100000")


@pytest.fixture
def config_file(config, tmp_path):
    return write_config(tmp_path / "cascade.yaml", changed(config, defaults__steps_per_job=5))


def states(run):
    return [stage["state"] for stage in json.loads(cascade("status", run, "--json").stdout)["stages"]]


def test_jobs_of_5_steps_and_of_20_agree_and_a_finished_run_does_nothing(config_file, tmp_path):
    cascade("train", config_file)
    cascade("train", config_file, "--set", "store=long", "--set", "defaults.steps_per_job=20")
    assert [len(history(tmp_path / name)) for name in ("run", "long")] == [8, 2]
    assert checksums(tmp_path / "run") == checksums(tmp_path / "long")

    before = files_of(tmp_path / "run")
    for backend in ("sequential", "ray"):
        assert "Nothing to do" in cascade("train", config_file, "--backend", backend).stdout
    assert files_of(tmp_path / "run") == before


def test_killed_and_stopped_runs_end_as_an_undisturbed_one(config, config_file, launch, tmp_path):
    store = tmp_path / "run"

    def interrupt(number, when):
        process = launch("train", config_file, *ENDLESS)
        wait_until(when, process)
        assert set(states(store)) <= {"running", "waiting"}
        os.killpg(process.pid, number)
        code = process.wait(120)
        assert states(store) == ["stopped", "stopped"]
        return code

    assert interrupt(signal.SIGKILL, lambda: versions_of(store, "sr")) == -signal.SIGKILL
    published = len(versions_of(store, "sr"))
    assert interrupt(signal.SIGINT, lambda: len(versions_of(store, "sr")) > published) == 75

    steps = versions_of(store, "base")[0].step + 7
    cascade("train", config_file, "--set", f"defaults.steps={steps}")
    train(changed(config, store=tmp_path / "undisturbed", defaults__steps=steps))
    assert checksums(store) == checksums(tmp_path / "undisturbed")


def test_sigterm_saves_the_step_that_a_job_has_reached(config_file, launch, tmp_path):
    process = launch("train", config_file, *ENDLESS, "--set", "defaults.steps_per_job=100000")
    wait_until(lambda: (tmp_path / "run/starts").exists() and states(tmp_path / "run")[0] == "running", process)
    process.terminate()
    assert process.wait(120) == 75
    (version,) = history(tmp_path / "run")
    assert 0 < version["step"] < 100000
    assert f"Stopped, with base at step {version['step']}" in process.log.read_text()


def test_ctrl_c_saves_although_it_also_ends_the_reader_of_the_output(config_file, tmp_path):
    arguments = [COMMAND, "train", config_file, *ENDLESS, "--set", "defaults.steps_per_job=100000"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        try:
            wait_until(lambda: (tmp_path / "run/starts").exists() and states(tmp_path / "run")[0] == "running", process)
            process.stdout.close()
            process.send_signal(signal.SIGINT)
            assert process.wait(120) == 75
        finally:
            process.kill()
    assert versions_of(tmp_path / "run", "base")[0].step > 0


def test_two_commands_on_one_stage_lose_and_mix_nothing(config, config_file, launch, tmp_path):
    processes = [launch("train", config_file, "--stage", "base", "--set", "defaults.steps=60") for _ in range(2)]
    assert {process.wait(300) for process in processes} in ({0}, {0, 1})
    assert [version.step for version in versions_of(tmp_path / "run", "base")] == list(range(60, 0, -5))
    train(base_only(config, store=tmp_path / "alone", defaults__steps=60))
    assert versions_of(tmp_path / "run", "base")[0].files == versions_of(tmp_path / "alone", "base")[0].files
    cascade("verify", config_file)


def test_two_commands_can_train_a_stage_each(config_file, trained, launch, tmp_path):
    processes = [launch("train", config_file, "--stage", name) for name in ("base", "sr")]
    assert [process.wait(300) for process in processes] == [0, 0]
    assert checksums(tmp_path / "run") == checksums(trained["store"])
