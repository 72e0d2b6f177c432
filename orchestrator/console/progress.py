"""Shows progress, as a live table on a terminal or in a notebook, and as plain lines anywhere else."""

import logging
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from orchestrator.console.notebook import Bar, NotebookOutput, hide_widget_advice, in_notebook
from orchestrator.console.text import console, duration, printable
from schemas.gpus import utilisation
from schemas.log import log_to, logger
from schemas.records.checkpoints import Version
from schemas.records.run import StagePlan, StageState

_STAMP = "%Y-%m-%d %H:%M:%S  "
_LOG_SECONDS = 30
_RATE_WINDOW_SECONDS = 120
_STYLES = {"running": "green", "failed": "red", "done": "bold", "waiting": "dim", "stopped": "yellow"}

# It returns the seconds left for each stage, and is only called when they are about to be shown.
TimeLeft = Callable[[], Mapping[str, float]]


@dataclass(frozen=True)
class StageRow:
    """One stage's line of the progress table."""

    name: str
    state: StageState
    step: int
    plan: StagePlan
    batch_size: int
    loss: float | None
    seconds_per_step: float | None
    gpu_names: Sequence[str | None] = ()
    precision: str = ""

    @property
    def mfu(self) -> float | None:
        if not self.seconds_per_step:
            return None
        rate = self.batch_size / self.seconds_per_step
        return utilisation(self.plan.forward_flops, rate, self.gpu_names, self.precision)


class Display:
    """Shows progress and, while it is open as a context manager, the messages of `schemas.log.logger`."""

    def __init__(self, *, quiet: bool = False, stderr: bool = False, live: bool = True) -> None:
        self.lines: list[str] = []
        """Every message is kept here, even if `quiet`, until the background reporter moves it to the run's log."""
        self._console = console(quiet=quiet, stderr=stderr, forgiving=True)
        self._errors = self._console if self._console.is_terminal else console(stderr=True, forgiving=True)
        self._live = None
        self._notebook = None
        if in_notebook():
            hide_widget_advice()
        if live and not quiet and in_notebook():
            self._notebook = NotebookOutput()
        elif live and not quiet and self._console.is_interactive:
            self._live = Live("", console=self._console, refresh_per_second=2)
        self._marks: dict[str, deque[tuple[float, int]]] = {}
        self._last_warning = ""
        self._logged = time.monotonic()
        self._logging = log_to(self._show_record)

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        self._logging.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._logging.__exit__(None, None, None)
        if self._live:
            self._live.stop()
        if self._notebook:
            self._notebook.flush()

    def record(self, text: str) -> None:
        self.lines.append(time.strftime(_STAMP) + printable(text))

    def say(self, text: str) -> None:
        self.record(text)
        self._console.print(self._stamp() + printable(text))

    def warn(self, text: str) -> None:
        if text != self._last_warning:  # the driver and a worker may both meet the same damage
            self.record(f"Warning: {text}")
            self._errors.print(f"{self._stamp()}Warning: {printable(text)}", style="yellow")
        self._last_warning = text

    def _show_record(self, record: logging.LogRecord) -> None:
        (self.warn if record.levelno >= logging.WARNING else self.say)(record.getMessage())

    def _stamp(self) -> str:
        return "" if self._live or self._notebook else time.strftime(_STAMP)

    def _time_to_log(self) -> bool:
        if time.monotonic() - self._logged < _LOG_SECONDS:
            return False
        self._logged = time.monotonic()
        return True

    def preparing(self, what: str, done: int, total: int) -> None:
        self._count(f"{'Encoding' if what == 'latents' else 'Reading'} {what}", done, total)

    def upscaling(self, done: int, total: int) -> None:
        self._count("Drawing tiles", done, total)

    def sampling(self, done: int, total: int) -> None:
        self._count("Drawing images", done, total)

    def _count(self, what: str, done: int, total: int) -> None:
        now = time.monotonic()
        # Only the last minutes count for the rate, since work that an earlier command did is skipped in no time.
        marks = self._marks.setdefault(what, deque([(now, done)], maxlen=_RATE_WINDOW_SECONDS))
        if now - marks[-1][0] >= 1:
            marks.append((now, done))
        text = f"{what}: {done:,}/{total:,}"
        then, before = marks[0]
        if done > before and now > then:
            rate = (done - before) / (now - then)
            text += f"  {rate:,.{0 if rate >= 10 else 2}f} a second  {duration((total - done) / rate)} left"
        if self._live:
            line = Table.grid(padding=(0, 2))
            line.add_row(ProgressBar(total, done, width=20), text)
            self._live.update(line)
        elif self._notebook:
            self._notebook.show_bars([Bar("", done, total, [text])])
        elif self._time_to_log():
            self.say(text)

    def clear(self) -> None:
        if self._live:
            self._live.update("")
        elif self._notebook:
            self._notebook.show_bars([])

    def show(self, rows: Sequence[StageRow], time_left: TimeLeft) -> None:
        if self._live:
            self._live.update(self._table(rows, time_left()))
        elif self._notebook:
            left = time_left()
            self._notebook.show_bars([Bar(r.name, r.step, r.plan.steps, [r.state, *_figures(r, left)]) for r in rows])
        elif self._time_to_log():
            for row in rows:
                if row.state == "running":
                    self.say(_line(row, time_left()))

    def published(self, version: Version, row: StageRow, time_left: TimeLeft) -> None:
        self._last_warning = ""
        line = _line(replace(row, step=version.step, loss=version.recent_loss), time_left())
        (self.record if self._live or self._notebook else self.say)(f"{line}  saved checkpoint {version.number}")

    def previewed(self, round_: int, location: str, read_png: Callable[[], bytes | None]) -> None:
        text = f"Preview of round {round_}: {location}"
        if self._notebook and (png := read_png()):
            self.record(text)
            self._notebook.show_preview(text, png)
        else:
            logger.info(text)

    def _table(self, rows: Sequence[StageRow], left: Mapping[str, float]) -> Table:
        table = Table.grid(padding=(0, 2))
        text_width = 84 if any(row.mfu for row in rows) else 77
        for row in rows:
            bar = ProgressBar(row.plan.steps, row.step, width=max(min(self._console.width - text_width, 30), 4))
            state = self._console.render_str(row.state, style=_STYLES[row.state])
            table.add_row(row.name, state, bar, *_figures(row, left))
        for column in table.columns:
            column.no_wrap = True
        return table


def _figures(row: StageRow, left: Mapping[str, float]) -> list[str]:
    return [
        f"step {row.step:,}/{row.plan.steps:,}",
        "" if row.loss is None else f"loss {row.loss:.4f}",
        f"{row.batch_size / row.seconds_per_step:,.1f} images/s" if row.seconds_per_step else "",
        "" if row.mfu is None else f"MFU {row.mfu:.0%}",
        f"{duration(left[row.name])} left"
        if row.seconds_per_step and row.name in left and row.state != "stopped"
        else "",
    ]


def _line(row: StageRow, left: Mapping[str, float]) -> str:
    return "  ".join(filter(None, [row.name, *_figures(row, left)]))
