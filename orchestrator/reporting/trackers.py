"""Writes a stage's metrics as JSON Lines and TensorBoard events, and sends them to Weights & Biases.

The files are made from the committed checkpoints, in chunks that are written whole. So each step appears in them
exactly once, whatever was killed or rolled back.
"""

import contextlib
import importlib.util
import io
import json
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from orchestrator.reporting.history import HistoryEntry, MetricHistory, step_metrics
from schemas.config.data import VALIDATION
from schemas.config.run import Config, WandbConfig
from schemas.errors import UsageError
from schemas.records.run import Start, VersionId
from schemas.records.scores import Score
from workers.store import RunStore
from workers.store.report_files import ReportFiles

_CHUNK_STEPS = 10_000
# Scores arrive after later steps, so in W&B they have an axis of their own.
_STEP, _SCORED_STEP, _SCORED_TIME = "step", "scored_step", "scored_time"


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


def check_wandb_installed(config: Config) -> None:
    if config.wandb and not importlib.util.find_spec("wandb"):
        raise UsageError("wandb: needs the extra: pip install '.[wandb]'. Or remove the key.")


class WandbRun:
    """Logs one stage to a W&B run of its own, which every start continues."""

    def __init__(self, settings: WandbConfig, store: RunStore, start: Start, history: MetricHistory) -> None:
        import wandb

        self._files = store.reports
        self._history = history
        name = history.name
        self._run: Any = wandb.init(
            project=settings.project,
            entity=settings.entity,
            group=settings.group or store.name,
            name=name,
            id=f"{store.run_id()}-{name}"[:64],
            resume="allow",
            reinit="create_new",
            config=start.config.stage(name).model_dump(mode="json"),
            allow_val_change=True,
            settings=wandb.Settings(silent=True, console="off", x_disable_stats=True, x_disable_meta=True),
        )
        self._run.define_metric("*", step_metric=_SCORED_STEP, step_sync=False)
        for metric in ("loss", "grad_norm", "lr"):
            self._run.define_metric(metric, step_metric=_STEP)
        # Online, the server knows what it has received. Offline, the store records what was logged.
        known: Any = self._run.summary
        if self._run.offline:
            known = {}
            with contextlib.suppress(ValueError):
                known = json.loads(self._files.read_state(name, "wandb") or b"")
        self._sent = {key: known.get(key) or 0 for key in (_STEP, _SCORED_TIME)}

    def update(self) -> None:
        sent = dict(self._sent)
        for entry in self._history.entries:
            if entry.step > self._sent[_STEP]:
                for row in step_rows(self._history, entry):
                    if row.step > self._sent[_STEP]:
                        self._log(row.values | {_STEP: row.step})
            for row in score_rows(entry):
                if row.time > sent[_SCORED_TIME]:
                    self._log(row.values | {_SCORED_STEP: row.step, _SCORED_TIME: row.time})
        if self._sent != sent:
            self._files.write_state(self._history.name, "wandb", json.dumps(self._sent).encode())

    def _log(self, values: dict[str, Any]) -> None:
        self._run.log({key: math.nan if value is None else value for key, value in values.items()})
        self._sent = {key: max(last, values.get(key, 0)) for key, last in self._sent.items()}

    def close(self) -> None:
        self._run.finish()
