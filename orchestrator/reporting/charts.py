"""Lays out the report's curves for SVG. Each has a bounded number of points, however long the run is."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from orchestrator.reporting.history import HistoryEntry
from schemas.config.evaluation import CASCADE_PREFIX
from schemas.records.scores import NOISE_PREFIX, Score

WIDTH, HEIGHT = 360, 190
LEFT, RIGHT, TOP, BOTTOM = 48, 346, 8, 168
_MAX_POINTS = 150
_MAX_DOTS = 30
_MAX_LINES = 8

Points = list[tuple[float, float]]


@dataclass(frozen=True)
class Line:
    """One curve in SVG coordinates, with its last value for the legend."""

    label: str
    last: str
    points: str
    dots: list[tuple[float, float, str]]


@dataclass(frozen=True)
class Chart:
    """One figure. Each tick is a coordinate and a label."""

    title: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def stage_charts(entries: Sequence[HistoryEntry]) -> list[Chart]:
    curves = defaultdict[str, dict[str, Points]](lambda: defaultdict(list))
    points = [point for entry in entries for point in entry.curve]
    # Charts are shown in the order in which they are added here.
    if points:
        curves["Loss"]["training"] = [(step, loss) for step, loss, _, _ in points if loss is not None]
    for entry in entries:
        for score in entry.scores():
            if score.value is not None and (place := _chart_and_line(score)):
                scale = 100 if score.name == "caption_gap" else 1
                curves[place[0]][place[1]].append((entry.step, score.value * scale))
    for entry in entries:
        for name, values in entry.own.items():
            pairs = zip(entry.curve, values, strict=True)
            curves[name]["training"] += [(point[0], value) for point, value in pairs if value is not None]
    curves["Gradient norm"]["mean"] += [(step, norm) for step, _, norm, _ in points if norm is not None]
    curves["Learning rate"]["rate"] += [(step, lr) for step, _, _, lr in points]
    last = entries[-1].step if entries else 0
    return [_chart(title, lines, last) for title, lines in curves.items() if any(lines.values())]


def _chart_and_line(score: Score) -> tuple[str, str] | None:
    """Returns the title of the score's chart and the label of its line, or None if it is not drawn."""
    if score.network:
        what = "the cascade" if score.name.startswith(CASCADE_PREFIX) else "this stage"
        details = (
            f"{score.count:,} samples {'against' if score.reference_count else 'for'} {score.data}, {score.network}"
        )
        return score.name.removeprefix(CASCADE_PREFIX).upper().replace("_SCORE", " score"), f"{what}: {details}"
    if score.name.startswith(NOISE_PREFIX):
        return f"Loss by timestep, on {score.data}", score.name.removeprefix(NOISE_PREFIX)
    return {
        "validation_loss": ("Loss", f"EMA on {score.data}"),
        "caption_gap": ("Loss added by shuffling the captions, %", f"on {score.data}"),
        "psnr": ("PSNR on real input, dB", f"on {score.data}"),
        "psnr_averaged": ("PSNR on real input, dB", f"mean of two, on {score.data}"),
        "psnr_plain": ("PSNR on real input, dB", f"bicubic, on {score.data}"),
        "untrained_loss": None,
    }.get(score.name, (score.name, f"on {score.data}"))


def _downsampled(points: Points, last_step: int) -> Points:
    buckets = defaultdict[int, Points](list)
    for point in points:
        buckets[int(point[0] * _MAX_POINTS // max(last_step, 1))].append(point)
    return [(own[-1][0], sum(value for _, value in own) / len(own)) for own in buckets.values()]


def round_ticks(low: float, high: float) -> list[float]:
    rough = (high - low) / 4
    unit = 10 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    return [number * gap for number in range(math.ceil(low / gap), math.floor(high / gap + 1e-9) + 1)]


def _y_axis(values: Sequence[float], *, may_be_log: bool) -> tuple[Callable[[float], float], list[float]]:
    low, high = min(values), max(values)
    if may_be_log and low > 0 and high > 5 * low:
        decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        factors = (1, 2, 5) if high < 300 * low else (1,)
        ticks = [tick for decade in decades for factor in factors if low <= (tick := factor * 10.0**decade) <= high]
        return lambda value: math.log(value / low) / math.log(high / low), ticks[:: len(ticks) // 8 + 1]
    margin = max(0.05 * (high - low), 0.01 * abs(high)) or 1
    low, high = low - margin, high + margin
    return lambda value: (value - low) / (high - low), round_ticks(low, high)


def _chart(title: str, curves: Mapping[str, Points], last_step: int) -> Chart:
    shown = {label: _downsampled(points, last_step) for label, points in list(curves.items())[-_MAX_LINES:] if points}
    values = [value for points in shown.values() for _, value in points]
    height, ticks = _y_axis(values, may_be_log=title.startswith(("Loss", "Gradient", "FID")) and "%" not in title)

    def x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / max(last_step, 1), 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * height(value), 1)

    lines = [
        Line(
            label,
            f"{curves[label][-1][1]:.4g}",
            " ".join(f"{x(step)},{y(value)}" for step, value in points),
            [(x(s), y(v), f"step {s:,.0f}: {v:.4g}") for s, v in points if len(points) <= _MAX_DOTS],
        )
        for label, points in shown.items()
    ]
    steps = [tick for tick in round_ticks(0, max(last_step, 1)) if tick == int(tick)]
    return Chart(title, lines, [(x(s), f"{s:,.0f}") for s in steps], [(y(t), f"{t:.4g}") for t in ticks])
