"""Measures how near a run's samples are to the emoji that it trained on, and draws some above their nearest ones."""

import argparse
import json
import random
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import orchestrator

HERE = Path(__file__).parent
COLUMNS, ROWS = 13, 3


def distances(images: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    """Returns the root mean square difference of each pair, in grey levels out of 255."""
    return torch.cdist(images.flatten(1).double(), others.flatten(1).double()) / images[0].numel() ** 0.5


def sheet(samples: torch.Tensor, nearest: torch.Tensor) -> Image.Image:
    """Lays out rows of samples, each followed by a row of their nearest emoji."""
    rows = [row for pair in zip(samples.split(COLUMNS), nearest.split(COLUMNS), strict=True) for row in pair]
    return Image.fromarray(torch.cat([torch.cat(list(row), 1) for row in rows]).numpy())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", nargs="?", default=HERE / "cascade.yaml")
    parser.add_argument("--data", type=Path, default=HERE / "data")
    parser.add_argument("--out", type=Path, default=HERE / "runs/nearest.png")
    parser.add_argument("-n", type=int, default=260, help="how many of the captions to draw")
    arguments = parser.parse_args()

    rows = [json.loads(line) for line in (arguments.data / "metadata.jsonl").read_text().splitlines()]
    real = torch.tensor(np.stack([Image.open(arguments.data / row["file_name"]).copy() for row in rows]))
    chosen = random.Random(0).sample(range(len(rows)), arguments.n)
    samples = torch.tensor(np.stack(orchestrator.load(arguments.run).sample([rows[i]["text"] for i in chosen])))

    of_samples, nearest = distances(samples, real).min(1)
    of_emoji = distances(real[chosen], real).scatter(1, torch.tensor(chosen)[:, None], torch.inf).amin(1)
    print(f"The median distance from a sample to the nearest emoji is {of_samples.median():.1f}.")
    print(f"The median distance from an emoji to the nearest other one is {of_emoji.median():.1f}.")
    own = (nearest == torch.tensor(chosen)).double().mean()
    print(f"For {own:.0%} of the samples, the nearest emoji is the one that the prompt names.")

    shown = min(arguments.n // COLUMNS, ROWS) * COLUMNS or arguments.n
    sheet(samples[:shown], real[nearest[:shown]]).save(arguments.out)


if __name__ == "__main__":
    main()
