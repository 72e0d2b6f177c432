"""The commands that judge a run: `eval` and `report`."""

import dataclasses
import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from orchestrator.cli.common import (
    AtOption,
    AverageOption,
    DeviceOption,
    ForceOption,
    JsonOption,
    RawOption,
    RunArgument,
    TrustOption,
    open_run,
    print_table,
    say,
)
from orchestrator.console.text import counted, duration
from orchestrator.status.scores import StageScore, headlines
from schemas.errors import RunError

app = typer.Typer()


def print_scores(scores: Sequence[StageScore]) -> None:
    def row(score: StageScore) -> list[str]:
        swept = ", ".join(f"{key} {value:g}" for key, value in score.sampling.items())
        return [
            score.stage,
            f"{score.step:,}",
            score.name,
            swept,
            score.figure(score.value),
            score.best(),
            score.behind(),
        ]

    table = [["stage", "step", "score", "with", "value", "best", "from"], *map(row, scores)]
    columns = [column for column in zip(*table, strict=True) if any(column[1:])]
    headers, *rows = map(list, zip(*columns, strict=True))
    print_table(headers, rows)


@app.command("eval")
def evaluate(
    run: RunArgument,
    stage: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Default: every stage. Repeatable.")] = None,
    on: Annotated[
        str | None, typer.Option(metavar="SET", help="A validation set, train, or the data's test split.")
    ] = None,
    data: Annotated[str | None, typer.Option(metavar="PATH", help="A test set in a folder, archive or URL.")] = None,
    metric: Annotated[
        list[str] | None, typer.Option(metavar="fid|kid", help="Default: the config's. Repeatable.")
    ] = None,
    samples: Annotated[int | None, typer.Option(help="For FID and KID.")] = None,
    network: Annotated[str | None, typer.Option(help="inception, or a transformers vision model.")] = None,
    guidance: Annotated[list[float] | None, typer.Option(help="Repeat it to sweep.")] = None,
    noise_level: Annotated[list[int] | None, typer.Option(help="The upsamplers'. Repeat it to sweep.")] = None,
    at: AtOption = None,
    raw: RawOption = False,
    average: AverageOption = 1,
    device: DeviceOption = "auto",
    trust_code: TrustOption = False,
    as_json: JsonOption = False,
) -> None:
    """Measure a run without training it."""
    scores = open_run(run, trust_code=trust_code).evaluate(
        stage or (),
        on=on,
        data=data,
        metrics=metric or None,
        samples=samples,
        network=network,
        guidance=guidance or (),
        noise_levels=noise_level or (),
        at=at or (),
        raw=raw,
        average=average,
        device=device,
        quiet=False,
    )
    if as_json:
        rows = [score.model_dump(exclude={"best_step", "best_value", "best_is_kept"}) for score in scores]
        print(json.dumps({"format": 1, "scores": rows}))
    else:
        print_scores(scores)


@app.command()
def report(
    run: RunArgument,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write it here, and leave the store alone.")] = None,
    force: ForceOption = False,
) -> None:
    """Bring the store's report.html, metrics files and TensorBoard files up to date."""
    say(f"Report: {open_run(run).report(out, force=force)}")


def _loss(loss: float | None) -> str:
    return "-" if loss is None else f"{loss:.4f}"


@app.command()
def status(run: RunArgument, as_json: JsonOption = False) -> None:
    """Show each stage's step and state, its latest scores, and what they say about it."""
    stages = open_run(run).status()
    if as_json:
        print(json.dumps({"format": 1, "stages": [stage.model_dump() for stage in stages]}))
        return
    if not stages:
        say("No stage has started yet.")
        return
    rows = [[s.name, s.state, f"{s.step:,}", f"{s.steps:,}" if s.steps else "?", _loss(s.loss)] for s in stages]
    print_table(["stage", "state", "step", "of", "loss"], rows)
    if scores := headlines(score for stage in stages for score in stage.scores):
        say("")
        print_scores(scores)
    for stage in stages:
        for verdict in stage.diagnosis:
            say(f"\n'{stage.name}' {verdict.text}")
        if stage.scores and not stage.diagnosis:
            say(f"\n'{stage.name}' {stage.without_a_verdict()}")
        if stage.stopped_early:
            say(f"\n'{stage.name}' stopped early: {stage.stopped_early}.")
        if stage.waiting_for:
            say(f"\n'{stage.name}' waits for {stage.waiting_for}.")


@app.command()
def history(
    run: RunArgument,
    as_json: JsonOption = False,
    abandoned: Annotated[bool, typer.Option("--all", help="Add those that a rollback or damage left behind.")] = False,
) -> None:
    """List the published versions."""
    versions = open_run(run).history(abandoned=abandoned)
    if as_json:
        shown = {
            "kind",
            "from_step",
            "step",
            "loss",
            "skipped_steps",
            "started",
            "finished",
            "train_seconds",
            "workers",
            "needs",
        }
        for version in versions:
            names = {
                "stage": version.stage,
                "version": version.number,
                "parent": version.parent and version.parent.number,
            }
            print(json.dumps(names | version.model_dump(include=shown, exclude={"workers": {"__all__": {"node"}}})))
        return
    rows = [
        [
            version.stage,
            str(version.number),
            f"{version.from_step:,}-{version.step:,}"
            if version.kind == "train"
            else f"{version.step:,} ({version.kind})",
            _loss(version.loss),
            time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(version.finished)),
            duration(version.train_seconds),
            str(len(version.workers)),
        ]
        for version in versions
    ]
    print_table(["stage", "version", "steps", "loss", "finished", "took", "workers"], rows)


@app.command()
def verify(run: RunArgument, as_json: JsonOption = False) -> None:
    """Check a whole run against its checksums. Exits with 1 if it is damaged."""
    result = open_run(run).verify()
    if as_json:
        print(json.dumps({"ok": result.ok} | dataclasses.asdict(result)))
    else:
        for line in [*(f"Damaged: {p}" for p in result.problems), *(f"Left behind: {note}" for note in result.notes)]:
            say(line)
        say(f"Checked {counted(result.versions, 'version')}; {counted(result.files, 'file')} match their checksums.")
    if not result.ok:
        raise RunError(
            f"The run has {counted(len(result.problems), 'problem')}. "
            "`cascade train` falls back past a damaged version, and trains those steps again."
        )


@app.command()
def rollback(
    run: RunArgument,
    stage: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Default: every stage. Repeatable.")] = None,
    version: Annotated[int | None, typer.Option(help="The version to go back to.")] = None,
    step: Annotated[int | None, typer.Option(help="The step to go back to.")] = None,
) -> None:
    """Make an earlier version the latest (by default, the one before). Nothing is deleted."""
    for new in open_run(run).rollback(stage or (), version=version, step=step):
        copied = new.parent.number if new.parent else None
        say(f"'{new.stage}' is back at step {new.step:,}: version {new.number} is a copy of version {copied}.")


@app.command()
def gc(run: RunArgument, dry_run: Annotated[bool, typer.Option("--dry-run", help="Delete nothing.")] = False) -> None:
    """Delete the weights that `keep` does not spare, and what killed writers left behind."""
    collected = open_run(run).gc(dry_run=dry_run)
    for name, numbers in collected.versions.items():
        if numbers:
            say(f"{name}: version{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}")
    versions = counted(sum(map(len, collected.versions.values())), "version")
    say(
        f"{'Would delete' if dry_run else 'Deleted'} the weights of {versions} ({decimal(collected.bytes)}), "
        f"and {counted(collected.leftovers, 'leftover')}."
    )
