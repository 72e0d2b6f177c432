"""Tells in words what each start of a run did and how it ended, from its checkpoints and its last heartbeats."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from orchestrator.console.text import counted, duration
from orchestrator.reporting.history import HistoryEntry
from orchestrator.status.heartbeat import is_alive
from schemas.errors import some
from schemas.records.run import Heartbeat, Start

Outcome = Literal["running", "killed", "failed", "stopped", "done"]
_ENDINGS: dict[Outcome | None, str] = {
    "killed": "It was killed, or lost its machine, after about {}.",
    "failed": "It failed after {}.",
    "stopped": "It stopped after {}.",
    "done": "It finished after {}.",
    "running": "It has been running for {}.",
    None: "It ran for at least {}.",
}


@dataclass(frozen=True)
class StartSummary:
    start: Start
    outcome: Outcome | None
    """It is None if the start has left no heartbeat."""
    ended: float
    """The time of its last sign of life."""
    saved: dict[str, int]
    """The last step that it committed of each stage."""
    lost: dict[str, int]
    """The steps that it had reported beyond those."""
    restarts: list[tuple[float, str]]
    """When a stage went on with other workers, and a sentence that says so."""

    @property
    def trains(self) -> bool:
        return bool(self.start.from_steps or self.saved)

    def sentences(self) -> list[str]:
        if self.start.backend == "import":
            return ["It imported another trainer's checkpoint."]
        if not self.trains:
            return ["It saved nothing." if self.start.from_steps is None else "It only recorded settings."]
        said = []
        if begun := self.start.from_steps:
            said.append(f"It resumed {_at_steps(begun, 'at')}." if any(begun.values()) else "It began at step 0.")
        said.append(f"It saved {_at_steps(self.saved, 'up to')}." if self.saved else "It has saved no checkpoint.")
        if self.restarts:
            said.append(f"Its workers changed for {some(text for _, text in self.restarts)}.")
        said.append(_ENDINGS[self.outcome].format(duration(self.ended - self.start.time)))
        if self.lost:
            steps = " and ".join(f"{counted(count, 'step')} of {name}" for name, count in self.lost.items())
            said.append(f"That lost at least {steps}.")
        return said


def _at_steps(steps: Mapping[str, int], preposition: str) -> str:
    return " and ".join(f"{name} {preposition} step {step:,}" for name, step in steps.items())


def summarize_starts(
    starts: Sequence[Start], histories: Mapping[str, Sequence[HistoryEntry]], heartbeats: Mapping[str, Heartbeat]
) -> list[StartSummary]:
    """`heartbeats` are the stages' present ones. Those of earlier starts are in the records of later starts."""
    beats = defaultdict[int, dict[str, Heartbeat]](dict)
    for found in [*(start.earlier_heartbeats for start in starts), heartbeats]:
        for name, beat in found.items():
            beats[beat.start][name] = beat
    jobs = defaultdict[int, dict[str, list[HistoryEntry]]](lambda: defaultdict(list))
    for name, entries in histories.items():
        for entry in entries:
            if entry.kind == "train":
                jobs[entry.start][name].append(entry)
    living = {beat.start for beat in heartbeats.values() if is_alive(beat)}
    return [_summary(start, jobs[start.number], beats[start.number], start.number in living) for start in starts]


def _summary(
    start: Start, jobs: Mapping[str, Sequence[HistoryEntry]], beats: Mapping[str, Heartbeat], is_living: bool
) -> StartSummary:
    begun = start.from_steps or {}
    saved = {name: entries[-1].step for name, entries in jobs.items()}
    for name, beat in beats.items():  # a rollback may have taken its checkpoints out of the history
        if beat.saved_step > saved.get(name, begun.get(name, 0)):
            saved[name] = beat.saved_step
    outcome = _outcome(beats.values(), is_living)
    unsaved = {name: beat.step - saved.get(name, begun.get(name, 0)) for name, beat in beats.items()}
    times = [start.time, *(beat.time for beat in beats.values()), *(entries[-1].finished for entries in jobs.values())]
    restarts = [
        (after.started, f"{name} at step {after.from_step:,}")
        for name, entries in jobs.items()
        for before, after in itertools.pairwise(entries)
        if before.leader != after.leader
    ]
    lost = {name: count for name, count in unsaved.items() if count > 0 and outcome != "running"}
    return StartSummary(start, outcome, max(times), saved, lost, sorted(restarts))


def _outcome(beats: Iterable[Heartbeat], is_living: bool) -> Outcome | None:
    states = {beat.state for beat in beats}
    if states & {"running", "waiting"}:
        return "running" if is_living else "killed"
    gravest_first: tuple[Outcome, ...] = ("failed", "stopped", "done")
    return next((outcome for outcome in gravest_first if outcome in states), None)


def describe_restarts(summaries: Sequence[StartSummary]) -> str:
    """Returns a few sentences for the top of the report, or nothing if training has never been interrupted."""
    trained = [summary for summary in summaries if summary.trains]
    killed = [summary for summary in trained if summary.outcome == "killed"]
    said = []
    if len(trained) > 1:
        said.append(f"It has been restarted {_times(len(trained) - 1)}.")
    if killed:
        in_vain = sum(not summary.saved for summary in killed)
        before_saving = f", {_times(in_vain)} before it had saved anything new" if in_vain else ""
        said.append(f"It was killed {_times(len(killed))}{before_saving}.")
    if changes := sum(len(summary.restarts) for summary in trained):
        said.append(f"A stage went on with other workers {_times(changes)}.")
    return " ".join(said)


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count:,} times"
