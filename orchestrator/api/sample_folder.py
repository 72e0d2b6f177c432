"""Saves the images of `sample` in a folder, with their metadata and a labelled grid."""

import contextlib
import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image

from orchestrator.api.models import Models
from orchestrator.api.outputs import check_file, check_folder, check_outside_data, check_samples_folder, save_picture
from orchestrator.api.sample import SampleOptions, Samples, draw_samples
from orchestrator.console.progress import Display
from orchestrator.console.text import counted
from schemas.log import logger
from workers.data.sources.files import METADATA_FILE, SAMPLES_MARKER

if TYPE_CHECKING:
    from workers.sampling.sample import StageSamples

_MAX_GRID_IMAGES = 256


def sample_to_folder(
    models: Models, prompts: list[str], options: SampleOptions, out: Path, grid: Path | None, *, force: bool
) -> None:
    """Saves samples in the folder `out`, and a labelled grid of all stages in the file `grid`."""
    check_folder(out)
    configs = [models.start.config, models.config] if models.store else []
    check_samples_folder(out, configs, force=force)
    if grid:
        check_file(grid, "--grid", "picture", force=force)
        if not grid.resolve().is_relative_to(out.resolve()):
            check_outside_data(grid, "--grid", configs)
    samples = draw_samples(models, prompts, options)
    overview = Grid(samples) if grid else None
    with Display() as display:
        steps = save_samples(samples, out, overview, display.sampling)
        display.clear()
    stages = " -> ".join(f"{name} (step {step:,})" for name, step in steps.items())
    logger.info(f"Wrote {counted(len(samples.prompts) * options.n, 'image')} to {out}, from {stages}.")
    if overview and grid:
        overview.save(grid)
        part = f", with the first {overview.per_prompt} of each prompt" if overview.per_prompt < options.n else ""
        logger.info(f"Wrote the grid to {grid}{part}.")


class Grid:
    """A labelled picture of samples. It has a panel for each stage, with the first images of each prompt."""

    def __init__(self, samples: Samples) -> None:
        self._samples = samples
        self.per_prompt = min(samples.per_prompt, max(_MAX_GRID_IMAGES // len(samples.prompts), 1))
        self.panels: dict[str, list[Image.Image]] = {}
        self._seen = 0

    def add(self, batch: "Mapping[str, StageSamples]") -> None:
        from workers.jobs.preview import panel_title

        for name, drawn in batch.items():
            panel = self.panels.setdefault(panel_title(name, drawn.step, drawn.shape), [])
            for number, picture in enumerate(drawn.pictures(), start=self._seen):
                if number % self._samples.per_prompt < self.per_prompt:
                    panel.append(picture)
        self._seen += len(drawn.seeds)

    def save(self, path: Path) -> None:
        from workers.sampling.grid import draw_grid

        save_picture(draw_grid(self._samples.prompts, self.panels).picture, path)


def save_samples(
    samples: Samples, folder: Path, grid: Grid | None = None, progress: Callable[[int, int], None] = lambda *_: None
) -> dict[str, int]:
    """Adds the samples to `folder` batch by batch, beside any earlier ones. Returns each stage's training step."""
    taken = (int(match[0]) for path in folder.glob("*.png") if (match := re.match(r"\d+", path.name)))
    number = max(taken, default=-1) + 1
    done, total = 0, len(samples.prompts) * samples.per_prompt
    progress(done, total)
    for batch in samples.batches:
        folder.mkdir(parents=True, exist_ok=True)
        if not any(folder.iterdir()):
            (folder / SAMPLES_MARKER).touch()
        stage, last = list(batch.items())[-1]
        shared = {"seed": samples.seed, "stage": stage, "step": last.step} | samples.recorded
        with (folder / METADATA_FILE).open("a", encoding="utf-8", buffering=1) as metadata:
            for place, (prompt, picture) in enumerate(zip(last.prompts, last.pictures(), strict=True)):
                name, number = _save_new(picture, folder, number, prompt)
                noise_seeds = {other: drawn.seeds[place] for other, drawn in batch.items()}
                line = {"file_name": name, "text": prompt, **shared, "noise_seeds": noise_seeds}
                metadata.write(json.dumps(line) + "\n")
        if grid:
            grid.add(batch)
        done += len(last.seeds)
        progress(done, total)
    return {name: drawn.step for name, drawn in batch.items()}


def _save_new(picture: Image.Image, folder: Path, number: int, prompt: str) -> tuple[str, int]:
    """Returns the new file's name and the next number. It skips names that a concurrent command has taken."""
    words = "-".join(re.findall(r"[a-z0-9]+", prompt.lower()))[:48].rstrip("-")
    while True:
        name = f"{number:05d}-{words}.png" if words else f"{number:05d}.png"
        number += 1
        with contextlib.suppress(FileExistsError), (folder / name).open("xb") as file:
            picture.save(file, "PNG")
            return name, number
