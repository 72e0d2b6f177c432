"""Renders `report.html`, a page that needs no other file. The same state of a run gives the same bytes."""

import functools
from collections.abc import Mapping

import yaml

from orchestrator.reporting import timeline
from orchestrator.reporting.charts import limit_points, stage_charts
from orchestrator.reporting.gallery import PreviewGallery
from orchestrator.reporting.history import MetricHistory
from orchestrator.reporting.rendering import render
from orchestrator.reporting.starts import describe_restarts, summarize_starts
from orchestrator.reporting.summary import headline, meanings, summarize_stage
from orchestrator.status.run_status import run_status
from schemas.records.run import Start
from workers.store import RunStore

_MAX_STARTS = 100


class ReportPage:
    """Fills the report's template from a run's status, histories, previews and starts."""

    def __init__(self, store: RunStore, start: Start, histories: Mapping[str, MetricHistory]) -> None:
        self._store = store
        self._start = start
        self._histories = histories
        self._previews = PreviewGallery(store)
        self._stored_start = functools.cache(store.start)
        self._origin = store.origin()
        config = start.config.model_dump(mode="json")
        self._config = yaml.safe_dump(config, sort_keys=False, allow_unicode=True, default_flow_style=None)

    def render(self, *, all_previews: bool) -> bytes:
        histories = {name: history.entries for name, history in self._histories.items()}
        statuses = run_status(self._store, self._start)
        stages = [summarize_stage(status, histories[status.name]) for status in statuses]

        charts = {status.name: stage_charts(histories[status.name], status) for status in statuses}
        limit_points(chart for own in charts.values() for chart in own)
        for name, step in (self._origin.steps if self._origin else {}).items():
            for chart in charts.get(name, []):
                chart.marks.append((step, "fork"))

        # A fork shows its parent's curves, but the time and the restarts are its own.
        numbers = [n for n in self._store.start_numbers() if not self._origin or n > self._origin.starts]
        heartbeats = {name: beat for name, history in self._histories.items() if (beat := history.stage.heartbeat())}
        starts = summarize_starts(list(filter(None, map(self._stored_start, numbers))), histories, heartbeats)
        # If there are too many starts, those without a change are dropped first.
        listed = sorted(starts, key=lambda each: (each is starts[-1], bool(each.start.changes), each.start.number))

        lineages = {name: {entry.id for entry in entries} for name, entries in histories.items()}
        page = render(
            "report",
            name=self._store.name,
            updated=max([self._start.time, *(each.ended for each in starts)]),
            headline=headline(statuses, is_training=any(each.outcome == "running" for each in starts)),
            restarts=describe_restarts(starts),
            origin=self._origin,
            stages=stages,
            meanings=meanings(score.name for stage in stages for score, _ in stage.scores),
            config=self._start.config,
            config_text=self._config,
            previews=self._previews.current(lineages, only_last=not all_previews),
            charts=charts,
            timeline=timeline.timeline(histories, starts),
            timeline_width=timeline.WIDTH,
            starts=sorted(listed[-_MAX_STARTS:], key=lambda each: -each.start.number),
            start_count=len(numbers),
        )
        return page.encode()
