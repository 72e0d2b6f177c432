"""Saves samples batch by batch, and keeps the first of each prompt for a grid."""

import contextlib
import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path

from PIL import Image

from orchestrator.api.sample import Samples
from workers.data.sources.files import METADATA_FILE, SAMPLES_MARKER
from workers.jobs.preview import panel_title
from workers.sampling.grid import draw_grid
from workers.sampling.sample import StageSamples

_MAX_IN_A_GRID = 256


class Grid:
    def __init__(self, samples: Samples) -> None:
        self._samples = samples
        self.per_prompt = min(samples.per_prompt, max(_MAX_IN_A_GRID // len(samples.prompts), 1))
        self.panels: dict[str, list[Image.Image]] = {}
        self._seen = 0

    def add(self, batch: Mapping[str, StageSamples]) -> None:
        for drawn in batch.values():
            panel = self.panels.setdefault(panel_title(drawn.version, drawn.images.shape[-1]), [])
            for number, picture in enumerate(drawn.pictures(), start=self._seen):
                if number % self._samples.per_prompt < self.per_prompt:
                    panel.append(picture)
        self._seen += len(drawn.seeds)

    def draw(self) -> Image.Image:
        return draw_grid(self._samples.prompts, self.panels)


def save_samples(
    samples: Samples, folder: Path, grid: Grid | None = None, progress: Callable[[int, int], None] = lambda *_: None
) -> dict[str, int]:
    """Adds to the folder, where earlier samples keep their files and their lines. Returns each stage's step."""
    taken = (int(match[0]) for path in folder.glob("*.png") if (match := re.match(r"\d+", path.name)))
    number, done, total = max(taken, default=-1) + 1, 0, len(samples.prompts) * samples.per_prompt
    progress(done, total)
    for batch in samples.batches:
        folder.mkdir(parents=True, exist_ok=True)
        if not any(folder.iterdir()):
            (folder / SAMPLES_MARKER).touch()
        stage, last = list(batch.items())[-1]
        with (folder / METADATA_FILE).open("a", encoding="utf-8", buffering=1) as metadata:
            for place, (prompt, picture) in enumerate(zip(last.prompts, last.pictures(), strict=True)):
                name, number = _save_new(picture, folder, number, prompt)
                row = {
                    "file_name": name,
                    "text": prompt,
                    "seed": samples.seed,
                    "stage": stage,
                    "step": last.version.step,
                }
                noise_seeds = {other: drawn.seeds[place] for other, drawn in batch.items()}
                metadata.write(json.dumps(row | {"noise_seeds": noise_seeds}) + "\n")
        if grid:
            grid.add(batch)
        done += len(last.seeds)
        progress(done, total)
    return {name: drawn.version.step for name, drawn in batch.items()}


def _save_new(picture: Image.Image, folder: Path, number: int, prompt: str) -> tuple[str, int]:
    """Returns the file's name, and the next number. Another command may be sampling into the same folder."""
    words = "-".join(re.findall(r"[a-z0-9]+", prompt.lower()))[:48].rstrip("-")
    while True:
        name, number = f"{number:05d}{words and '-'}{words}.png", number + 1
        with contextlib.suppress(FileExistsError), (folder / name).open("xb") as file:
            picture.save(file, "PNG")
            return name, number
