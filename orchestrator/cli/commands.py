"""Each command's arguments and output. Heavy libraries are imported by the commands that need them."""

import importlib.metadata
import json
import time
from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table

import orchestrator
from orchestrator.backends import BackendChoice
from orchestrator.run import open_store
from orchestrator.terminal import console, counted, duration, printable
from schemas.config import DeviceChoice
from schemas.config_file import parse_overrides
from schemas.errors import UsageError
from schemas.stage import Sampler

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="A run's store (a folder or URL), or its config.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON alone.")]


def _say(text: str) -> None:
    console().print(printable(text))


def _warn(text: str) -> None:
    console(stderr=True).print(printable(text), style="yellow")


def _print_table(headers: list[str], rows: list[list[str]]) -> None:
    table = Table(*headers, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(printable, row))
    out = console()
    if not out.is_terminal:
        out.width = 1000  # a log or a pipe gets whole lines
    out.print(table)


def _check_folder(out: Path) -> None:
    if any(path.exists() and not path.is_dir() for path in (out, *out.parents)):
        raise UsageError(f"--out: {out} is a file, or lies inside one. Give a folder.")


def _show_version(asked: bool) -> None:
    if asked:
        _say(f"cascade {importlib.metadata.version('cascade-trainer')}")
        raise typer.Exit


@app.callback()
def cascade(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Train cascaded diffusion models: a base UNet, then upsamplers."""


@app.command()
def demo(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="Where all of it goes.")] = Path("cascade-demo"),
    backend: Annotated[BackendChoice | None, typer.Option(help="Default: embedded Ray, except on Windows.")] = None,
) -> None:
    """Draw a small captioned data set, train a two-stage cascade on it, and show the samples."""
    from orchestrator.cli.demo import run_demo

    run_demo(folder, backend)


@app.command()
def init(
    data: Annotated[Path, typer.Argument(help="A folder of images.")],
    out: Annotated[Path, typer.Option(help="The config file to write.")] = Path("cascade.yaml"),
) -> None:
    """Write a commented config that suits the data and this machine."""
    from orchestrator.cli.init import write_config

    for line in write_config(data, out):
        _say(line)


@app.command()
def train(
    config: Annotated[Path, typer.Argument(help="A YAML, JSON or TOML file.")],
    backend: Annotated[BackendChoice, typer.Option(help="auto: Ray with an address or several GPUs.")] = "auto",
    address: Annotated[str | None, typer.Option(help="A Ray cluster's HOST:PORT. Default: RAY_ADDRESS.")] = None,
    stage: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Train only this stage. Repeatable.")] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="As in stages.base.steps=2000. Repeatable."),
    ] = None,
) -> None:
    """Start or resume a run."""
    overrides = parse_overrides(assignments or [])
    orchestrator.train(config, backend=backend, address=address, stages=stage, overrides=overrides)


@app.command()
def status(run: RunArgument, as_json: JsonOption = False) -> None:
    """Show each stage's step and state."""
    stages = orchestrator.load(run).status()
    if as_json:
        print(json.dumps({"format": 1, "stages": [stage.model_dump() for stage in stages]}))
        return
    if not stages:
        _say("No stage has started yet.")
        return
    rows = [[s.name, s.state, f"{s.step:,}", f"{s.steps:,}" if s.steps else "?", _loss(s.loss)] for s in stages]
    _print_table(["stage", "state", "step", "of", "loss"], rows)
    for stage in stages:
        if stage.error:
            _say(f"\n'{stage.name}' failed: {stage.error}")


def _loss(loss: float | None) -> str:
    return "-" if loss is None else f"{loss:.4f}"


@app.command()
def history(run: RunArgument, as_json: JsonOption = False) -> None:
    """List the published versions."""
    versions = orchestrator.load(run).history()
    if as_json:
        shown = {"from_step", "step", "loss", "started", "finished", "train_seconds", "workers"}
        for version in versions:
            print(json.dumps({"stage": version.stage, "version": version.number} | version.model_dump(include=shown)))
        return
    rows = [
        [
            version.stage,
            str(version.number),
            f"{version.from_step:,}-{version.step:,}",
            _loss(version.loss),
            time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(version.finished)),
            duration(version.train_seconds),
            str(len(version.workers)),
        ]
        for version in versions
    ]
    _print_table(["stage", "version", "steps", "loss", "finished", "took", "workers"], rows)


@app.command()
def sample(
    run: RunArgument,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the PNGs and metadata.jsonl.")],
    prompts: Annotated[list[str] | None, typer.Argument(metavar="[PROMPT]...", help="Default: the previews'.")] = None,
    n: Annotated[int, typer.Option("-n", help="Images for each prompt.")] = 1,
    seed: Annotated[int, typer.Option(help="The same seed and prompt give the same noise.")] = 0,
    steps: Annotated[int | None, typer.Option(help="Denoising steps. Default: each stage's own.")] = None,
    guidance: Annotated[float | None, typer.Option(help="1 for none. Default: each stage's own.")] = None,
    sampler: Annotated[Sampler | None, typer.Option(help="Default: each stage's own.")] = None,
    from_stage: Annotated[str | None, typer.Option("--from", metavar="STAGE", help="Begin at this upsampler.")] = None,
    image: Annotated[Path | None, typer.Option(metavar="FILE", help="The image that --from enlarges.")] = None,
    to_stage: Annotated[str | None, typer.Option("--to", metavar="STAGE", help="End at this stage.")] = None,
    grid: Annotated[Path | None, typer.Option(metavar="FILE", help="Also save one labelled PNG of all stages.")] = None,
    device: Annotated[DeviceChoice, typer.Option(help="Where to compute.")] = "auto",
) -> None:
    """Draw images through the cascade, or a part of it."""
    from orchestrator.samples import draw_samples

    _check_folder(out)
    store, _ = open_store(run)
    samples = draw_samples(
        store,
        prompts or [],
        n=n,
        seed=seed,
        settings={"steps": steps, "guidance": guidance, "sampler": sampler},
        from_stage=from_stage,
        image=image,
        to_stage=to_stage,
        device=device,
    )
    for note in samples.notes:
        _warn(note)
    through = " -> ".join(f"{name} (step {drawn.version.step:,})" for name, drawn in samples.stages.items())
    _say(f"Wrote {counted(len(samples.save(out)), 'image')} to {out}, from {through}.")
    if grid:
        grid.parent.mkdir(parents=True, exist_ok=True)
        samples.grid().save(grid, "PNG")
        _say(f"Wrote the grid to {grid}.")


@app.command()
def export(
    run: RunArgument,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write to.")],
    format: Annotated[str, typer.Option(help="safetensors: DIR/<stage>.safetensors.")] = "safetensors",
) -> None:
    """Write each stage's EMA weights."""
    _check_folder(out)
    opened = orchestrator.load(run)
    for path in opened.export(out, format=format):
        _say(f"Wrote {path}")
    for stage in opened.status():
        if not stage.step:
            _warn(f"Left out '{stage.name}', which is not trained yet.")
