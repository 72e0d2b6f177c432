"""Refreshes a run's report, metrics files, trackers and log, on request or in a background thread."""

import functools
import threading
import time
from collections.abc import Callable, Collection, Sequence
from typing import Self

from orchestrator.console.progress import Display
from orchestrator.reporting.history import MetricHistory
from orchestrator.reporting.metric_files import MetricFiles
from orchestrator.reporting.page import ReportPage
from orchestrator.reporting.wandb_logger import WandbLogger
from orchestrator.startup.provenance import secrets_of
from schemas.config.run import Config
from schemas.errors import CascadeError
from schemas.log import muted
from schemas.records.run import Start
from workers.io.credentials import hidden
from workers.store import RunStore

_LOG_SECONDS = 60
_LOG_PART_LINES = 5000
# A sequential worker shares this interpreter, so the thread sleeps this many times as long as it has computed.
_SLEEP_FACTOR = 50
_MAX_SLEEP_SECONDS = 300
_REFRESHES_THAT_IMPORT = 2  # that at the start and that of the first checkpoint, which no sleep follows
_SHUTDOWN_TIMEOUT = 600
_SHUTDOWN_TIMEOUT_AFTER_ERROR = 8


class Reporter:
    """Writes the report, and the metrics files of the `own` stages, as other commands may train the others."""

    def __init__(self, store: RunStore, start: Start, own: Collection[str] | None = None) -> None:
        self._files = store.reports
        self.histories = {stage.name: MetricHistory(store, stage.name) for stage in start.config.stages}
        self._metrics = {n: MetricFiles(self._files, h) for n, h in self.histories.items() if own is None or n in own}
        self._page = ReportPage(store, start, self.histories)
        self._written: bytes | None = None

    def page(self, *, all_previews: bool = True) -> bytes:
        for history in self.histories.values():
            history.update()
        return self._page.render(all_previews=all_previews)

    def refresh(self) -> None:
        """Writes the files that have changed."""
        if (page := self.page()) != (self._written or self._files.report()):
            self._files.write_report(page)
        self._written = page
        for name, files in self._metrics.items():
            files.update()
            self.histories[name].save()  # this comes last, so that work that a kill interrupts is redone


class BackgroundReporter:
    """Runs a `Reporter` and the log in a thread during training, and W&B in another. A failure is only a warning."""

    def __init__(self, config: Config, start: Start, stages: Sequence[str], display: Display, *, logs: bool) -> None:
        self._config, self._start, self._stages = config, start, stages
        self._display = display
        self._logs = logs
        self._store = RunStore.at(config.store, config.storage_options)
        self._changed = threading.Event()
        self._ending = threading.Event()
        self._wandb = None
        if config.wandb:
            self._wandb = WandbLogger(config.wandb, self._store, start, stages, display.warn)
        self._threads = [threading.Thread(target=self._run, daemon=True), *filter(None, [self._wandb])]
        self._failing: set[str] = set()
        self._log_part = self._logged_lines = 0

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        if isinstance(error, CascadeError):
            self._display.record(str(error))
        self._ending.set()
        self._changed.set()
        if self._wandb:
            self._wandb.request_update(last=True)
        if kind is None or issubclass(kind, Exception):  # a second Ctrl-C does not wait
            for thread in self._threads:
                thread.join(_SHUTDOWN_TIMEOUT_AFTER_ERROR if kind else _SHUTDOWN_TIMEOUT)

    def request_refresh(self) -> None:
        self._changed.set()
        if self._wandb:
            self._wandb.request_update()

    @functools.cached_property
    def _reporter(self) -> Reporter:
        return Reporter(self._store, self._start, self._stages)

    @muted()  # the driver reports the same damage and outages
    def _run(self) -> None:
        ending = False
        refreshes = 0
        while not ending:
            changed = self._changed.wait(_LOG_SECONDS)
            self._changed.clear()
            ending = self._ending.is_set()
            began = time.thread_time()
            self._attempt("the log", self._write_log)
            if changed or ending:
                self._attempt("the report and the metrics files", lambda: self._reporter.refresh())
            refreshes += changed
            if refreshes > _REFRESHES_THAT_IMPORT:
                self._ending.wait(min(_SLEEP_FACTOR * (time.thread_time() - began), _MAX_SLEEP_SECONDS))

    def _attempt(self, what: str, update: Callable[[], None]) -> None:
        try:
            update()
            self._failing.discard(what)
        except Exception as error:
            if what not in self._failing:
                self._display.warn(
                    f"Could not update {what}, which training does not depend on: {error or repr(error)}"
                )
            self._failing.add(what)

    def _write_log(self) -> None:
        lines = self._display.lines
        while self._logs and len(part := lines[:_LOG_PART_LINES]) > self._logged_lines:
            text = hidden("".join(f"{line}\n" for line in part), secrets_of(self._config))
            self._store.reports.write_log(self._start.number, self._log_part, text.encode())
            self._logged_lines = len(part)
            if len(part) == _LOG_PART_LINES:
                del lines[:_LOG_PART_LINES]
                self._log_part, self._logged_lines = self._log_part + 1, 0
