"""Draws the demo's data: coloured shapes, each with a caption beside it."""

import itertools
import random
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = {"red": (225, 45, 45), "green": (45, 190, 70), "blue": (55, 100, 240), "yellow": (245, 215, 45)}
SHAPES = ("circle", "square", "triangle", "cross")

_SIZE = 32
_SUPERSAMPLING = 4
_BACKGROUND = (24, 24, 32)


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
