"""Tests the metrics files, the trackers, and what a start records."""

import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from orchestrator import load
from orchestrator.reporting import metric_files, wandb_logger
from orchestrator.reporting import reporter as reporter
from schemas.config.run import WandbConfig
from tests.support import base_only, cascade, changed, files_of, stored_scores, train, wait_until, write_config
from tests.web import serving_wandb
from workers.store import RunStore


@pytest.fixture
def short(config, monkeypatch):
    monkeypatch.setattr(metric_files, "_CHUNK_STEPS", 4)
    return base_only(
        config,
        text=None,
        defaults__steps_per_job=2,
        defaults__keep={"last": "all"},
        evaluation={"every": 1, "validation_examples": 2},
    )


def lines(store, kind):
    paths = sorted(Path(store).glob(f"metrics/base/{kind}-*.jsonl"))
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]


def scalars(folder, tag):
    events = (
        event for path in sorted(Path(folder).glob("events.*")) for event in LegacyEventFileLoader(str(path)).Load()
    )
    return [(event.step, value.simple_value) for event in events for value in event.summary.value if value.tag == tag]


def assert_each_step_once(store, last):
    stage = RunStore.at(store).stage("base")
    losses = [step.loss for version in reversed(list(stage.lineage())) for step in stage.metrics(version)]
    expected = list(zip(range(1, last + 1), losses, strict=True))
    assert [(row["step"], row["loss"]) for row in lines(store, "steps")] == expected
    assert scalars(f"{store}/tensorboard/base", "loss") == expected
    scored = [row["step"] for row in lines(store, "scores") if row["name"] == "validation_loss"]
    shown = scalars(f"{store}/tensorboard/base/scores", "validation_loss/train")
    assert scored == [step for step, _ in shown] == list(range(2, last + 1, 2))
    assert shown[-1][1] == pytest.approx(stored_scores(store)[last]["validation_loss/train"])


def test_no_step_is_repeated_or_missing_after_a_crash_a_rollback_or_the_loss_of_the_files(short, monkeypatch, capsys):
    store = short["store"]
    train(changed(short, defaults__steps=2))
    with (
        monkeypatch.context() as patch,
        Path(store, "tensorboard/base/events.out.tfevents.000000000").open("rb") as followed,
    ):
        read_so_far = len(followed.read())
        patch.setattr(reporter.Reporter, "refresh", lambda _: 1 / 0)
        assert train(changed(short, defaults__steps=10)).status()[0].state == "done"
        assert capsys.readouterr().err.count("Could not update the report") == 1
        patch.undo()
        train(changed(short, defaults__steps=10))
        assert len(followed.read()) > read_so_far / 2
    assert_each_step_once(store, 10)

    load(store).rollback("base", step=2)
    train(changed(short, defaults__steps=6, defaults__optimizer__lr=0.01))
    assert_each_step_once(store, 6)

    before = files_of(store)
    for folders in (["tensorboard"], ["metrics", "views"]):
        for folder in folders:
            shutil.rmtree(Path(store, folder))
        load(store).report()
        assert files_of(store) == before


def test_a_start_records_its_command_versions_commit_and_log_without_secrets(short, tmp_path, monkeypatch):
    file = write_config(tmp_path / "cascade.yaml", changed(short, defaults__steps=2))
    git = ["git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", file], ["commit", "-m", "Add a config"]):
        subprocess.run([*git, *command], check=True, capture_output=True)
    commit = subprocess.run([*git, "rev-parse", "HEAD"], check=True, capture_output=True, text=True).stdout.strip()
    options = ["--set", "storage_options.secret=hunter22", "--api-key", "hunter22", "--set=text.max_tokens=6"]
    monkeypatch.setattr(sys, "argv", ["cascade", "train", *options])
    train(file)
    start = RunStore.at(short["store"]).current_start()
    assert start.command[3:] == ["storage_options.secret=***", "--api-key", "***", "--set=text.max_tokens=6"]
    assert (start.commit, start.versions["torch"]) == (commit, torch.__version__)
    log = Path(short["store"], "starts/0001.log").read_text()
    assert all(
        part in log for part in ("New run", "saved checkpoint 1", "validation_loss", "Done, with base at step 2")
    )
    assert not any(b"hunter22" in contents for contents in files_of(short["store"]).values())


