"""Turns Fashion-MNIST into a folder of PNGs with a metadata.jsonl of captions."""

import argparse
import json
from pathlib import Path

from fashion import CAPTIONS, DEBIAN_FOLDER, read_split
from PIL import Image


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, default=DEBIAN_FOLDER, help="the folder of the .gz files")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "data")
    parser.add_argument("--count", type=int, default=30_000, help="how many of the 60,000 training images")
    arguments = parser.parse_args()

    images, labels = read_split(arguments.source, "train")
    arguments.out.mkdir(parents=True, exist_ok=True)
    lines = []
    for number, (image, label) in enumerate(zip(images[: arguments.count], labels, strict=False)):
        name = f"{number:05d}.png"
        Image.fromarray(image).save(arguments.out / name)
        lines.append(json.dumps({"file_name": name, "text": CAPTIONS[label]}) + "\n")
    (arguments.out / "metadata.jsonl").write_text("".join(lines))
    print(f"Wrote {len(lines):,} captioned images to {arguments.out}")


if __name__ == "__main__":
    main()
