"""Sends a stage's metrics to Weights & Biases."""

import contextlib
import importlib.util
import json
import math
from typing import Any

from orchestrator.reporting.history import MetricHistory
from orchestrator.reporting.trackers import score_rows, step_rows
from schemas.config.run import Config, WandbConfig
from schemas.errors import UsageError
from schemas.records.run import Start
from workers.store import RunStore

# Scores arrive after later steps, so they have an axis of their own.
_STEP, _SCORED_STEP, _SCORED_TIME = "step", "scored_step", "scored_time"


def check_installed(config: Config) -> None:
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
