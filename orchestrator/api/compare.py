"""Implements `compare`, which sets runs side by side. It only reads them."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, PrivateAttr

from orchestrator.api.outputs import check_file
from orchestrator.api.run import Run, load
from orchestrator.api.wording import python_api
from orchestrator.console.notebook import framed_page
from orchestrator.console.text import duration, printable
from orchestrator.reporting.history import HistoryEntry, MetricHistory
from orchestrator.startup.config_diff import differing_keys
from orchestrator.status.comparison import ComparedRun, ComparedScore, compare_scores
from orchestrator.status.run_status import run_status
from schemas.config.loading import ConfigSource
from schemas.errors import UsageError
from schemas.records.run import StageState


class StageProgress(BaseModel):
    state: StageState
    step: int
    steps: int | None
    train_seconds: float
    forked_at: int | None


class RunSummary(BaseModel):
    name: str
    location: str
    stages: dict[str, StageProgress]


class Comparison(BaseModel):
    """Several runs side by side. Its fields are the keys of `compare --json`, and its lists follow `runs`."""

    runs: list[RunSummary]
    keys: dict[str, list[Any]]
    """The config keys that differ. A run that lacks one has None."""
    scores: list[ComparedScore]

    _opened: Sequence[Run] = PrivateAttr()
    _compared: Sequence[ComparedRun] = PrivateAttr()
    _histories: Sequence[dict[str, list[HistoryEntry]]] = PrivateAttr()

    def stage_names(self) -> list[str]:
        return list(dict.fromkeys(name for run in self.runs for name in run.stages))

    def key_rows(self) -> list[tuple[str, list[str]]]:
        def as_text(value: Any) -> str:
            return "-" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

        return [(key, list(map(as_text, values))) for key, values in self.keys.items()]

    def tables(self) -> list[tuple[list[str], list[list[str]]]]:
        """Returns the headers and rows of a table of the keys, and of one for each stage."""
        names = [run.name for run in self.runs]
        keys = [[key, *values] for key, values in self.key_rows()] or [["(none differs)", *[""] * len(names)]]
        return [(["key", *names], keys), *(([stage, *names], self._score_rows(stage)) for stage in self.stage_names())]

    def __str__(self) -> str:
        blocks = []
        for headers, rows in self.tables():
            widths = [max(map(len, column)) for column in zip(headers, *rows, strict=True)]
            blocks.append("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in (headers, *rows)))
        return printable("\n\n".join([*blocks, *self.notes()]))

    def _score_rows(self, stage: str) -> list[list[str]]:
        """Returns a stage's progress and scores as rows of text, each beginning with its label."""
        stages = [run.stages.get(stage) for run in self.runs]
        rows = [
            ["step", *(f"{own.step:,} ({own.state})" if own else "-" for own in stages)],
            ["training time", *(duration(own.train_seconds) if own else "-" for own in stages)],
        ]
        if any(own and own.forked_at is not None for own in stages):
            rows.insert(
                1, ["forked at", *("-" if not own or own.forked_at is None else f"{own.forked_at:,}" for own in stages)]
            )
        for score in (score for score in self.scores if score.stage == stage):
            marks = [" *" if own and not own.comparable else "" for own in score.values]
            pairs = list(zip(score.values, marks, strict=True))
            rows.append([score.label, *(score.figure(own.value) + mark if own else "-" for own, mark in pairs)])
            if any(own and own.best_step not in (None, own.step) for own in score.values):
                best = (
                    f"{score.figure(own.best_value)} at {own.best_step:,}{mark}"
                    if own and own.best_step is not None
                    else "-"
                    for own, mark in pairs
                )
                rows.append(["  best", *best])
        return rows

    def notes(self) -> list[str]:
        """Returns a sentence for each reason why some of a run's scores are marked."""
        labels = defaultdict[tuple[str, str, str], list[str]](list)
        for score in self.scores:
            for run, own in zip(self.runs, score.values, strict=True):
                if own and own.why_not:
                    labels[run.name, score.stage, own.why_not].append(score.label)
        return [
            f"* The stage {stage} of {run} is not comparable by {' or '.join(names)}, as {why}."
            for (run, stage, why), names in labels.items()
        ]

    def page(self) -> str:
        from orchestrator.api.compared_samples import same_samples
        from orchestrator.reporting.comparison_page import render_comparison

        return render_comparison(self, self._compared, self._histories, same_samples(self._opened, self._compared))

    @python_api
    def save(self, out: str | os.PathLike[str], *, force: bool = False) -> None:
        """Writes the page, with the curves overlaid and the same prompts and seeds from each run."""
        check_file(Path(out), "--out", "comparison", force=force)
        page = self.page()
        Path(out).parent.mkdir(parents=True, exist_ok=True)
        Path(out).write_bytes(page.encode())

    def _repr_html_(self) -> str:
        return framed_page(f"A comparison of {', '.join(run.name for run in self.runs)}", self.page())


@python_api
def compare(*runs: Run | ConfigSource | Sequence[Run | ConfigSource], trust_code: bool = False) -> Comparison:
    """Compares runs, each given as a `Run`, a store or a config. They may also be given as one list."""
    given: list[Any] = [run for each in runs for run in (each if isinstance(each, list | tuple) else [each])]
    if len(given) < 2:
        raise UsageError("A comparison needs at least two runs. Give their stores or their configs.")
    opened = [run if isinstance(run, Run) else load(run, trust_code=trust_code) for run in given]
    locations = [run.location for run in opened]
    if twice := next((location for location in locations if locations.count(location) > 1), None):
        raise UsageError(f"{twice} is given twice. Name each run once, by its store if they share a config.")

    compared, histories, summaries = [], [], []
    for run, name in zip(opened, _short_names(locations), strict=True):
        start = run.store.current_start()
        stages = {status.name: status for status in run_status(run.store, start)}
        compared.append(ComparedRun(name, run.store, start, stages))
        histories.append({stage: _entries(MetricHistory(run.store, stage)) for stage in stages})
        origin = run.store.origin()
        progress = {
            stage: StageProgress(
                **status.model_dump(include={"state", "step", "steps"}),
                train_seconds=sum(entry.train_seconds for entry in histories[-1][stage]),
                forked_at=origin.steps.get(stage) if origin else None,
            )
            for stage, status in stages.items()
        }
        summaries.append(RunSummary(name=name, location=run.location, stages=progress))
    keys = differing_keys([run.start.config for run in compared])
    comparison = Comparison(runs=summaries, keys=keys, scores=compare_scores(compared))
    comparison._opened, comparison._compared, comparison._histories = opened, compared, histories
    return comparison


def _entries(history: MetricHistory) -> list[HistoryEntry]:
    history.update()
    return history.entries


def _short_names(locations: Sequence[str]) -> list[str]:
    """Returns as few of the paths' last parts as tell them apart."""
    paths = [re.split(r"[/\\]", location) for location in locations]

    def name_of(path: list[str]) -> str:
        is_unique = (n for n in range(1, len(path)) if sum(other[-n:] == path[-n:] for other in paths) == 1)
        return "/".join(path[-next(is_unique, len(path)) :])

    return list(map(name_of, paths))
