"""Turns the emoji into the folders train/ and held_out/, each of PNGs with a metadata.jsonl of captions."""

import argparse
import json
from pathlib import Path

from noto import Emoji, read_emoji

HOLD_OUT_EVERY = 31  # of the emoji with a skin tone, whose other tones the model does see


def write(emoji: dict[int, Emoji], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    lines = []
    for number, (picture, caption, _) in emoji.items():
        picture.save(folder / f"{number:04d}.png")
        lines.append(json.dumps({"file_name": f"{number:04d}.png", "text": caption}) + "\n")
    (folder / "metadata.jsonl").write_text("".join(lines))
    print(f"Wrote {len(lines):,} captioned images to {folder}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, help="the npm package's .tgz; by default, npm downloads it")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "data")
    arguments = parser.parse_args()

    found = dict(enumerate(read_emoji(arguments.source)))
    toned = [number for number, emoji in found.items() if emoji.caption.endswith(" skin")]
    write({number: found.pop(number) for number in toned[::HOLD_OUT_EVERY]}, arguments.out / "held_out")
    write(found, arguments.out / "train")


if __name__ == "__main__":
    main()
