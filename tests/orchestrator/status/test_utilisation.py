from dataclasses import replace

import pytest
from typer.testing import CliRunner

from orchestrator.cli.commands import app
from orchestrator.console.progress import Display, StageRow
from orchestrator.reporting.reporter import Reporter
from orchestrator.status.run_status import run_status
from schemas.records.checkpoints import WorkerInfo
from schemas.records.run import StagePlan
from tests.support import base_only, changed, draft_after, make_start
from workers.store import RunStore

FLOPS = 104 * 10**9  # a thousand examples a second then take half the peak of two A100s


def test_status_and_the_report_judge_a_checkpoint_by_the_start_that_trained_it(config, monkeypatch):
    config = base_only(config, text=None)
    store = RunStore.at(config["store"])
    store.create()
    first = make_start(changed(config, defaults__batch_size=100))
    plans = {"base": first.plans["base"].model_copy(update={"forward_flops": FLOPS})}
    store.add_start(first.model_copy(update={"plans": plans}))
    later = store.add_start(make_start(config))
    workers = [WorkerInfo(host="", pid=1, gpu_ids=[gpu], gpu_name="NVIDIA A100-SXM4-80GB") for gpu in range(2)]
    version = draft_after(None, "0", workers=workers, precision="bf16")
    monkeypatch.setattr(type(store.stage("base")), "latest", lambda _: version)

    assert run_status(store, later)[0].mfu == pytest.approx(0.5)
    assert CliRunner().invoke(app, ["status", config["store"]]).stdout.splitlines()[1].split()[-1] == "50%"
    assert b"(MFU) of its last job: <b>50%" in Reporter(store, later).page()


def test_progress_shows_it_on_known_gpus_only():
    plan = StagePlan(steps=100, steps_per_job=10, devices=2, threads=1, forward_flops=FLOPS)
    row = StageRow("base", "running", 10, plan, 100, 0.5, 0.1, ["A100"] * 2, "bf16")
    display = Display(quiet=True)
    for each in (row, replace(row, gpu_names=["Some GPU"] * 2)):
        display.published(draft_after(None, "0"), each, dict)
    assert ["MFU 50%" in display.lines[0], "MFU" in display.lines[1]] == [True, False]
