"""The commands that look at a run, or look after it. None of them needs torch."""

import dataclasses
import json
import time
from typing import Annotated

import typer
from rich.filesize import decimal

from orchestrator.cli.common import JsonOption, RunArgument, open_run, print_table, say
from orchestrator.cli.result_commands import print_scores
from orchestrator.console.text import counted, duration
from orchestrator.status.scores import headlines
from schemas.errors import RunError

app = typer.Typer()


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
