"""Puts the report together. The same state of a run gives the same bytes."""

import functools
import importlib.resources
import shlex
import time
from collections.abc import Mapping

import jinja2
import yaml

from orchestrator.console.text import printable
from orchestrator.reporting.history import MetricHistory
from orchestrator.reporting.html import charts, timeline
from orchestrator.reporting.html.previews import Slides
from orchestrator.status.run_status import run_status
from orchestrator.status.scores import headlines
from schemas.records.run import Start
from workers.store import RunStore

_MAX_STARTS = 100


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["utc"] = lambda seconds: time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(seconds))
    environment.filters["thousands"] = lambda number: f"{number:,}"
    environment.filters["command"] = shlex.join
    return environment.from_string(
        importlib.resources.files(__package__).joinpath("page.html.jinja").read_text("utf-8")
    )


class ReportPage:
    def __init__(self, store: RunStore, start: Start, histories: Mapping[str, MetricHistory]) -> None:
        self._store, self._start, self._chronicles = store, start, histories
        self._slides = Slides(store)
        self._stored_start = functools.cache(store.start)

    @functools.cached_property
    def _config(self) -> str:
        return yaml.safe_dump(
            self._start.config.model_dump(mode="json"), sort_keys=False, allow_unicode=True, default_flow_style=None
        )

    def render(self) -> bytes:
        histories = {name: history.entries for name, history in self._chronicles.items()}
        starts = {number: self._stored_start(number) for number in self._store.start_numbers()}
        readable = [start for start in starts.values() if start]
        # Restarts without a change are the first to go.
        listed = sorted(readable, key=lambda start: (start is readable[-1], bool(start.changes), start.number))
        page = _template().render(
            name=self._store.name,
            updated=max([self._start.time, *(entries[-1].finished for entries in histories.values() if entries)]),
            stages=run_status(self._store, self._start),
            config=self._start.config,
            config_text=self._config,
            headlines=headlines,
            slides=self._slides.current({name: {e.id for e in entries} for name, entries in histories.items()}),
            charts={name: charts.stage_charts(entries) for name, entries in histories.items()},
            frame=charts,
            timeline=timeline.timeline(histories, starts),
            timeline_width=timeline.WIDTH,
            starts=sorted(listed[-_MAX_STARTS:], key=lambda start: -start.number),
            start_count=len(starts),
        )
        return printable(page).encode()
