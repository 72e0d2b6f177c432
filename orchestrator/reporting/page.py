"""Renders `report.html`, a page that needs no other file. The same state of a run gives the same bytes."""

import base64
import functools
import importlib.resources
import io
import shlex
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import jinja2
import yaml
from PIL import Image

from orchestrator.console.text import printable
from orchestrator.reporting import charts, timeline
from orchestrator.reporting.history import MetricHistory
from orchestrator.status.run_status import run_status
from orchestrator.status.scores import headlines
from schemas.records.checkpoints import VersionId
from schemas.records.previews import Preview
from schemas.records.run import Start
from workers.store import RunStore

_PREVIEWS_AT_EACH_END = 4
_MAX_PREVIEWS_BETWEEN = 24
_MAX_PREVIEW_BYTES = 60_000
_MAX_SIZE = (1200, 1600)
_MAX_STARTS = 100


@dataclass(frozen=True)
class PreviewImage:
    """A preview as the page embeds it. `picture` is a data URL."""

    record: Preview
    width: int
    picture: str


class PreviewGallery:
    """Chooses and compresses the previews for the report's slider, bounding both their number and their size."""

    def __init__(self, store: RunStore) -> None:
        self._store = store
        self._records: dict[str, Preview | None] = {}
        self._images: dict[str, PreviewImage | None] = {}

    def current(self, lineages: Mapping[str, Collection[VersionId]]) -> list[PreviewImage]:
        """Returns the previews to show, without those of checkpoints that a rollback has left behind."""
        by_round = self._store.preview_names()

        def name_of(round_: int) -> str | None:
            for name in by_round[round_]:
                record = self._records[name] = self._records.get(name) or self._store.preview(name)
                if record and all(v in lineages.get(stage, [v]) for stage, v in record.versions.items()):
                    return name
            return None

        rounds = sorted(by_round)
        while rounds and name_of(rounds[-1]) is None:
            rounds.pop()
        # The stride is a power of two, so that the choice changes little from round to round.
        stride = 1 << (len(rounds) // _MAX_PREVIEWS_BETWEEN).bit_length()
        ends = [*rounds[:_PREVIEWS_AT_EACH_END], *rounds[-_PREVIEWS_AT_EACH_END:]]
        chosen = sorted({*ends, *rounds[stride - 1 :: stride]})
        names = filter(None, map(name_of, chosen))
        self._images = {name: self._images.get(name) or self._encode(name) for name in names}
        return list(filter(None, self._images.values()))

    def _encode(self, name: str) -> PreviewImage | None:
        try:
            picture = Image.open(io.BytesIO(self._store.preview_picture(name) or b""), formats=["PNG"]).convert("RGB")
        except (OSError, Image.DecompressionBombError):
            return None
        picture.thumbnail(_MAX_SIZE)
        width = picture.width
        record = self._records[name]
        while True:
            for quality in (85, 60):
                picture.save(file := io.BytesIO(), "WEBP", quality=quality, method=2)
                if file.tell() <= _MAX_PREVIEW_BYTES:
                    url = f"data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}"
                    return PreviewImage(record, width, url) if record else None
            picture.thumbnail((picture.width * 3 // 4 + 1, picture.height * 3 // 4 + 1))


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["utc"] = lambda seconds: time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(seconds))
    environment.filters["thousands"] = lambda number: f"{number:,}"
    environment.filters["command"] = shlex.join
    source = importlib.resources.files(__package__).joinpath("page.html.jinja").read_text("utf-8")
    return environment.from_string(source)


class ReportPage:
    """Fills the page's template from a run's status, histories, previews and starts."""

    def __init__(self, store: RunStore, start: Start, histories: Mapping[str, MetricHistory]) -> None:
        self._store = store
        self._start = start
        self._histories = histories
        self._previews = PreviewGallery(store)
        self._stored_start = functools.cache(store.start)
        config = start.config.model_dump(mode="json")
        self._config = yaml.safe_dump(config, sort_keys=False, allow_unicode=True, default_flow_style=None)

    def render(self) -> bytes:
        histories = {name: history.entries for name, history in self._histories.items()}
        starts = {number: self._stored_start(number) for number in self._store.start_numbers()}
        readable = [start for start in starts.values() if start]
        # If there are too many starts, those without a change are dropped first.
        listed = sorted(readable, key=lambda start: (start is readable[-1], bool(start.changes), start.number))
        page = _template().render(
            name=self._store.name,
            updated=max([self._start.time, *(entries[-1].finished for entries in histories.values() if entries)]),
            stages=run_status(self._store, self._start),
            config=self._start.config,
            config_text=self._config,
            headlines=headlines,
            previews=self._previews.current({name: {e.id for e in entries} for name, entries in histories.items()}),
            charts={name: charts.stage_charts(entries) for name, entries in histories.items()},
            frame=charts,
            timeline=timeline.timeline(histories, starts),
            timeline_width=timeline.WIDTH,
            starts=sorted(listed[-_MAX_STARTS:], key=lambda start: -start.number),
            start_count=len(starts),
        )
        return printable(page).encode()
