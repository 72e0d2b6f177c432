"""Scores a run: how often a classifier of real images names the prompt's class, and how grainy samples are."""

import argparse
from pathlib import Path

import numpy as np
import torch
from fashion import CAPTIONS, DEBIAN_FOLDER, read_split
from numpy.typing import NDArray
from torch import nn

import orchestrator


def as_tensor(images: NDArray[np.uint8]) -> torch.Tensor:
    return torch.tensor(images)[:, None] / 255


def train_classifier(images: torch.Tensor, labels: torch.Tensor, steps: int) -> nn.Module:
    torch.manual_seed(0)
    classifier = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 8 * 8, len(CAPTIONS))),
    )
    optimizer = torch.optim.Adam(classifier.parameters(), 2e-3)
    for _ in range(steps):
        batch = torch.randint(len(images), (64,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(classifier(images[batch]), labels[batch]).backward()
        optimizer.step()
    return classifier.requires_grad_(False)


def grain(images: torch.Tensor) -> float:
    """The mean distance of a pixel from the median of its 3 x 3 neighbourhood, in grey levels of 255."""
    medians = nn.functional.unfold(images, 3).median(dim=1).values
    return 255 * (images[..., 1:-1, 1:-1].flatten(1) - medians).abs().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", nargs="?", default=Path(__file__).parent / "cascade.yaml")
    parser.add_argument("--source", type=Path, default=DEBIAN_FOLDER, help="the folder of the .gz files")
    parser.add_argument("-n", type=int, default=20, help="samples for each of the ten prompts")
    parser.add_argument("--classifier-steps", type=int, default=2000)
    arguments = parser.parse_args()

    images, labels = read_split(arguments.source, "train")
    classifier = train_classifier(as_tensor(images), torch.tensor(labels).long(), arguments.classifier_steps)
    real, real_labels = read_split(arguments.source, "t10k")
    pictures = orchestrator.load(arguments.run).sample(CAPTIONS, n=arguments.n)

    for name, shown, wanted in (
        ("real test images", as_tensor(real), torch.tensor(real_labels)),
        ("samples", as_tensor(np.stack(pictures)), torch.arange(len(CAPTIONS)).repeat_interleave(arguments.n)),
    ):
        right = (classifier(shown).argmax(dim=1) == wanted).float().mean().item()
        print(f"{len(shown):,} {name}: {right:.1%} named correctly, grain {grain(shown):.2f}")


if __name__ == "__main__":
    main()
