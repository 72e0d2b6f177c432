"""Lays out samples as one labelled picture: a row for each prompt, a panel for each stage."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

from schemas.records.previews import PlacedImage, PreviewRow

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

_GAP = 2
_MARGIN = 12
_TITLE_HEIGHT = 22
_LABEL_WIDTH = 150
_LABEL_CHARACTERS = 20
_LINE_HEIGHT = 16
_MIN_CELL = 64
_MAX_CELL = 512
_MAX_COLUMNS = 8


class Grid(NamedTuple):
    picture: Image.Image
    rows: list[PreviewRow]


def draw_grid(
    prompts: Sequence[str], panels: Mapping[str, Sequence[Image.Image]], *, from_real_images: bool = False
) -> Grid:
    """Returns the grid. `panels` maps each panel's title to its images, which are ordered by prompt."""
    per_prompt = len(next(iter(panels.values()))) // len(prompts)
    columns = min(per_prompt, _MAX_COLUMNS if any(prompts) else math.ceil(math.sqrt(per_prompt)))
    largest = max(max(picture.size) for pictures in panels.values() for picture in pictures)
    cell = min(largest * math.ceil(_MIN_CELL / largest), _MAX_CELL)
    pitch = cell + _GAP
    band = math.ceil(per_prompt / columns) * pitch

    font = label_font()
    left = _MARGIN + (_LABEL_WIDTH if any(prompts) else 0)
    top = _MARGIN + _TITLE_HEIGHT
    panel_width = max(columns * pitch, *(math.ceil(font.getlength(title)) for title in panels)) + _MARGIN
    sheet = Image.new("RGB", (left + len(panels) * panel_width, top + len(prompts) * band + _MARGIN), "white")
    draw = ImageDraw.Draw(sheet)

    placed: list[dict[str, list[PlacedImage]]] = [{title: [] for title in panels} for _ in prompts]
    for row, prompt in enumerate(prompts):
        lines = textwrap.wrap(prompt, _LABEL_CHARACTERS, max_lines=band // _LINE_HEIGHT, placeholder=" ...")
        first_line = top + row * band + (band - len(lines) * _LINE_HEIGHT) // 2
        for number, line in enumerate(lines):
            draw.text((_MARGIN, first_line + number * _LINE_HEIGHT), line, "black", font)
    for panel, (title, pictures) in enumerate(panels.items()):
        x = left + panel * panel_width
        draw.text((x, _MARGIN), title, "black", font)
        for number, picture in enumerate(pictures):
            row, index = divmod(number, per_prompt)
            # Small images keep their hard pixels, so that each stage's resolution shows.
            method = Image.Resampling.NEAREST if max(picture.size) <= cell else Image.Resampling.LANCZOS
            width, height = (max(side * cell // max(picture.size), 1) for side in picture.size)
            corner = (x + index % columns * pitch, top + row * band + index // columns * pitch + (cell - height) // 2)
            sheet.paste(picture.resize((width, height), method), corner)
            box = (*corner, corner[0] + width, corner[1] + height)
            placed[row][title].append(PlacedImage(box=box, size=picture.size))
    rows = zip(prompts, placed, strict=True)
    return Grid(sheet, [PreviewRow(prompt=text, panels=own, from_real_image=from_real_images) for text, own in rows])


def stack_vertically(grids: Sequence[Grid]) -> Grid:
    sheets = [grid.picture for grid in grids]
    whole = Image.new("RGB", (max(sheet.width for sheet in sheets), sum(sheet.height for sheet in sheets)), "white")
    rows = []
    top = 0
    for sheet, own_rows in grids:
        whole.paste(sheet, (0, top))
        for row in own_rows:
            panels = {title: [image.lowered(top) for image in images] for title, images in row.panels.items()}
            rows.append(row.model_copy(update={"panels": panels}))
        top += sheet.height
    return Grid(whole, rows)


def label_font() -> Font:
    try:
        return ImageFont.truetype("DejaVuSans.ttf", 12)  # covers more scripts than Pillow's own
    except OSError:
        return ImageFont.load_default(13)
