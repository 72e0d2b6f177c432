"""Renders the page of a comparison, with the runs' curves overlaid and their samples side by side."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from PIL import Image

from orchestrator.reporting import charts
from orchestrator.reporting.charts import Chart, Line
from orchestrator.reporting.gallery import Row, embedded
from orchestrator.reporting.history import HistoryEntry
from orchestrator.reporting.rendering import render
from orchestrator.reporting.summary import meanings
from orchestrator.status.comparison import ComparedRun, ComparedScore
from orchestrator.status.scores import is_headline
from schemas.config.evaluation import TRAINING_LOSS

_SAMPLE_BYTES = 1_000_000
_BY_STEP_ONLY = (charts.GRADIENT_NORM, charts.LEARNING_RATE)

Histories = Mapping[str, Sequence[HistoryEntry]]


class ComparedSamples(NamedTuple):
    """Each run's images of the same prompts and seed, or else the reason why it has none."""

    seed: int
    rows: Mapping[str, Sequence[Row]]
    problems: Mapping[str, str]


def render_comparison(
    comparison: Any, runs: Sequence[ComparedRun], histories: Sequence[Histories], samples: ComparedSamples
) -> str:
    by_stage = _overlaid(runs, histories, comparison.scores)
    for stage, own in by_stage.items():
        forks = {run.stages[stage].forked_at for run in comparison.runs if stage in run.stages}
        for chart in own:
            chart.marks = [(step, "fork") for step in sorted(forks - {None})]
    return render(
        "comparison",
        comparison=comparison,
        meanings=meanings(score.name for score in comparison.scores),
        charts=by_stage,
        by_step_only=_BY_STEP_ONLY,
        samples=samples,
        rows=embedded(_side_by_side(samples.rows), _SAMPLE_BYTES),
    )


def _overlaid(
    runs: Sequence[ComparedRun], histories: Sequence[Histories], scores: Sequence[ComparedScore]
) -> dict[str, list[Chart]]:
    """Returns each stage's charts, with a colour for each run. Lines that are mere detail are left out."""
    by_stage = defaultdict[str, dict[str, Chart]](dict)
    for number, (run, history) in enumerate(zip(runs, histories, strict=True)):
        marked = {(s.stage, s.name) for s in scores if (value := s.values[number]) and not value.comparable}
        for stage, status in run.stages.items():
            for own in charts.stage_charts(history[stage], status):
                for line in filter(_is_main, own.lines):
                    name = TRAINING_LOSS if own.title == charts.LOSS and line.score is None else line.score
                    label = run.name if own.title in _BY_STEP_ONLY else f"{run.name}: {line.label}"
                    chart = by_stage[stage].setdefault(own.title, Chart(own.title, []))
                    chart.lines.append(
                        replace(line, label=label + (" *" if (stage, name) in marked else ""), colour=number)
                    )
    charts.limit_points(chart for own in by_stage.values() for chart in own.values())
    for stage, titled in by_stage.items():
        for number, history in enumerate(histories):
            timed = (chart for chart in titled.values() if chart.title not in _BY_STEP_ONLY)
            lines = (line for chart in timed for line in chart.lines if line.colour == number)
            charts.add_training_time(lines, history.get(stage, []))
    return {
        stage: sorted(own.values(), key=lambda chart: chart.title in _BY_STEP_ONLY) for stage, own in by_stage.items()
    }


def _is_main(line: Line) -> bool:
    return line.score is None or (is_headline(line.score) and line.score != "psnr_plain")


def _side_by_side(rows_by_run: Mapping[str, Sequence[Row]]) -> list[Row]:
    """Returns a row for each prompt and stage, with a panel for each run."""
    merged = defaultdict[tuple[int, int, str], dict[str, Sequence[Image.Image]]](dict)
    for run, rows in rows_by_run.items():
        for number, row in enumerate(rows):
            for from_last, (title, images) in enumerate(reversed(list(row.panels.items()))):
                merged[from_last, number, row.prompt][f"{run}: {title}"] = images
    return [Row(key[2], panels) for key, panels in sorted(merged.items())]
