"""Writes a stage's metrics as JSON Lines and TensorBoard events.

The files are made from the committed checkpoints, in chunks that are written whole. So each step appears in them
exactly once, whatever was killed or rolled back.
"""

import contextlib
import io
import json
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from orchestrator.reporting.history import HistoryEntry, MetricHistory, rounded_mean, step_metrics
from schemas.config.data import VALIDATION
from schemas.records.checkpoints import VersionId
from schemas.records.scores import Figure, Score
from workers.store.report_files import ReportFiles

_CHUNK_STEPS = 10_000


class Row(NamedTuple):
    step: int
    time: float
    values: dict[str, Any]


def step_rows(history: MetricHistory, entry: HistoryEntry) -> list[Row]:
    steps = step_metrics(history.stage, history.stage.version(entry.id.number))
    values = {}
    for s in steps:
        values[s.step] = {"loss": s.loss, "grad_norm": s.grad_norm, "lr": s.lr}
        values[s.step] |= {f"train/{name}": value for name, value in s.metrics.items()}
    return _timed(entry, values)


def _timed(entry: HistoryEntry, values: dict[int, dict[str, Any]]) -> list[Row]:
    """Returns a row for each step. Their times are spread evenly over the job."""
    seconds_per_step = entry.train_seconds / max(len(values), 1)
    return [Row(step, entry.finished - (entry.step - step) * seconds_per_step, row) for step, row in values.items()]


def _rows_written(entry: HistoryEntry, written: dict[int, dict[str, Any]]) -> list[Row] | None:
    """Returns the entry's rows from those of an earlier start's file, unless they are missing or are another job's."""
    values = {step: written.get(step, {}) for step in range(entry.from_step + 1, entry.step + 1)}
    if not all(isinstance(row.get("loss", ""), float | None) for row in values.values()):
        return None
    before = entry.from_step
    for step, loss, *_ in entry.curve:
        if rounded_mean([values[each]["loss"] for each in range(before + 1, step + 1) if each in values]) != loss:
            return None
        before = step
    return _timed(entry, values) if before == entry.step else None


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
        # After a restart, the chunk's file saves reading every checkpoint that it already covers.
        written = {} if entries[0].id in self._encoded else self._read_steps(chunk)
        self._encoded = {entry.id: self._encoded.get(entry.id) or self._encode(entry, written) for entry in entries}
        lines, events = (b"".join(column) for column in zip(*self._encoded.values(), strict=True))
        scores = (
            {"step": entry.step} | score.model_dump(include=set(Figure.model_fields))
            for entry in entries
            for score in entry.scores()
        )
        self._files.write_metrics(name, chunk, lines, _lines(scores))
        scored = _events(row for entry in entries for row in score_rows(entry))
        header = _events([], header=True)
        self._files.write_events(name, chunk, header + events, header + scored)

    def _read_steps(self, chunk: int) -> dict[int, dict[str, Any]]:
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):  # it is then made anew
            rows = map(json.loads, (self._files.read_steps(self._history.name, chunk) or b"").splitlines())
            return {row.pop("step"): row for row in rows}
        return {}

    def _encode(self, entry: HistoryEntry, written: dict[int, dict[str, Any]]) -> tuple[bytes, bytes]:
        rows = _rows_written(entry, written) or step_rows(self._history, entry)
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
