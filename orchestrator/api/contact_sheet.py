"""A page of a data set's images, each above its captions, by which a person can see that they belong together."""

import math
from collections.abc import Sequence

from PIL import Image, ImageDraw

from workers.data.preparation.inspection import THUMBNAIL, Thumbnail
from workers.sampling.grid import Font, label_font

_COLUMNS = 8
_GAP = 12
_LINE_HEIGHT = 15
_CAPTION_LINES = 4


def draw_contact_sheet(thumbnails: Sequence[Thumbnail]) -> Image.Image:
    font = label_font()
    labels = [_wrapped(" | ".join(thumbnail.captions), font) for thumbnail in thumbnails]
    width = THUMBNAIL + _GAP
    height = THUMBNAIL + (max(map(len, labels)) + 1) * _LINE_HEIGHT + _GAP + 4
    columns, rows = min(len(thumbnails), _COLUMNS), math.ceil(len(thumbnails) / _COLUMNS)
    sheet = Image.new("RGB", (_GAP + columns * width, _GAP + rows * height), "#f0f0f0")
    draw = ImageDraw.Draw(sheet)
    for number, (thumbnail, lines) in enumerate(zip(thumbnails, labels, strict=True)):
        x, y = _GAP + number % _COLUMNS * width, _GAP + number // _COLUMNS * height
        sheet.paste(thumbnail.image, (x, y))
        name = " ".join(thumbnail.source.split())[-100:]
        while font.getlength(name) > THUMBNAIL:
            name = "..." + name[4:]
        for line, text in enumerate([name, *lines]):
            draw.text((x, y + THUMBNAIL + 3 + line * _LINE_HEIGHT), text, "black" if line else "#707070", font)
    return sheet


def _wrapped(text: str, font: Font) -> list[str]:
    """By measured width, and within a word where a script has no spaces."""
    rest, lines = " ".join(text.split())[:500], list[str]()
    while rest and len(lines) < _CAPTION_LINES:
        end = 1
        while end < len(rest) and font.getlength(rest[: end + 1]) <= THUMBNAIL:
            end += 1
        if end < len(rest) and (space := rest.rfind(" ", 0, end + 1)) > 0:
            end = space
        lines.append(rest[:end])
        rest = rest[end:].lstrip()
    return [*lines[:-1], lines[-1][:-3] + "..."] if rest else lines
