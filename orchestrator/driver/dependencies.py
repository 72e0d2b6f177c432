"""Works out which checkpoints of other stages a stage's next job needs, and whether they exist."""

import math
from collections.abc import Mapping

from orchestrator.scheduler import Stage
from orchestrator.status.heartbeat import is_alive
from orchestrator.status.run_status import StageStatus, run_status
from schemas.records.run import Start
from workers.store import RunStore

_POLL_SECONDS = 2
# A command that trains the needed stage on another machine may start a little later than this one.
_ABANDONED_TIMEOUT_SECONDS = 120


class Dependencies:
    """Resolves `needs` to the steps of other stages that a job loads, and checks that those are committed."""

    def __init__(self, store: RunStore, start: Start, stages: Mapping[str, Stage]) -> None:
        """`stages` are those that this command trains. The store is polled for the others."""
        self._store = store
        self._start = start
        self._stages = stages
        self._others: dict[str, StageStatus] = {}
        self._polled = -math.inf
        self._idle_since: dict[str, float] = {}

    def steps_for(self, stage: Stage) -> dict[str, int]:
        round_ = stage.plan.rounds_done(stage.reached) + 1
        names = self._start.config.stage(stage.name).needed
        return {name: min(self._start.needed_step(stage.name, round_, name), self._end(name)) for name in names}

    def missing_needs(self, stage: Stage, now: float) -> dict[str, int]:
        if stage.finished:
            return {}
        if self._not_reached(stage).keys() - self._stages.keys() and now - self._polled >= _POLL_SECONDS:
            self._poll(now)
        return self._not_reached(stage)

    def is_abandoned(self, name: str, now: float) -> bool:
        """Returns whether no other command is training a stage that this command leaves out."""
        return now - self._idle_since.get(name, now) > _ABANDONED_TIMEOUT_SECONDS

    def _not_reached(self, stage: Stage) -> dict[str, int]:
        return {name: step for name, step in self.steps_for(stage).items() if self._committed(name) < step}

    def _committed(self, name: str) -> int:
        if name in self._stages:
            return self._stages[name].committed
        return self._others[name].step if name in self._others else 0

    def _end(self, name: str) -> int:
        """Returns the stage's last step, which early stopping may have lowered."""
        if name in self._stages:
            return self._stages[name].plan.steps
        known = self._others.get(name)
        return known.step if known and known.stopped_early else self._start.plans[name].steps

    def _poll(self, now: float) -> None:
        self._polled = now
        self._others = {s.name: s for s in run_status(self._store, self._start) if s.name not in self._stages}
        for name in self._others:
            beat = self._store.stage(name).heartbeat()
            if beat and beat.state in ("running", "waiting") and is_alive(beat):
                self._idle_since.pop(name, None)
            else:
                self._idle_since.setdefault(name, now)
