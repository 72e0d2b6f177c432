"""Measures the report of two stages after 1,000 rounds: its size, and the time to write and to open it.

python -m benchmarks.report
"""

import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from playwright.sync_api import sync_playwright

from orchestrator.reporting.reporter import Reporter
from tests.browser import OFFLINE
from tests.long_run import write_long_run
from tests.support import tiny_config


def timed(what: str, action: Callable[[], object]) -> None:
    began = time.monotonic()
    action()
    print(f"{what}: {time.monotonic() - began:.2f} s")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        store = write_long_run(folder, tiny_config(folder, "data"), rounds=1000, steps_per_job=100)
        reporter = Reporter(store, store.current_start())
        file = Path(store.reports.report_location)
        timed("The page, from the records alone", reporter.page)
        timed("The page again, as each round does", reporter.page)
        print(f"Size: {file.write_bytes(reporter.page()) / 1e6:.1f} MB")
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE).new_page()
        timed("Opening it in Chromium", lambda: page.goto(file.as_uri()))


if __name__ == "__main__":
    main()
