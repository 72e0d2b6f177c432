"""Sends a run's steps and scores to Weights & Biases, from a thread of its own, which may wait on the network."""

import contextlib
import functools
import importlib.util
import json
import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from orchestrator.reporting.history import MetricHistory
from orchestrator.reporting.metric_files import score_rows, step_rows
from schemas.config.run import Config, WandbConfig
from schemas.errors import UsageError
from schemas.log import muted
from schemas.records.run import Start
from workers.store import RunStore

# Scores arrive after later steps, so they have an axis of their own.
_STEP, _SCORED_STEP, _SCORED_TIME = "step", "scored_step", "scored_time"
# By default W&B waits 90 s to begin, and for ever to finish. The next start sends whatever it has missed.
_INIT_SECONDS = 15
_FINISH_SECONDS = 30
_SECONDS_BETWEEN_TRIES = 60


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
        run_id = f"{store.run_id()}-{name}"[:64]
        quiet: dict[str, Any] = {"silent": True, "console": "off", "x_disable_stats": True, "x_disable_meta": True}
        try:
            self._run: Any = wandb.init(
                project=settings.project,
                entity=settings.entity,
                group=settings.group or store.name,
                name=name,
                id=run_id,
                resume="allow",
                reinit="create_new",
                config=start.config.stage(name).model_dump(mode="json"),
                allow_val_change=True,
                settings=wandb.Settings(
                    init_timeout=_INIT_SECONDS, finish_timeout=_FINISH_SECONDS, finish_timeout_raises=True, **quiet
                ),
            )
        except wandb.errors.CommError:
            # The id would stay "in use" in this process. `wandb.teardown` frees it too, but ends the user's own runs.
            wandb.setup().ensure_service().inform_finish(run_id)
            raise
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
        self._history.update()
        self._history.unsaved.clear()  # the reporter saves its own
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


class WandbLogger(threading.Thread):
    """Updates each stage's `WandbRun` on request. A failure only causes a warning."""

    def __init__(
        self, settings: WandbConfig, store: RunStore, start: Start, stages: Sequence[str], warn: Callable[[str], None]
    ) -> None:
        super().__init__(daemon=True)
        self._stages = stages
        self._store = store
        self._open = functools.partial(WandbRun, settings, store, start)
        self._warn = warn
        self._runs: dict[str, WandbRun] = {}
        self._changed = threading.Event()
        self._ending = threading.Event()
        self._is_failing = False

    def request_update(self, *, last: bool = False) -> None:
        if last:
            self._ending.set()
        self._changed.set()

    @muted()  # the driver reports the same damage and outages
    def run(self) -> None:
        ending = False
        while not ending:
            self._changed.wait()
            self._changed.clear()
            ending = self._ending.is_set()
            if not self._attempt(self._update):
                ending = self._ending.is_set()  # it has only just failed, so the exit does not wait for another try
                self._changed.set()
                self._ending.wait(_SECONDS_BETWEEN_TRIES)
        self._attempt(self._close)

    def _update(self) -> None:
        for name in self._stages:
            if name not in self._runs:
                self._runs[name] = self._open(MetricHistory(self._store, name))
            self._runs[name].update()

    def _close(self) -> None:
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda run: run.close(), self._runs.values()))

    def _attempt(self, action: Callable[[], None]) -> bool:
        try:
            action()
        except Exception as error:
            if not self._is_failing:
                cause = " ".join(str(error).split()).rstrip(".") or repr(error)
                self._warn(f"Could not update Weights & Biases: {cause}. It catches up in this or the next `train`.")
            self._is_failing = True
            return False
        self._is_failing = False
        return True
