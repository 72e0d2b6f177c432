"""Writes a stage's metrics as JSON Lines and TensorBoard events.

The files are made from the committed checkpoints, in chunks that are written whole. So each step appears in them
exactly once, whatever was killed or rolled back.
"""

import io
import json
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from orchestrator.reporting.history import HistoryEntry, MetricHistory, step_metrics
from schemas.config.data import VALIDATION
from schemas.records.run import VersionId
from schemas.records.scores import Score
from workers.store.report_files import ReportFiles

_CHUNK_STEPS = 10_000


class Row(NamedTuple):
    step: int
    time: float
    values: dict[str, Any]


def step_rows(history: MetricHistory, entry: HistoryEntry) -> list[Row]:
    """Returns a row for each step of the entry. Their times are spread evenly over the job."""
    steps = step_metrics(history.stage, history.stage.version(entry.id.number))
    seconds_per_step = entry.train_seconds / max(len(steps), 1)
    rows = []
    for s in steps:
        values = {"loss": s.loss, "grad_norm": s.grad_norm, "lr": s.lr}
        values |= {f"train/{name}": value for name, value in s.metrics.items()}
        rows.append(Row(s.step, entry.finished - (entry.step - s.step) * seconds_per_step, values))
    return rows


def score_rows(entry: HistoryEntry) -> list[Row]:
    """Returns a row for each kind of evaluation of the entry."""
    found = (entry.scored[kind] for kind in entry.due if kind in entry.scored)
    return [Row(entry.step, scored.finished, {_tag(s): s.value for s in scored.scores}) for scored in found]


def _tag(score: Score) -> str:
    if score.network:
        return f"{score.name}/{score.data}, {score.network.rstrip('/').rpartition('/')[2]}, {score.count} samples"
    return score.name if score.data == VALIDATION else f"{score.name}/{score.data}"


def _chunk(entry: HistoryEntry) -> int:
    return entry.from_step // _CHUNK_STEPS * _CHUNK_STEPS


class MetricFiles:
    """Rewrites the chunks of a stage's JSON Lines and TensorBoard files that have changed or are missing."""

    def __init__(self, files: ReportFiles, history: MetricHistory) -> None:
        self._files = files
        self._history = history
        self._encoded: dict[VersionId, tuple[bytes, bytes]] = {}
        self._checked = False

    def update(self) -> None:
        name = self._history.name
        chunks = defaultdict[int, list[HistoryEntry]](list)
        for entry in self._history.entries:
            chunks[_chunk(entry)].append(entry)
        stale = {_chunk(entry) for entry in self._history.unsaved}
        if not self._checked:
            stale.update(*(chunks.keys() ^ present for present in self._files.chunks(name)))
        for chunk in sorted(stale):
            if chunk in chunks:
                self._write(chunk, chunks[chunk])
            else:
                self._files.delete_chunk(name, chunk)
        self._checked = True

    def _write(self, chunk: int, entries: list[HistoryEntry]) -> None:
        name = self._history.name
        self._encoded = {entry.id: self._encoded.get(entry.id) or self._encode(entry) for entry in entries}
        lines, events = (b"".join(column) for column in zip(*self._encoded.values(), strict=True))
        scores = (
            {"step": entry.step} | score.model_dump(exclude={"basis", "standing"})
            for entry in entries
            for score in entry.scores()
        )
        self._files.write_metrics(name, chunk, lines, _lines(scores))
        scored = _events(row for entry in entries for row in score_rows(entry))
        header = _events([], header=True)
        self._files.write_events(name, chunk, header + events, header + scored)

    def _encode(self, entry: HistoryEntry) -> tuple[bytes, bytes]:
        rows = step_rows(self._history, entry)
        return _lines({"step": row.step, **row.values} for row in rows), _events(rows)


def _lines(rows: Iterable[object]) -> bytes:
    return "".join(f"{json.dumps(row)}\n" for row in rows).encode()


def _events(rows: Iterable[Row], *, header: bool = False) -> bytes:
    """Encodes rows as TensorBoard events. With `header`, they follow the record that begins a file."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    file = io.BytesIO()
    writer = RecordWriter(file)
    if header:
        writer.write(Event(file_version="brain.Event:2").SerializeToString())
    for row in rows:
        event = Event(wall_time=row.time, step=row.step)
        for tag, value in row.values.items():
            event.summary.value.add(tag=tag, simple_value=math.nan if value is None else value)
        writer.write(event.SerializeToString())
    return file.getvalue()
