"""The commands that judge a run: `eval` and `report`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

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
from orchestrator.status.scores import StageScore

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
