"""Lays out which job ran where and when, and computes how much of the time went into training steps."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from orchestrator.console.text import duration
from orchestrator.reporting.history import HistoryEntry
from schemas.records.run import Start

WIDTH = 1000
_MAX_LANES = 32
EVALUATION = ""  # stands in place of a stage's name

Interval = tuple[float, float]


@dataclass(frozen=True)
class Timeline:
    """The report's timeline, in SVG coordinates from 0 to `WIDTH`."""

    lanes: dict[str, dict[str, list[Interval]]]
    """This holds the left end and width of each bar, by GPU or host and then by stage."""
    marks: dict[int, str]
    total: str
    training_share: float
    """This is the share of the commands' running time in which some stage took steps."""
    shares: dict[str, float]


def _union(intervals: Iterable[Interval], gap: float = 0) -> list[Interval]:
    merged: list[Interval] = []
    for first, last in sorted(intervals):
        if merged and first <= merged[-1][1] + gap:
            merged[-1] = merged[-1][0], max(merged[-1][1], last)
        else:
            merged.append((first, last))
    return merged


def _length(intervals: Iterable[Interval]) -> float:
    return sum(last - first for first, last in _union(intervals))


def _bars(intervals: Iterable[Interval]) -> list[Interval]:
    return [(round(left, 2), round(max(right - left, 0.3), 2)) for left, right in _union(intervals, gap=1)]


def timeline(histories: Mapping[str, Sequence[HistoryEntry]], starts: Mapping[int, Start | None]) -> Timeline | None:
    jobs: list[tuple[str, str, Interval, Sequence[str]]] = []
    marks = [(start.time, f"start {n}") for n, start in starts.items() if start]
    ends: dict[int, float] = {}
    for name, entries in histories.items():
        trained = [entry for entry in entries if entry.kind == "train"]
        for entry in trained:
            jobs.append((name, name, (entry.finished - entry.train_seconds, entry.finished), entry.places))
            jobs += [(name, EVALUATION, (done.started, done.finished), done.places) for done in entry.scored.values()]
            ends[entry.start] = max(ends.get(entry.start, 0), entry.finished)
        for before, entry in itertools.pairwise(trained):
            if before.start == entry.start and before.leader != entry.leader:
                marks.append((entry.started, f"'{name}' goes on with other workers"))
    # The time between commands is left out.
    commands = [(start.time, max(start.time, ends[n])) for n, start in starts.items() if start and n in ends]
    spans = _union([*commands, *(interval for _, _, interval, _ in jobs)])
    elapsed = [0, *itertools.accumulate(last - first for first, last in spans)]
    if not (total := elapsed[-1]):
        return None

    def x(time: float) -> float:
        place = max(bisect.bisect_right(spans, time, key=lambda span: span[0]) - 1, 0)
        first, last = spans[place]
        return (elapsed[place] + max(min(time, last) - first, 0)) / total * WIDTH

    by_place = len({place for *_, places in jobs for place in places}) <= _MAX_LANES
    bars = defaultdict[str, dict[str, list[Interval]]](lambda: defaultdict(list))
    for stage, activity, (first, last), places in jobs:
        for lane in places if places and by_place else [f"workers of {stage}"]:
            bars[lane][activity].append((x(first), x(last)))
    lanes = {lane: {activity: _bars(own) for activity, own in on.items()} for lane, on in sorted(bars.items())}
    shares = {name: _length(job[2] for job in jobs if job[1] == name) / total for name in [*histories, EVALUATION]}
    training = _length(interval for _, activity, interval, _ in jobs if activity != EVALUATION) / total
    return Timeline(lanes, {round(x(time)): text for time, text in sorted(marks)}, duration(total), training, shares)
