"""Draws the tutorial's data: dots, with their number in a column, and rings for the second phase."""

import argparse
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

# For each folder: how many images, how many marks in each, and whether they are filled.
SETS = {
    "dots": (1000, (1, 4), True),
    "few": (64, (1, 2), True),
    "many": (64, (3, 4), True),
    "rings": (300, (1, 2), False),
}


def draw(marks: int, filled: bool, rng: random.Random) -> Image.Image:
    image = Image.new("L", (64, 64))
    radius = 8 if filled else 15
    for _ in range(marks):
        centre = (rng.uniform(radius, 64 - radius), rng.uniform(radius, 64 - radius))
        ImageDraw.Draw(image).circle(centre, radius, fill=255 if filled else None, outline=255, width=6)
    return image.reduce(4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "data")
    out, rng = parser.parse_args().out, random.Random(0)
    for name, (count, marks, filled) in SETS.items():
        (out / name).mkdir(parents=True, exist_ok=True)
        rows = [{"file_name": f"{number:04d}.png", "marks": rng.randint(*marks)} for number in range(count)]
        for row in rows:
            draw(row["marks"], filled, rng).save(out / name / row["file_name"])
        (out / name / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    print(f"Wrote {', '.join(SETS)} to {out}")


if __name__ == "__main__":
    main()
