"""`cascade demo`: data, training and samples, from nothing."""

import importlib.resources
import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from PIL import Image
from rich.color import Color
from rich.style import Style
from rich.text import Text

import orchestrator
from orchestrator.api.outputs import save_picture
from orchestrator.api.sample import draw_samples
from orchestrator.api.sample_files import Grid
from orchestrator.backends import BackendChoice
from orchestrator.cli.demo_data import COLOURS, SHAPES, draw_dataset
from orchestrator.console.text import console, printable
from schemas.errors import UsageError
from workers.store import RunStore

_CONFIG = "demo.yaml"


def run_demo(folder: Path, backend: BackendChoice | None) -> None:
    out = console()
    config = set_up(folder)
    backend = backend or ("ray" if os.name == "posix" else "sequential")
    # "local" keeps a RAY_ADDRESS that happens to be set from sending the demo to a cluster.
    run = orchestrator.train(config, backend=backend, address="local" if backend == "ray" else None)

    prompts = [f"a {colour} {shape}" for shape in SHAPES for colour in COLOURS]
    samples = draw_samples(RunStore.at(run.location), prompts, n=4, seed=0, settings={})
    grid = Grid(samples)
    for batch in samples.batches:
        grid.add(batch)
    save_picture(grid.draw(), folder / "samples.png")
    if out.is_terminal and out.color_system in ("truecolor", "256"):
        pictures = list(grid.panels.values())[-1]
        shown = [prompts.index(prompt) for prompt in ("a red circle", "a green triangle", "a yellow cross")]
        shown = shown[: out.width // (pictures[0].width + 2)]
        out.print(_as_text([prompts[i] for i in shown], [pictures[i * 4] for i in shown]))
    out.print(printable(f"Samples for all {len(prompts)} prompts: {folder / 'samples.png'}"))
    out.print(printable(f'Next: cascade sample {shlex.quote(str(config))} "a blue triangle" -n 4 --out samples'))
    out.print(printable(f"Open the report, with every round's previews and curves: {run.report()}"))


def set_up(folder: Path) -> Path:
    """Writes the config and the data, unless an earlier demo has. Returns the config file."""
    config = folder / _CONFIG
    if not config.exists():
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise UsageError(f"{folder} is in use, and is not a demo's folder. Give a new or empty one.")
        folder.mkdir(parents=True, exist_ok=True)
        config.write_text(importlib.resources.files(__package__).joinpath(_CONFIG).read_text())
    if not (folder / "data").exists():
        draw_dataset(folder / ".drawing")
        (folder / ".drawing").rename(folder / "data")
    return config


def _as_text(prompts: Sequence[str], pictures: Sequence[Image.Image]) -> Text:
    """Pictures side by side, at two pixels a character."""
    text = Text("".join(prompt.ljust(picture.width + 2) for prompt, picture in zip(prompts, pictures, strict=True)))
    for y in range(0, pictures[0].height if pictures else 0, 2):
        text.append("\n")
        for picture in pictures:
            rows = picture.convert("RGB").crop((0, y, picture.width, y + 2)).tobytes()
            colours = [Color.from_rgb(*rows[i : i + 3]) for i in range(0, len(rows), 3)]
            for upper, lower in zip(colours[: picture.width], colours[picture.width :], strict=True):
                text.append("▀", Style(color=upper, bgcolor=lower))
            text.append("  ")
    return text
