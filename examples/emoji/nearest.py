"""Measures how near a run's samples are to the emoji that it trained on, and draws a sheet of them."""

import argparse
import json
import random
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import orchestrator

HERE = Path(__file__).parent
COLUMNS = 13
ROWS = {"train": 4, "held_out": 1}


def distances(images: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    """Returns the root mean square difference of each pair, in grey levels out of 255."""
    return torch.cdist(images.flatten(1).double(), others.flatten(1).double()) / images[0].numel() ** 0.5


def read(folder: Path) -> tuple[list[str], torch.Tensor]:
    rows = [json.loads(line) for line in (folder / "metadata.jsonl").read_text().splitlines()]
    images = np.stack([Image.open(folder / row["file_name"]).copy() for row in rows])
    return [row["text"] for row in rows], torch.tensor(images)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", nargs="?", default=HERE / "cascade.yaml")
    parser.add_argument("--data", type=Path, default=HERE / "data")
    parser.add_argument("--out", type=Path, default=HERE / "runs/samples.png")
    parser.add_argument("-n", type=int, default=260, help="how many of each folder's captions to draw")
    arguments = parser.parse_args()

    run = orchestrator.load(arguments.run)
    folders = {name: read(arguments.data / name) for name in ROWS}
    _, trained_on = folders["train"]
    sheet = Image.new("RGB", (COLUMNS * 64, sum(ROWS.values()) * 64), "white")
    top = 0
    print("| Captions | Sample to nearest training image | Sample to its own emoji | Emoji to nearest other one |")
    for name, rows in ROWS.items():
        captions, real = folders[name]
        chosen = random.Random(0).sample(range(len(captions)), min(arguments.n, len(captions)))
        pictures = run.sample([captions[index] for index in chosen])
        samples = torch.tensor(np.stack(pictures))

        among_emoji = distances(real[chosen], trained_on)
        if name == "train":
            among_emoji[range(len(chosen)), chosen] = torch.inf
        found = distances(samples, trained_on).amin(1), distances(samples, real[chosen]).diag(), among_emoji.amin(1)
        print(f"| {name} | {' | '.join(f'{values.median():.1f}' for values in found)} |")

        for place, picture in enumerate(pictures[: rows * COLUMNS]):
            sheet.paste(picture, (place % COLUMNS * 64, (top + place // COLUMNS) * 64))
        top += rows
    sheet.save(arguments.out)


if __name__ == "__main__":
    main()
