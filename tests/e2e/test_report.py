"""Tests the report and the page of a comparison in a real browser."""

import base64
import io
import re
import shutil
import statistics
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from orchestrator import Stopped, load
from schemas.records.checkpoints import Position
from tests import toys, warm
from tests.browser import fits_a_phone, loss_chart, point_at, press_until, readout
from tests.long_run import write_long_run
from tests.support import (
    COMMAND,
    HOSTILE,
    cascade,
    changed,
    copied_run,
    stored_scores,
    train,
    wait_until,
    write_config,
)
from tests.toys import toy_config
from workers.store import RunStore

PROMPTS = "figure:not(.chart) > figcaption"


def test_it_shows_the_run_and_keeps_prompts_as_text(evaluated, visit):
    page = visit(Path(evaluated["store"], "report.html"))
    assert page.title() == "run · cascade"
    assert page.locator(PROMPTS).all_text_contents()[:2] == ["a red dot", HOSTILE.replace("\x1b", "\\x1b")]
    assert page.inner_text("#headline").startswith("Done")
    assert {"caption_gap", "psnr_plain", "cascade_fid"} <= set(page.locator("#meanings dt").all_inner_texts())
    cards = page.locator("#stages section").all_inner_texts()
    for card, status in zip(cards, load(evaluated).status(), strict=True):
        assert "done, step 30 of 30" in card
        assert all(verdict.text.replace("`", "") in card for verdict in status.diagnosis)
        assert re.search(r"validation loss has fallen by \d+%, from [\d.]+ without training", card)
    assert "cascade_fid" in cards[1]
    assert {"Loss", "FID", "KID", "PSNR on real input, dB"} <= set(page.locator("figure h3").all_inner_texts())
    assert "went into training steps" in page.inner_text("#timeline")

    shown = page.locator(".preview .round")
    assert shown.inner_text().startswith("Round 3")
    page.locator("#round").press("Home")
    page.locator("#round").press("ArrowRight")
    assert shown.inner_text() == "Round 2 · base at step 20 · sr at step 20"
    assert fits_a_phone(page)
    page.locator(".enlarge").first.press("Enter")
    assert page.locator("dialog img").bounding_box()["width"] > 300
    assert page.inner_text("dialog p") == "a red dot (base, 8 px, step 20)"


def test_each_preview_has_its_own_prompts_and_its_samples_exactly(trained, tmp_path, visit):
    config = copied_run(trained, tmp_path / "run")
    before = RunStore.at(config["store"]).preview().prompts
    run = train(changed(config, defaults__steps=30, preview={"prompts": ["a blue dot"], "count": 1}))
    page = visit(run.report())
    assert page.locator(PROMPTS).first.inner_text() == "a blue dot"
    url = page.locator(".enlarge img").nth(1).get_attribute("src")
    embedded = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))
    assert np.abs(np.asarray(embedded, int) - np.asarray(run.sample("a blue dot")[0])).max() <= 1
    page.locator("#round").press("Home")
    assert page.locator(PROMPTS).all_text_contents()[: len(before)] == before


def test_a_run_that_has_just_begun_shows_no_warning(config, tmp_path, visit):
    config = changed(config, defaults__steps_per_job=2, defaults__steps=1000, evaluation={"every": 1})
    with pytest.raises(Stopped):
        train(changed(config, defaults__callbacks=[f"{toys.__file__}:StopAt"]))
    page = visit(load(config).report())
    assert page.inner_text("#headline").startswith("Not finished")
    assert "is early in its training" in page.locator("#stages section").first.inner_text()
    assert page.locator(".verdict").count() == 0


def test_it_stays_small_after_a_thousand_rounds_and_then_reads_only_what_is_new(config, visit, monkeypatch):
    store = write_long_run(f"memory:/{config['store']}", config, rounds=1000, steps_per_job=2)
    file = Path(config["store"]).with_name("report.html")
    load(store.location).report()
    reads, read = [], type(store._files).read
    monkeypatch.setattr(type(store._files), "read", lambda files, path: reads.append(path) or read(files, path))
    load(store.location).report(file)
    assert len(reads) < 150
    assert file.stat().st_size < 3_000_000
    page = visit(file)
    assert page.locator("*").count() < 2000
    assert page.inner_text(".preview").startswith("Round 1,000")


def test_a_rollback_takes_its_rounds_out(evaluated, tmp_path, visit):
    store = shutil.copytree(evaluated["store"], tmp_path / "run")
    load(store).rollback(step=10)
    assert cascade("report", store).stdout == f"Report: {store / 'report.html'}\n"
    assert visit(store / "report.html").evaluate("document.body.innerHTML.match(/Round \\d/g)") == ["Round 1"]


def hundred_rounds(store):
    model = {"target": f"{toys.__file__}:ValidatedByLoss"}
    dataset = {"target": f"{toys.__file__}:Numbers", "validation": {"validation": {"shift": 0.01}}}
    config = toy_config(store, steps=400, steps_per_job=4, dataset=dataset, keep={"every": 25}, model=model)
    return config | {"evaluation": {"every": 1, "validation_examples": 20}}


