"""Defines the app, and the commands that create a run. Each command imports heavy libraries only when it runs."""

import shlex
import sys
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer
from rich.color import Color
from rich.prompt import Prompt
from rich.style import Style
from rich.text import Text

from orchestrator.api import BackendChoice
from orchestrator.cli import cluster_commands, data_commands, doctor_command, experiment_commands, run_commands
from orchestrator.cli.common import (
    BackendOption,
    DeviceOption,
    GpuMemoryOption,
    GpuTypeOption,
    HeadOption,
    SetOption,
    StageOption,
    TrustOption,
    say,
)
from orchestrator.console.text import ForgivingStream, console
from schemas.config.data import CaptionLines
from schemas.config.loading import parse_overrides
from schemas.errors import CascadeError
from schemas.version import VERSION

if TYPE_CHECKING:
    from PIL.Image import Image

_CONFIG = Path("cascade.yaml")

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _show_version(asked: bool) -> None:
    if asked:
        say(f"cascade {VERSION}")
        raise typer.Exit


@app.callback()
def cascade(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Train cascaded diffusion models: a base model, then upsamplers."""


@app.command()
def demo(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="The folder to work in.")] = Path("cascade-demo"),
    backend: Annotated[BackendChoice | None, typer.Option(help="Default: embedded Ray, except on Windows.")] = None,
) -> None:
    """Draw a small captioned dataset, train a two-stage cascade on it, and show the samples."""
    from orchestrator.api.demo import run_demo

    config, run, pictures = run_demo(folder, backend)
    _print_pictures({prompt: pictures[prompt] for prompt in ("a red circle", "a green triangle", "a yellow cross")})
    say(f"Samples for all {len(pictures)} prompts: {folder / 'samples.png'}")
    say(f'Next: cascade sample {shlex.quote(str(config))} "a blue triangle" -n 4 --out samples')
    say(f"Open the report, with every round's previews and curves: {run.report()}")


def _print_pictures(pictures: "dict[str, Image]") -> None:
    """Prints as many pictures as fit side by side, at two pixels a character, if the terminal has enough colours."""
    out = console()
    if not out.is_terminal or out.color_system not in ("truecolor", "256"):
        return
    width, height = next(iter(pictures.values())).size
    shown = list(pictures)[: out.width // (width + 2)]
    text = Text("".join(prompt.ljust(width + 2) for prompt in shown))
    for y in range(0, height, 2):
        text.append("\n")
        for prompt in shown:
            rows = pictures[prompt].convert("RGB").crop((0, y, width, y + 2)).tobytes()
            colours = [Color.from_rgb(*rows[i : i + 3]) for i in range(0, len(rows), 3)]
            for upper, lower in zip(colours[:width], colours[width:], strict=True):
                text.append("▀", Style(color=upper, bgcolor=lower))
            text.append("  ")
    if shown:
        out.print(text)


@app.command()
def init(
    data: Annotated[str, typer.Argument(help="A folder, an archive, a table, a glob or a URL.")],
    out: Annotated[Path, typer.Option(help="The config file to write.")] = _CONFIG,
    pretrained: Annotated[
        list[str] | None,
        typer.Option("--from", metavar="MODEL", help="Fine-tune this pipeline or export. Repeat it for an upscaler."),
    ] = None,
    device: DeviceOption = "auto",
    gpus: Annotated[int | None, typer.Option(help="Size it for this many GPUs, wherever they are.")] = None,
    gpu_memory: GpuMemoryOption = None,
    gpu_type: GpuTypeOption = None,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="As in data.encoding=gbk. Repeatable.")
    ] = None,
) -> None:
    """Write a commented config that suits the data, and this machine or the GPUs given."""
    from orchestrator.api.init import write_config

    is_interactive = sys.stdin and sys.stdin.isatty() and sys.stdout.isatty()
    ask = _ask_caption_lines if is_interactive else None
    overrides = parse_overrides(assignments or [])
    hardware: dict[str, Any] = {"gpus": gpus, "gpu_memory": gpu_memory, "gpu_type": gpu_type}
    write_config(data, out, device, overrides, ask, pretrained=pretrained or (), **hardware)


def _ask_caption_lines(question: str, default: str) -> str:
    say(question)
    return Prompt.ask("caption_lines", choices=list(get_args(CaptionLines)), default=default)


@app.command()
def train(
    config: Annotated[str, typer.Argument(help="A YAML, JSON or TOML file, or the store of a run to resume.")],
    backend: BackendOption = "auto",
    address: HeadOption = None,
    stage: StageOption = None,
    assignments: SetOption = None,
    max_time: Annotated[
        str | None, typer.Option(metavar="TIME", help="Save and exit with 75 after this long: 90s, 1h30m, 01:30:00.")
    ] = None,
    debug: Annotated[
        bool, typer.Option("--debug", help="Run a few steps of each stage here, and write nothing.")
    ] = False,
    trust_code: TrustOption = False,
) -> None:
    """Start or resume a run."""
    overrides = parse_overrides(assignments or [])
    if debug:
        from orchestrator.api.debug import debug as debug_run

        try:
            debug_run(config, stages=stage, overrides=overrides, trust_code=trust_code)
        except (CascadeError, OSError) as error:
            if error.__cause__ or isinstance(error, OSError):  # `main` prints these as one line
                traceback.print_exception(error.__cause__ or error)
            raise
        return
    from orchestrator.api.train import train

    # A closed terminal must not end the run, even if the user's own code prints.
    sys.stdout, sys.stderr = ForgivingStream(sys.stdout), ForgivingStream(sys.stderr)
    train(
        config,
        backend=backend,
        address=address,
        stages=stage,
        overrides=overrides,
        max_time=max_time,
        trust_code=trust_code,
    )


@app.command("import")
def import_checkpoint(
    file: Annotated[Path, typer.Argument(help="A checkpoint of imagen-pytorch or denoising-diffusion-pytorch.")],
    config: Annotated[Path, typer.Option(help="The run to import into, with the model's arguments.")] = _CONFIG,
    stage: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Import only this stage. Repeatable.")] = None,
    assignments: SetOption = None,
) -> None:
    """Turn another trainer's checkpoint into a run."""
    from orchestrator.api.import_checkpoint import import_checkpoint

    import_checkpoint(file, config, stages=stage, overrides=parse_overrides(assignments or []))


app.add_typer(data_commands.app)
app.add_typer(run_commands.app)
app.add_typer(experiment_commands.app)
app.add_typer(cluster_commands.app)
app.add_typer(doctor_command.app)
