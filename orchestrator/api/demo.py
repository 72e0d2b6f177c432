"""Implements `cascade demo`, which draws a dataset of coloured shapes, trains a cascade on it and samples it."""

import importlib.resources
import itertools
import os
import random
from pathlib import Path

from PIL import Image, ImageDraw

from orchestrator.api.models import StoredModels
from orchestrator.api.outputs import is_in_use
from orchestrator.api.run import Run
from orchestrator.api.sample import SampleOptions, draw_samples
from orchestrator.api.sample_folder import Grid
from orchestrator.api.train import train
from orchestrator.backends import BackendChoice
from orchestrator.backends.ray.installation import has_ray
from schemas.errors import UsageError
from workers.store import RunStore

_CONFIG = "demo.yaml"

COLOURS = {"red": (225, 45, 45), "green": (45, 190, 70), "blue": (55, 100, 240), "yellow": (245, 215, 45)}
SHAPES = ("circle", "square", "triangle", "cross")

_SIZE = 32
_SUPERSAMPLING = 4
_BACKGROUND = (24, 24, 32)


def run_demo(folder: Path, backend: BackendChoice | None) -> tuple[Path, Run, dict[str, Image.Image]]:
    """Trains in `folder` and saves samples.png there. Returns the config file, the run and an image of each prompt."""
    config = set_up(folder)
    backend = backend or ("ray" if os.name == "posix" and has_ray() else "sequential")
    # "local" keeps a RAY_ADDRESS that happens to be set from sending the demo to a cluster.
    run = train(config, backend=backend, address="local" if backend == "ray" else None)

    prompts = [f"a {colour} {shape}" for shape in SHAPES for colour in COLOURS]
    samples = draw_samples(StoredModels(RunStore.at(run.location)), prompts, SampleOptions(n=4))
    grid = Grid(samples)
    for batch in samples.batches:
        grid.add(batch)
    grid.save(folder / "samples.png")
    last_stage = list(grid.panels.values())[-1]
    return config, run, dict(zip(prompts, last_stage[:: grid.per_prompt], strict=True))


def set_up(folder: Path) -> Path:
    """Writes the config and the data, unless an earlier demo has. Returns the config file."""
    config = folder / _CONFIG
    if not config.exists():
        if is_in_use(folder):
            raise UsageError(f"{folder} is in use, and is not a demo's folder. Give a new or empty one.")
        folder.mkdir(parents=True, exist_ok=True)
        config.write_text(importlib.resources.files(__package__).joinpath(_CONFIG).read_text())
    if not (folder / "data").exists():
        draw_dataset(folder / ".drawing")
        (folder / ".drawing").rename(folder / "data")
    return config


def draw_dataset(folder: Path, per_caption: int = 64) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)
    for colour, shape, number in itertools.product(COLOURS, SHAPES, range(per_caption)):
        name = f"{colour}-{shape}-{number:03d}"
        _draw(shape, COLOURS[colour], rng).save(folder / f"{name}.png")
        (folder / f"{name}.txt").write_text(f"a {colour} {shape}\n")


def _draw(shape: str, colour: tuple[int, int, int], rng: random.Random) -> Image.Image:
    side = _SIZE * _SUPERSAMPLING
    radius = side * rng.uniform(0.28, 0.38)
    x, y = (side * rng.uniform(0.43, 0.57) for _ in range(2))
    left, top, right, bottom = x - radius, y - radius, x + radius, y + radius
    image = Image.new("RGB", (side, side), _BACKGROUND)
    draw = ImageDraw.Draw(image)
    if shape == "circle":
        draw.ellipse((left, top, right, bottom), colour)
    elif shape == "square":
        draw.rectangle((left, top, right, bottom), colour)
    elif shape == "triangle":
        draw.polygon([(x, top), (right, bottom), (left, bottom)], colour)
    else:
        draw.rectangle((left, y - radius / 3, right, y + radius / 3), colour)
        draw.rectangle((x - radius / 3, top, x + radius / 3, bottom), colour)
    return image.reduce(_SUPERSAMPLING)
