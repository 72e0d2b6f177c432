"""Turns the emoji into a folder of PNGs with a metadata.jsonl of captions."""

import argparse
import json
from pathlib import Path

from noto import read_emoji


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, help="the npm package's .tgz; by default, npm downloads it")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "data")
    arguments = parser.parse_args()

    found = read_emoji(arguments.source)
    arguments.out.mkdir(parents=True, exist_ok=True)
    lines = []
    for number, (picture, caption, _) in enumerate(found):
        picture.save(arguments.out / f"{number:04d}.png")
        lines.append(json.dumps({"file_name": f"{number:04d}.png", "text": caption}) + "\n")
    (arguments.out / "metadata.jsonl").write_text("".join(lines))
    print(f"Wrote {len(lines):,} captioned images to {arguments.out}")


if __name__ == "__main__":
    main()