def test_a_resumed_run_takes_earlier_rows_from_the_metrics_file_unless_they_were_altered(short, monkeypatch):
    monkeypatch.setattr(metric_files, "_CHUNK_STEPS", 100)
    train(changed(short, defaults__steps=6))
    before = lines(short["store"], "steps")
    (file,) = Path(short["store"]).glob("metrics/base/steps-*")
    file.write_text(file.read_text().replace(str(before[2]["loss"]), "7.5"))
    read, step_rows = [], metric_files.step_rows
    monkeypatch.setattr(metric_files, "step_rows", lambda *given: read.append(given[1].step) or step_rows(*given))
    train(changed(short, defaults__steps=8))
    assert (lines(short["store"], "steps")[:6], read) == (before, [4, 8])


def offline_rows(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        data, place = path.read_bytes(), 7  # LevelDB's log format, all within its first block
        assert len(data) < 2**15
        while place < len(data):
            size = int.from_bytes(data[place + 4 : place + 6], "little")
            record, place = Record.FromString(data[place + 7 : place + 7 + size]), place + 7 + size
            yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}


def test_wandb_gets_each_step_and_score_once_over_two_starts(short, tmp_path, monkeypatch, capsys):
    import wandb

    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    try:
        for steps in (4, 6):
            train(changed(short, defaults__steps=steps, wandb={"project": "birds"}))
    finally:
        wandb.teardown()
    assert "Could not update" not in capsys.readouterr().err
    rows = list(offline_rows(tmp_path))
    assert sorted((row["step"], row["loss"]) for row in rows if "loss" in row) == [
        (row["step"], row["loss"]) for row in lines(short["store"], "steps")
    ]
    assert sorted(row["scored_step"] for row in rows if "validation_loss/train" in row) == [2, 4, 6]


def test_a_silent_wandb_costs_one_warning_and_does_not_keep_the_command_from_ending(short, tmp_path):
    file = write_config(tmp_path / "cascade.yaml", changed(short, defaults__steps=4, wandb={"project": "birds"}))
    folders = dict.fromkeys(("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"), str(tmp_path))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        server = {"WANDB_BASE_URL": f"http://127.0.0.1:{silent.getsockname()[1]}", "WANDB_API_KEY": "a" * 40}
        done = cascade("train", file, env=folders | server | {"WANDB_MODE": "online"})
    assert done.stderr.count("Could not update Weights & Biases") == 1


def test_wandb_gets_every_step_once_it_is_back(short, tmp_path, monkeypatch):
    import wandb

    train(changed(short, defaults__steps=4))
    store, warnings = RunStore.at(short["store"]), []
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setattr(wandb_logger, "_INIT_SECONDS", 3)
    with serving_wandb() as server:
        for name, value in {"BASE_URL": server.endpoint, "API_KEY": "a" * 40, "MODE": "online"}.items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        server.is_up = False
        settings = WandbConfig(project="birds")
        logger = wandb_logger.WandbLogger(settings, store, store.current_start(), ["base"], warnings.append)
        try:
            logger.start()
            logger.request_update()
            wait_until(lambda: warnings and logger._changed.is_set())  # it has failed, and waits to try again
            server.is_up = True
            monkeypatch.setattr(wandb_logger, "_INIT_SECONDS", 60)
            logger.request_update(last=True)
            logger.join(120)
        finally:
            wandb.teardown()
    assert [row["step"] for row in server.rows if "loss" in row] == [1, 2, 3, 4]


def test_the_metrics_files_do_not_wait_for_wandb(short, monkeypatch, capsys):
    def connect(*_):
        wait_until(lambda: len(lines(short["store"], "steps")) == 6, seconds=120)
        raise ConnectionError("it has waited for the last step")

    monkeypatch.setattr(wandb_logger, "WandbRun", connect)
    train(changed(short, defaults__steps=6, wandb={"project": "birds"}))
    assert "it has waited for the last step" in capsys.readouterr().err
