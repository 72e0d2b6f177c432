"""Tests the report in a real browser."""

import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from orchestrator import load
from orchestrator.reporting.history import HistoryEntry
from orchestrator.reporting.timeline import timeline
from schemas.records.checkpoints import VersionId
from tests.long_run import write_long_run
from tests.support import HOSTILE, cascade, make_start

# Chromium's own traffic has nowhere to go.
OFFLINE = ["--disable-quic", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CASCADE_REQUIRE_CHROMIUM") else pytest.skip)("needs `chromium` on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE)


@pytest.fixture
def visit(browser):
    page, trouble = browser.new_page(), []
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", trouble.append)
    page.on(
        "request",
        lambda request: request.is_navigation_request() or request.url[:5] == "data:" or trouble.append(request.url),
    )
    yield lambda path: page.goto(Path(path).as_uri()) and page
    page.close()
    assert trouble == []


def test_it_shows_the_run_and_keeps_prompts_as_text(evaluated, visit):
    page = visit(Path(evaluated["store"], "report.html"))
    assert page.title() == "run · cascade"
    assert page.locator("#prompts li").all_text_contents() == ["a red dot", HOSTILE.replace("\x1b", "\\x1b")]
    assert page.locator("img").count() == 3
    cards = page.locator("#stages section").all_inner_texts()
    for card, status in zip(cards, load(evaluated).status(), strict=True):
        assert "done, step 30 of 30" in card
        assert all(verdict.text in card for verdict in status.diagnosis)
    assert "cascade_fid" in cards[1]
    assert {"Loss", "FID", "KID", "PSNR on real input, dB"} <= set(page.locator("figure h3").all_inner_texts())
    assert "went into training steps" in page.inner_text("#timeline")

    shown = page.locator(".preview:visible")
    assert shown.inner_text().startswith("Round 3")
    page.locator("#round").press("Home")
    page.locator("#round").press("ArrowRight")
    assert shown.inner_text() == "Round 2 · base at step 20 · sr at step 20"
    assert shown.locator("img").evaluate("image => image.naturalWidth") > 300
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 380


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
    assert page.locator(".preview:visible").inner_text().startswith("Round 1,000")


def test_a_rollback_takes_its_rounds_out(evaluated, tmp_path, visit):
    store = shutil.copytree(evaluated["store"], tmp_path / "run")
    load(store).rollback(step=10)
    assert cascade("report", store).stdout == f"Report: {store / 'report.html'}\n"
    assert visit(store / "report.html").locator(".preview b").all_text_contents() == ["Round 1"]


def test_the_timeline_leaves_out_the_time_between_commands_and_marks_restarts(config):
    def job(start, began, leader):
        times = {"started": began, "finished": began + 30, "train_seconds": 20, "places": ["a GPU 0"], "due": []}
        about = {"id": VersionId(number=1, nonce="0"), "kind": "train", "from_step": 0, "step": 1, "curve": []}
        return HistoryEntry(start=start, leader=leader, **times, **about)

    starts = {number: make_start(config).model_copy(update={"time": time}) for number, time in ((1, 0), (2, 5000))}
    drawn = timeline({"base": [job(1, 0, 7), job(1, 40, 8), job(2, 5000, 9)]}, starts)
    assert drawn.lanes == {"a GPU 0": {"base": [(100, 200), (500, 200), (800, 200)]}}
    assert drawn.marks == {0: "start 1", 400: "'base' goes on with other workers", 700: "start 2"}
    assert (drawn.total, drawn.training_share) == ("1m 40s", 0.6)
