"""The data sets, each with a classifier that says whether a sample shows its prompt."""

import functools
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from examples.fashion_mnist import fashion
from orchestrator.api import demo as shapes

SIZE, TOKENS, ENCODER = 16, 10, "google-t5/t5-small"
_FASHION_IMAGES, _SAMPLES = 10_000, 200


def _write_fashion(folder: Path) -> None:
    images, labels = fashion.read_split(fashion.DEBIAN_FOLDER, "train")
    folder.mkdir(parents=True)
    for number, (image, label) in enumerate(zip(images[:_FASHION_IMAGES], labels, strict=False)):
        Image.fromarray(image).save(folder / f"{number:05d}.png")
        (folder / f"{number:05d}.txt").write_text(fashion.CAPTIONS[label])


WRITERS = {"fashion": _write_fashion, "shapes": shapes.draw_dataset}


def as_tensor(pictures: list[Image.Image]) -> Tensor:
    """In [0, 1], with channels second."""
    pixels = np.stack([np.atleast_3d(picture.resize((SIZE, SIZE), Image.Resampling.BICUBIC)) for picture in pictures])
    return torch.tensor(pixels).permute(0, 3, 1, 2).contiguous() / 255


class Task:
    def __init__(self, name: str, root: Path) -> None:
        self.name, self.folder = name, root / name
        if not self.folder.exists():
            WRITERS[name](self.folder)
        files = sorted(self.folder.glob("*.png"))
        texts = [file.with_suffix(".txt").read_text().strip() for file in files]
        self.captions = sorted(set(texts))
        self.labels = torch.tensor([self.captions.index(text) for text in texts])
        self.images = as_tensor([Image.open(file).copy() for file in files])
        self.channels = self.images.shape[1]
        self.asked = torch.arange(_SAMPLES) % len(self.captions)

    @functools.cached_property
    def _classifier(self) -> nn.Module:
        with torch.random.fork_rng():
            torch.manual_seed(0)
            classifier = nn.Sequential(
                *(nn.Conv2d(self.channels, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
                *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
                *(nn.Flatten(), nn.Linear(32 * (SIZE // 4) ** 2, len(self.captions))),
            )
            optimizer = torch.optim.Adam(classifier.parameters(), 3e-3)
            for batch in torch.randint(len(self.images), (1500, 64)):
                optimizer.zero_grad()
                nn.functional.cross_entropy(classifier(self.images[batch]), self.labels[batch]).backward()
                optimizer.step()
        return classifier.requires_grad_(False)

    def matching(self, images: Tensor, labels: Tensor) -> float:
        return float((self._classifier(images).argmax(dim=1) == labels).float().mean())
