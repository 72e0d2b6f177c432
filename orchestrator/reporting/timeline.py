"""Lays out which job ran where and when, and computes how much of the time went into training steps."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from orchestrator.console.text import duration
from orchestrator.reporting.history import HistoryEntry
from orchestrator.reporting.starts import StartSummary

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
    killed: list[Interval]
    """These bars reach from the last result of a start to its being killed."""
    total: str
    training_share: float
    """This is the share of the commands' running time in which some stage took steps that were saved."""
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


def timeline(histories: Mapping[str, Sequence[HistoryEntry]], starts: Sequence[StartSummary]) -> Timeline | None:
    """Lays out these starts, from their records to their last signs of life. The time between them is left out."""
    starts = [each for each in starts if each.trains]
    numbers = {each.start.number for each in starts}
    jobs: list[tuple[str, str, Interval, Sequence[str]]] = []
    for name, entries in histories.items():
        for entry in (entry for entry in entries if entry.kind == "train" and entry.start in numbers):
            jobs.append((name, name, (entry.finished - entry.train_seconds, entry.finished), entry.places))
            jobs += [(name, EVALUATION, (done.started, done.finished), done.places) for done in entry.scored.values()]
    marks = [(each.start.time, f"start {each.start.number}") for each in starts]
    marks += [(time, f"other workers for {text}") for each in starts for time, text in each.restarts]
    spans = _union([*((each.start.time, each.ended) for each in starts), *(interval for _, _, interval, _ in jobs)])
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
    results = sorted([*(last for _, _, (_, last), _ in jobs), *(each.start.time for each in starts)])
    deaths = (each.ended for each in starts if each.outcome == "killed")
    killed = _bars((x(results[bisect.bisect_right(results, time) - 1]), x(time)) for time in deaths)
    labels = {round(x(time)): text for time, text in sorted(marks)}
    return Timeline(lanes, labels, killed, duration(total), training, shares)
