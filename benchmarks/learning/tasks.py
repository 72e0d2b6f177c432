"""The data sets, each with a classifier that judges samples."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from examples.emoji.noto import read_emoji
from examples.fashion_mnist import fashion
from workers.runtime.keyed_random import permutation

SIZE = 32
SAMPLES = 1000
_FASHION_IMAGES = 10_000
_CLASSIFIER_STEPS = 1500

Example = tuple[Image.Image, str, str]  # a picture, its caption and its class


def _read_fashion() -> list[Example]:
    images, labels = fashion.read_split(fashion.DEBIAN_FOLDER, "train")
    captions = [fashion.CAPTIONS[label] for label in labels[:_FASHION_IMAGES]]
    return [(Image.fromarray(image), caption, caption) for image, caption in zip(images, captions, strict=False)]


READERS = {"fashion": _read_fashion, "emoji": read_emoji}


class Scores(NamedTuple):
    distance: float
    """The Fréchet distance from the real images in the classifier's features, in percent of their total variance."""
    accuracy: float
    """The percentage of images in which the classifier finds their prompt's class."""


def as_tensor(pictures: Sequence[Image.Image], size: int = SIZE) -> Tensor:
    """Returns `[B, C, size, size]` in [0, 1]."""
    pixels = np.stack([np.atleast_3d(picture.resize((size, size), Image.Resampling.BICUBIC)) for picture in pictures])
    return torch.tensor(pixels).permute(0, 3, 1, 2).contiguous() / 255


class Task:
    """A folder of captioned images. Its prompts are the captions of a fixed random choice of them."""

    def __init__(self, name: str, root: Path) -> None:
        self.name = name
        self.folder = root / name / "data"
        if not (self.folder / "metadata.jsonl").exists():
            _write(READERS[name](), self.folder)
        rows = [json.loads(line) for line in (self.folder / "metadata.jsonl").read_text().splitlines()]
        self.captions = [row["text"] for row in rows]
        self.classes = sorted({row["class"] for row in rows})
        self.labels = torch.tensor([self.classes.index(row["class"]) for row in rows])
        self.images = as_tensor([Image.open(self.folder / row["file_name"]).copy() for row in rows])
        self.asked = permutation(len(rows), "prompts")[:SAMPLES].tolist()
        self.prompts = [self.captions[index] for index in self.asked]

    @functools.cached_property
    def _classifier(self) -> nn.Sequential:
        with torch.random.fork_rng():
            torch.manual_seed(0)
            classifier = nn.Sequential(
                *(nn.Conv2d(self.images.shape[1], 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
                *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
                *(nn.Flatten(), nn.Linear(32 * (SIZE // 4) ** 2, 64), nn.ReLU(), nn.Linear(64, len(self.classes))),
            )
            optimizer = torch.optim.Adam(classifier.parameters(), 2e-3)
            schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _CLASSIFIER_STEPS)
            for batch in torch.randint(len(self.images), (_CLASSIFIER_STEPS, 64)):
                moved = self.images[batch].roll(torch.randint(-1, 2, (2,)).tolist(), (2, 3))
                optimizer.zero_grad()
                nn.functional.cross_entropy(classifier(2 * moved - 1), self.labels[batch]).backward()
                optimizer.step()
                schedule.step()
        return classifier.requires_grad_(False)

    def _features(self, images: Tensor) -> Tensor:
        return torch.cat([self._classifier[:-2](2 * part - 1) for part in images.split(500)])

    def scores(self, images: Tensor) -> Scores:
        """Judges an image in [0, 1] for each prompt."""
        features = self._features(images)
        found = self._classifier[-2:](features).argmax(dim=1)
        accuracy = float((found == self.labels[self.asked]).float().mean())
        return Scores(100 * _relative_frechet_distance(features, self._features(self.images)), 100 * accuracy)


def _write(examples: Sequence[Example], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    lines = []
    for number, (picture, caption, group) in enumerate(examples):
        picture.save(folder / f"{number:05d}.png")
        lines.append(json.dumps({"file_name": f"{number:05d}.png", "text": caption, "class": group}) + "\n")
    (folder / "metadata.jsonl").write_text("".join(lines))


def _relative_frechet_distance(features: Tensor, real: Tensor) -> float:
    ours, theirs = features.double().T.cov(), real.double().T.cov()
    shared = torch.linalg.eigvals(ours @ theirs).real.clamp(min=0).sqrt().sum()
    distance = (features.mean(0) - real.mean(0)).square().sum() + ours.trace() + theirs.trace() - 2 * shared
    return float(distance / theirs.trace())
