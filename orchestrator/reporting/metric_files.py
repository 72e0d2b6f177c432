"""A stage's metrics as JSON Lines and as TensorBoard's events.

They are made from the committed versions, in chapters that are written whole. So whatever was killed or rolled back,
each step stands in them once.
"""

import io
import json
import math
from collections import defaultdict
from collections.abc import Iterable

from orchestrator.reporting.history import Entry, MetricHistory
from orchestrator.reporting.rows import Row, score_rows, step_rows
from schemas.records.run import VersionId
from workers.store.report_files import ReportFiles

_CHAPTER_STEPS = 10_000


def _chapter(entry: Entry) -> int:
    return entry.from_step // _CHAPTER_STEPS * _CHAPTER_STEPS


class MetricFiles:
    def __init__(self, views: ReportFiles, history: MetricHistory) -> None:
        self._views, self._chronicle = views, history
        self._encoded: dict[VersionId, tuple[bytes, bytes]] = {}
        self._checked = False

    def update(self) -> None:
        name, chapters = self._chronicle.name, defaultdict[int, list[Entry]](list)
        for entry in self._chronicle.entries:
            chapters[_chapter(entry)].append(entry)
        stale = {_chapter(entry) for entry in self._chronicle.unsaved}
        if not self._checked:
            stale.update(*(chapters.keys() ^ present for present in self._views.chapters(name)))
        for chapter in sorted(stale):
            if chapter in chapters:
                self._write(chapter, chapters[chapter])
            else:
                self._views.delete_chapter(name, chapter)
        self._checked = True

    def _write(self, chapter: int, entries: list[Entry]) -> None:
        name = self._chronicle.name
        self._encoded = {entry.id: self._encoded.get(entry.id) or self._encode(entry) for entry in entries}
        lines, events = (b"".join(column) for column in zip(*self._encoded.values(), strict=True))
        scores = (
            {"step": entry.step} | score.model_dump(exclude={"basis", "standing"})
            for entry in entries
            for score in entry.scores()
        )
        self._views.write_metrics(name, chapter, lines, _lines(scores))
        scored = _events(row for entry in entries for row in score_rows(entry))
        self._views.write_events(name, chapter, _events(None) + events, _events(None) + scored)

    def _encode(self, entry: Entry) -> tuple[bytes, bytes]:
        rows = step_rows(self._chronicle, entry)
        return _lines({"step": row.step, **row.values} for row in rows), _events(rows)


def _lines(rows: Iterable[object]) -> bytes:
    return "".join(f"{json.dumps(row)}\n" for row in rows).encode()


def _events(rows: Iterable[Row] | None) -> bytes:
    """None gives the beginning of a file."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    file = io.BytesIO()
    writer = RecordWriter(file)
    if rows is None:
        writer.write(Event(file_version="brain.Event:2").SerializeToString())
    for row in rows or ():
        event = Event(wall_time=row.time, step=row.step)
        for tag, value in row.values.items():
            event.summary.value.add(tag=tag, simple_value=math.nan if value is None else value)
        writer.write(event.SerializeToString())
    return file.getvalue()
