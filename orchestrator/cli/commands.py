"""The commands that train and use a cascade. Heavy libraries are imported by the commands that need them."""

import importlib.metadata
import sys
import traceback
from pathlib import Path
from typing import Annotated

import typer

import orchestrator
from orchestrator.api.outputs import check_file, check_outside_data, check_samples_folder, save_picture
from orchestrator.api.run import open_store
from orchestrator.backends import BackendChoice
from orchestrator.cli import cluster_commands, data_commands, run_commands
from orchestrator.cli.common import (
    AtOption,
    AverageOption,
    BackendOption,
    ConfigArgument,
    DeviceOption,
    ForceOption,
    HeadOption,
    RawOption,
    RunArgument,
    SetOption,
    StageOption,
    TrustOption,
    open_run,
    say,
    warn,
)
from orchestrator.console.progress import Display
from orchestrator.console.text import ForgivingStream, counted
from schemas.config.loading import parse_overrides
from schemas.config.stage import Sampler
from schemas.errors import CascadeError, UsageError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _check_folder(out: Path) -> None:
    if any(path.exists() and not path.is_dir() for path in (out, *out.parents)):
        raise UsageError(f"--out: {out} is a file, or lies inside one. Give a folder.")


def _show_version(asked: bool) -> None:
    if asked:
        say(f"cascade {importlib.metadata.version('cascade-trainer')}")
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
    data: Annotated[str, typer.Argument(help="A folder, an archive, a table, a glob or a URL.")],
    out: Annotated[Path, typer.Option(help="The config file to write.")] = Path("cascade.yaml"),
    device: DeviceOption = "auto",
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="As in data.encoding=gbk. Repeatable.")
    ] = None,
) -> None:
    """Write a commented config that suits the data and this machine."""
    from orchestrator.cli.init import write_config

    for line in write_config(data, out, device, parse_overrides(assignments or [])):
        say(line)


@app.command()
def train(
    config: ConfigArgument,
    backend: BackendOption = "auto",
    address: HeadOption = None,
    stage: StageOption = None,
    assignments: SetOption = None,
    max_time: Annotated[
        str | None, typer.Option(metavar="TIME", help="Save and exit with 75 after this long: 90s, 1h30m, 01:30:00.")
    ] = None,
    debug: Annotated[
        bool, typer.Option("--debug", help="A few steps of each stage, here, with tracebacks. Writes nothing.")
    ] = False,
) -> None:
    """Start or resume a run."""
    overrides = parse_overrides(assignments or [])
    if debug:
        try:
            orchestrator.debug(config, stages=stage, overrides=overrides)
        except (CascadeError, OSError) as error:
            if error.__cause__ or isinstance(error, OSError):  # `main` prints these as one line
                traceback.print_exception(error.__cause__ or error)
            raise
        return
    # The user's own code may print too.
    sys.stdout, sys.stderr = ForgivingStream(sys.stdout), ForgivingStream(sys.stderr)
    orchestrator.train(config, backend=backend, address=address, stages=stage, overrides=overrides, max_time=max_time)


@app.command("import")
def import_checkpoint(
    file: Annotated[Path, typer.Argument(help="A checkpoint of imagen-pytorch or denoising-diffusion-pytorch.")],
    config: Annotated[Path, typer.Option(help="The run to import into, with the model's arguments.")] = Path(
        "cascade.yaml"
    ),
    stage: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Import only this stage. Repeatable.")] = None,
    assignments: SetOption = None,
) -> None:
    """Turn another trainer's checkpoint into a run."""
    orchestrator.import_checkpoint(file, config, stages=stage, overrides=parse_overrides(assignments or []))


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
    embeddings: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Text embeddings in place of prompts: .npy or .safetensors.")
    ] = None,
    grid: Annotated[Path | None, typer.Option(metavar="FILE", help="Also save one labelled PNG of all stages.")] = None,
    at: AtOption = None,
    raw: RawOption = False,
    average: AverageOption = 1,
    device: DeviceOption = "auto",
    trust_code: TrustOption = False,
    force: ForceOption = False,
) -> None:
    """Draw images through the cascade, or a part of it."""
    from orchestrator.api.sample import draw_samples

    _check_folder(out)
    store, config = open_store(run)
    configs = [store.current_start().config, config]
    check_samples_folder(out, configs, force=force)
    if grid:
        check_file(grid, "--grid", "picture", force=force)
        if not grid.resolve().is_relative_to(out.resolve()):
            check_outside_data(grid, "--grid", configs)
    samples = draw_samples(
        store,
        prompts or [],
        n=n,
        seed=seed,
        settings={"steps": steps, "guidance": guidance, "sampler": sampler},
        from_stage=from_stage,
        image=image,
        to_stage=to_stage,
        embeddings=embeddings,
        device=device,
        config=config,
        at=at or (),
        raw=raw,
        average=average,
        trust_code=trust_code,
    )
    for note in samples.notes:
        warn(note)

    from orchestrator.api.sample_files import Grid, save_samples

    sheet = Grid(samples) if grid else None
    with Display() as display:
        reached = save_samples(samples, out, sheet, display.sampling)
        display.clear()
    through = " -> ".join(f"{name} (step {step:,})" for name, step in reached.items())
    say(f"Wrote {counted(len(samples.prompts) * n, 'image')} to {out}, from {through}.")
    if grid and sheet:
        save_picture(sheet.draw(), grid)
        part = f", with the first {sheet.per_prompt} of each prompt" if sheet.per_prompt < n else ""
        say(f"Wrote the grid to {grid}{part}.")


@app.command()
def export(
    run: RunArgument,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write to.")],
    format: Annotated[
        str, typer.Option(help="safetensors: DIR/<stage>.safetensors. diffusers: a pipeline in DIR/<stage>/.")
    ] = "safetensors",
    at: AtOption = None,
    raw: RawOption = False,
    average: AverageOption = 1,
    force: ForceOption = False,
    trust_code: TrustOption = False,
) -> None:
    """Write each stage's EMA weights."""
    _check_folder(out)
    for path in open_run(run, trust_code=trust_code).export(
        out, format=format, at=at or (), raw=raw, average=average, force=force
    ):
        say(f"Wrote {path}")


app.add_typer(data_commands.app)
app.add_typer(run_commands.app)
app.add_typer(cluster_commands.app)
