"""Turns histories into the lines that a page's charts draw, each with a bounded number of points."""

import bisect
import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from orchestrator.reporting.history import HistoryEntry
from orchestrator.status.run_status import StageStatus
from schemas.config.evaluation import CASCADE_PREFIX
from schemas.records.checkpoints import RECENT_STEPS
from schemas.records.scores import NOISE_PREFIX, Figure

LOSS, GRADIENT_NORM, LEARNING_RATE = "Loss", "Gradient norm", "Learning rate"
TRAINING = "training"
_PSNR = "PSNR on real input, dB"
_CAPTION_GAP = "Caption gap, %"
_MAX_POINTS_A_PAGE = 40_000
_MIN_POINTS, _MAX_POINTS = 100, 1000
_MAX_LINES = 8


@dataclass
class Line:
    """One curve. The page's script gets these fields as JSON."""

    label: str
    steps: list[int] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    from_step: int | None = None
    """It is set if each value is a mean of the steps since the point before. The first mean begins after this step."""
    score: str | None = None
    best_step: int | None = None
    latest: tuple[float, str] | None = None
    """The value and the words that the readout shows at rest, if not those of the last point."""
    seconds: list[float] = field(default_factory=list)
    """The training time at each point, which only a comparison has."""
    colour: int | None = None

    def add(self, step: int, value: float | None) -> None:
        if value is not None:
            self.steps.append(step)
            self.values.append(float(f"{value:.6g}"))


@dataclass
class Chart:
    title: str
    lines: list[Line]
    marks: list[tuple[int, str]] = field(default_factory=list)
    """Steps to draw a line at, with their labels."""

    @property
    def may_be_log(self) -> bool:
        return self.title.startswith((LOSS, GRADIENT_NORM, "FID"))


def stage_charts(entries: Sequence[HistoryEntry], status: StageStatus) -> list[Chart]:
    """Returns a stage's charts in the order in which they are shown, with all the points that the history has."""
    lines = defaultdict[str, dict[str, Line]](dict)
    trained = [entry for entry in entries if entry.curve]
    first_step = trained[0].from_step if trained else 0

    def line(title: str, label: str, from_step: int | None = None) -> Line:
        if label not in lines[title]:
            lines[title][label] = Line(label, from_step=from_step)
        return lines[title][label]

    training = line(LOSS, TRAINING, first_step)
    if status.recent_loss is not None:
        training.latest = status.recent_loss, f"mean of the last {min(RECENT_STEPS, status.step):,} steps"
    for entry in entries:
        for score in entry.scores():
            if place := _chart_and_line(score):
                scale = 100 if score.name == "caption_gap" else 1
                line(*place).add(entry.step, score.value and score.value * scale)
    for latest in status.scores:
        if place := _chart_and_line(latest):
            line(*place).score = latest.name
            line(*place).best_step = latest.best_step
    for entry in trained:
        for name, values in entry.own.items():
            for point, value in zip(entry.curve, values, strict=True):
                line(name, TRAINING, entry.from_step).add(point[0], value)
    for step, loss, norm, rate in (point for entry in trained for point in entry.curve):
        training.add(step, loss)
        line(GRADIENT_NORM, "before clipping", first_step).add(step, norm)
        line(LEARNING_RATE, "rate").add(step, rate)
    charts = [Chart(title, [each for each in own.values() if each.steps][-_MAX_LINES:]) for title, own in lines.items()]
    return [chart for chart in charts if chart.lines]


def _chart_and_line(score: Figure) -> tuple[str, str] | None:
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
        "validation_loss": (LOSS, "validation" if score.data == "validation" else f"validation, on {score.data}"),
        "caption_gap": (_CAPTION_GAP, f"on {score.data}"),
        "psnr": (_PSNR, f"on {score.data}"),
        "psnr_averaged": (_PSNR, f"mean of two, on {score.data}"),
        "psnr_plain": (_PSNR, f"bicubic, on {score.data}"),
        "untrained_loss": None,
    }.get(score.name, (score.name, f"on {score.data}"))


def limit_points(charts: Iterable[Chart]) -> None:
    """Thins out the lines of one page, so that its size does not grow with the run."""
    charts = list(charts)
    count = sum(len(chart.lines) for chart in charts)
    most = min(max(_MAX_POINTS_A_PAGE // max(count, 1), _MIN_POINTS), _MAX_POINTS)
    for chart in charts:
        longest = max(line.steps[-1] - (line.from_step or 0) for line in chart.lines)  # so that all get the same bins
        chart.lines = [
            _thinned(line, most) if line.from_step is None else binned(line, most, longest) for line in chart.lines
        ]


def _thinned(line: Line, most: int) -> Line:
    """Keeps exact values, among them the first, the best and the last."""
    stride = math.ceil(len(line.steps) / most)
    wanted = {line.steps[0], line.steps[-1], line.best_step, *line.steps[stride - 1 :: stride]}
    kept = [index for index, step in enumerate(line.steps) if step in wanted]
    return replace(line, steps=[line.steps[i] for i in kept], values=[line.values[i] for i in kept])


def binned(line: Line, most: int, span: int) -> Line:
    """Merges the means into bins of about equal width, of which `span` steps get at most `most`.

    A narrow bin is mostly noise, and would look like a jump.
    """
    assert line.from_step is not None
    widths = [after - before for before, after in itertools.pairwise([line.from_step, *line.steps])]
    total = sum(widths)
    least = max(0.75 * statistics.median(widths), span / most, min(span // _MIN_POINTS, RECENT_STEPS))
    result = replace(line, steps=[], values=[])
    width = done = 0
    weighted = 0.0
    for step, value, own in zip(line.steps, line.values, widths, strict=True):
        width += own
        done += own
        weighted += value * own
        if done == total or min(width, total - done) >= least:
            result.add(step, weighted / width)
            width = 0
            weighted = 0.0
    return result


def add_training_time(lines: Iterable[Line], entries: Sequence[HistoryEntry]) -> None:
    """Sets `seconds` to the time that the stage had spent in steps, taking each job's steps as equally long."""
    jobs = [entry for entry in entries if entry.kind == "train"]
    ends = [job.step for job in jobs]
    elapsed = list(itertools.accumulate(job.train_seconds for job in jobs))

    def seconds_at(step: int) -> float:
        if not jobs or step <= jobs[0].from_step:
            return 0
        index = min(bisect.bisect_left(ends, step), len(jobs) - 1)
        job = jobs[index]
        return round(elapsed[index] - job.train_seconds * (job.step - step) / (job.step - job.from_step), 3)

    for line in lines:
        line.seconds = list(map(seconds_at, line.steps))
