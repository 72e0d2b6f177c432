"""A map-style dataset of captioned shapes, which are drawn when they are asked for."""

import random

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

COLOURS = {"red": (230, 40, 40), "green": (40, 200, 70), "blue": (60, 100, 250), "yellow": (245, 215, 40)}
SHAPES = ("circle", "square", "triangle")
WORDS = ["<pad>", "<start>", "<end>", "small", *COLOURS, *SHAPES]
PAD, START, END = range(3)
SIZE = 32


def tokenize(caption: str) -> Tensor:
    return torch.tensor([*(WORDS.index(word) for word in caption.split() if word in WORDS), END])


def padded(captions: list[Tensor]) -> Tensor:
    return pad_sequence(captions, batch_first=True, padding_value=PAD)


class Shapes:
    def __init__(self, count: int, first: int = 0) -> None:
        self.numbers = range(first, first + count)

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        rng = random.Random(self.numbers[index])
        colour, shape, small = rng.choice(list(COLOURS)), rng.choice(SHAPES), rng.random() < 0.5
        x, y, radius = rng.uniform(58, 70), rng.uniform(58, 70), 28 if small else 48
        image = Image.new("RGB", (4 * SIZE, 4 * SIZE), (24, 24, 32))
        draw, fill = ImageDraw.Draw(image), COLOURS[colour]
        if shape == "circle":
            draw.circle((x, y), radius, fill)
        elif shape == "square":
            draw.rectangle((x - radius, y - radius, x + radius, y + radius), fill)
        else:
            draw.polygon([(x, y - radius), (x + radius, y + radius), (x - radius, y + radius)], fill)
        pixels = torch.from_numpy(np.array(image.reduce(4))).permute(2, 0, 1) / 127.5 - 1
        # The global generator is seeded for each example, so augmentation needs no care.
        pixels = pixels.flip(-1) if random.random() < 0.5 else pixels
        return pixels, tokenize(f"{'small ' * small}{colour} {shape}")

    def collate(self, examples: list[tuple[Tensor, Tensor]]) -> dict[str, Tensor]:
        """A batch is as wide as its longest caption."""
        images, captions = zip(*examples, strict=True)
        return {"images": torch.stack(images), "words": padded(list(captions))}
