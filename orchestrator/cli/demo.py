"""Implements `cascade demo`, which draws a dataset of coloured shapes, trains a cascade on it and samples it."""

import importlib.resources
import os
from pathlib import Path

from PIL import Image

from orchestrator.api.run import Run
from orchestrator.api.sample import SampleOptions, draw_samples
from orchestrator.api.sample_files import Grid
from orchestrator.api.train import train
from orchestrator.backends import BackendChoice
from orchestrator.cli.demo_data import COLOURS, SHAPES, draw_dataset
from schemas.errors import UsageError
from workers.store import RunStore

_CONFIG = "demo.yaml"


def run_demo(folder: Path, backend: BackendChoice | None) -> tuple[Path, Run, dict[str, Image.Image]]:
    """Trains in `folder` and saves samples.png there. Returns the config file, the run and an image of each prompt."""
    config = set_up(folder)
    backend = backend or ("ray" if os.name == "posix" else "sequential")
    # "local" keeps a RAY_ADDRESS that happens to be set from sending the demo to a cluster.
    run = train(config, backend=backend, address="local" if backend == "ray" else None)

    prompts = [f"a {colour} {shape}" for shape in SHAPES for colour in COLOURS]
    samples = draw_samples(RunStore.at(run.location), prompts, SampleOptions(n=4))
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
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise UsageError(f"{folder} is in use, and is not a demo's folder. Give a new or empty one.")
        folder.mkdir(parents=True, exist_ok=True)
        config.write_text(importlib.resources.files(__package__).joinpath(_CONFIG).read_text())
    if not (folder / "data").exists():
        draw_dataset(folder / ".drawing")
        (folder / ".drawing").rename(folder / "data")
    return config