def losses_at(store, step):
    """The mean training loss of the round that ends at this step, and its validation loss."""
    stage = RunStore.at(str(store)).stage("base")
    version = next(version for version in stage.lineage() if version.step == step)
    training = statistics.mean(each.loss for each in stage.metrics(version))
    return pytest.approx([training, stored_scores(store)[step]["validation_loss/validation"]], rel=1e-3)


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """A run of 100 rounds that was killed three times, twice before it had saved anything new."""
    folder = tmp_path_factory.mktemp("killed")
    config = hundred_rounds(folder / "first")
    stage = RunStore.at(config["store"]).stage("base")
    for start in (1, 2, 3):
        hangs = {"target": f"{toys.__file__}:HangAt", "options": {"step": 123}}
        file = write_config(folder / "cascade.yaml", changed(config, defaults__callbacks=[hangs]))
        with (folder / "log").open("w") as log:
            process = warm.start([COMMAND, "train", file], log, log)
        try:
            wait_until(lambda: (stage.latest() or Position()).step == 120, process)
            began = wait_until(lambda number=start: RunStore.at(config["store"]).start(number), process).time
            wait_until(lambda since=began: stage.heartbeat().time > since + 3, process)
        finally:
            process.kill()
            process.wait()
    assert "nothing is training it now" in Path(load(config).report()).read_text()
    train(config)
    return config


def test_both_losses_of_a_killed_and_resumed_run_are_read_by_mouse_keyboard_and_touch(killed, visit):
    report = Path(killed["store"], "report.html")
    chart = loss_chart(visit(report))
    assert readout(chart)[1][0] == pytest.approx(load(killed).status()[0].recent_loss, rel=1e-3)
    point_at(chart, 200 / 400)
    assert readout(chart) == ("Step 200", losses_at(killed["store"], 200))
    assert "mean of steps 197\u2013200" in chart.inner_text()
    best = load(killed).status()[0].scores[0].best_step
    assert f"best at step {best}" in chart.inner_text()

    press_until(chart, "Step 216")
    assert readout(chart)[1] == losses_at(killed["store"], 216)
    chart.locator(".plot").press("+")  # it now shows the steps from 116 to 316
    point_at(chart, 0.22)
    assert readout(chart) == ("Step 160", losses_at(killed["store"], 160))
    chart.locator(".plot").press("Escape")
    point_at(chart, 0.5, drag_to=0.75)
    point_at(chart, 0.4)
    assert readout(chart)[0] == "Step 240"

    chart = loss_chart(visit(report, touch=True))
    point_at(chart, 0.3, touch=True)
    assert readout(chart) == ("Step 120", losses_at(killed["store"], 120))


def test_starts_that_saved_nothing_are_told_and_count_against_the_time(killed, visit):
    page = visit(Path(killed["store"], "report.html"))
    assert "restarted 3 times. It was killed 3 times, 2 times before it had saved" in page.inner_text("#headline")
    last, third, _, first = page.locator(".start").all_inner_texts()
    assert "It resumed base at step 120. It saved base up to step 400. It finished" in last
    assert "It resumed base at step 120. It has saved no checkpoint. It was killed" in third
    assert "It began at step 0. It saved base up to step 120. It was killed" in first

    store = RunStore.at(killed["store"])
    ends = [*(store.start(n).earlier_heartbeats["base"] for n in (2, 3, 4)), store.stage("base").heartbeat()]
    lived = [beat.time - store.start(number).time for number, beat in enumerate(ends, start=1)]
    trained = sum(version.train_seconds for version in load(killed).history())
    assert min(lived[:3]) > 3
    share = int(re.match(r"(\d+)%", page.inner_text("#timeline"))[1])
    assert share == pytest.approx(100 * trained / sum(lived), abs=2)


def test_both_losses_of_three_compared_runs_are_read_by_mouse_and_keyboard(killed, tmp_path, visit):
    stores = [killed["store"], tmp_path / "slow", tmp_path / "<b>&fast"]
    for store, lr in zip(stores[1:], (0.005, 0.1), strict=True):
        train(load(killed).fork(store, at=100), overrides={"defaults.optimizer.lr": lr, "defaults.steps": 240})
    cascade("compare", *stores, "--out", tmp_path / "page.html")
    page = visit(tmp_path / "page.html")
    assert page.locator("#keys tr").nth(-1).inner_text().split() == ["stages.base.optimizer.lr", "0.05", "0.005", "0.1"]
    assert page.locator("#keys th").all_inner_texts()[1:] == ["first", "slow", "<b>&fast"]

    def check(step):
        position, values = readout(chart)
        assert position == f"Step {step}"
        assert [values[i : i + 2] for i in (0, 2, 4)] == [losses_at(store, step) for store in stores]

    chart = loss_chart(page)
    point_at(chart, 0.5)
    check(200)
    press_until(chart, "Step 216")
    check(216)
    by_time = page.locator(".chart", has=page.get_by_role("heading", name="Loss, by training time"))
    by_time.locator(".plot").press("End")
    longest = max(sum(version.train_seconds for version in load(store).history()) for store in stores)
    assert float(re.match(r"After ([\d.]+) s", readout(by_time)[0])[1]) == pytest.approx(longest, abs=0.01)
    assert fits_a_phone(page)
