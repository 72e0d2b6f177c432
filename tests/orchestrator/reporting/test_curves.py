"""Tests the numbers behind the report's curves and its timeline."""

import re
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

import orchestrator
from orchestrator.reporting.charts import Line, binned
from orchestrator.reporting.history import HistoryEntry
from orchestrator.reporting.starts import summarize_starts
from orchestrator.reporting.timeline import timeline
from orchestrator.status.run_status import StageStatus
from orchestrator.status.scores import StageScore
from schemas.records.checkpoints import VersionId
from schemas.records.run import Heartbeat
from tests.support import make_start
from tests.toys import toy_config
from workers.store import RunStore


@given(st.lists(st.tuples(st.sampled_from([1, 8, 8, 8, 50]), st.floats(0.1, 9)), min_size=1, max_size=300))
def test_bins_keep_the_mean_and_none_is_much_narrower_than_the_usual_one(points):
    line = Line("training", from_step=0)
    for width, value in points:
        line.add(width + (line.steps[-1] if line.steps else 0), value)
    bins = binned(line, 100, line.steps[-1])
    widths = [after - before for before, after in zip([0, *bins.steps], bins.steps, strict=False)]
    assert bins.steps[-1] == line.steps[-1]
    assert len(widths) <= 100
    assert min(widths) >= 0.75 * statistics.median(width for width, _ in points)
    total = sum(width * value for width, value in zip(widths, bins.values, strict=True))
    assert total == pytest.approx(sum(width * value for width, value in points), rel=1e-4)


def test_every_line_shows_the_loss_of_the_last_50_steps_whatever_the_jobs_were(tmp_path, capsys):
    for steps in (70, 71):  # the second command's job has one step
        run = orchestrator.train(toy_config(tmp_path / "run", steps=steps, steps_per_job=70))
    stage = RunStore.at(run.location).stage("base")
    losses = [step.loss for version in run.history() for step in stage.metrics(version)]
    printed = re.findall(r"loss ([\d.]+) .*saved checkpoint", capsys.readouterr().out)
    expected = [statistics.mean(losses[20:70]), statistics.mean(losses[21:])]
    assert list(map(float, printed)) == pytest.approx(expected, abs=1e-4)
    assert run.status()[0].recent_loss == pytest.approx(expected[1], abs=1e-4)


def test_the_timeline_counts_a_start_that_saved_nothing_and_not_the_time_between_commands(config):
    def job(start, began, leader, step):
        times = {"started": began, "finished": began + 30, "train_seconds": 20, "places": ["a GPU 0"], "due": []}
        about = {
            "id": VersionId(number=1, nonce="0"),
            "kind": "train",
            "from_step": step - 1,
            "step": step,
            "curve": [],
        }
        return HistoryEntry(start=start, leader=leader, **times, **about)

    def start(number, time, step, **fields):
        return make_start(config).model_copy(
            update={"number": number, "time": time, "from_steps": {"base": step}, **fields}
        )

    last_sign = Heartbeat(state="running", time=3100, host="a", pid=1, start=2, step=9, saved_step=2)
    starts = [start(1, 0, 0), start(2, 3000, 2), start(3, 5000, 2, earlier_heartbeats={"base": last_sign})]
    histories = {"base": [job(1, 0, 7, 1), job(1, 40, 8, 2), job(3, 5000, 9, 3)]}
    summaries = summarize_starts(starts, histories, {})
    drawn = timeline(histories, summaries)
    assert drawn.lanes == {"a GPU 0": {"base": [(50, 100), (250, 100), (900, 100)]}}
    assert drawn.marks == {0: "start 1", 200: "other workers for base at step 1", 350: "start 2", 850: "start 3"}
    assert (drawn.total, drawn.training_share, drawn.killed) == ("3m 20s", 0.3, [(350, 500)])
    assert summaries[1].sentences()[-2:] == [
        "It was killed, or lost its machine, after about 1m 40s.",
        "That lost at least 7 steps of base.",
    ]


def test_a_psnr_below_that_of_bicubic_is_explained_before_no_fault_is_claimed():
    values = {"psnr": 23, "psnr_averaged": 25, "psnr_plain": 24}
    scores = [
        StageScore(stage="sr", step=9, name=name, data="v", value=value, count=8) for name, value in values.items()
    ]
    text = StageStatus(name="sr", step=9, steps=9, state="done", scores=scores).without_a_verdict()
    assert text.startswith("has a PSNR of 23.0 dB, below the 24.0 dB of bicubic enlargement.")
