"""Defines the commands that work with more than one run: `fork` and `compare`."""

import json
import shlex
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.api.run import load
from orchestrator.cli.common import (
    AtOption,
    ForceOption,
    JsonOption,
    RunArgument,
    TrustOption,
    print_record,
    print_table,
    say,
    warn,
)
from schemas.config.code import is_instance
from schemas.log import log_to

app = typer.Typer()


@app.command()
def fork(
    run: RunArgument,
    to: Annotated[str, typer.Option(metavar="STORE", help="The new run's store: a new folder or URL.")],
    at: AtOption = None,
) -> None:
    """Start a new run from a kept checkpoint, with its optimizer state, its step and its position in the data."""
    new = load(run).fork(to, at=at or ())
    targets = [plugin.target for plugin in new.store.current_start().config.plugins().values()]
    if any(is_instance(target) or target.startswith("__main__:") for target in targets):
        say("Next: give `orchestrator.train` the parent's config, with its Python objects, and this `store`.")
    else:
        say(f"Next: cascade train {shlex.quote(new.location)}{' --trust-code' if targets else ''} --set KEY=VALUE")


@app.command()
def compare(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="The runs' stores or configs.")],
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a page of curves and samples.")] = None,
    as_json: JsonOption = False,
    trust_code: TrustOption = False,
    force: ForceOption = False,
) -> None:
    """Show the settings that differ between runs, and their scores side by side."""
    from orchestrator.api.compare import compare as compare_runs

    comparison = compare_runs(runs, trust_code=trust_code)
    if out:
        with log_to((lambda record: warn(record.getMessage())) if as_json else print_record):
            comparison.save(out, force=force)
    if as_json:
        print(json.dumps({"format": 1} | comparison.model_dump(mode="json")))
        return
    for number, (headers, rows) in enumerate(comparison.tables()):
        if number:
            say("")
        print_table(headers, rows)
    for note in comparison.notes():
        say(f"\n{note}")
    if out:
        say(f"\nCurves and samples: {out}")
