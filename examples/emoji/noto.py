"""Reads Google's Noto emoji (Apache-2.0) from the npm package emoji-datasource-google, by Cal Henderson."""

import io
import json
import subprocess
import tarfile
import tempfile
from pathlib import Path
from typing import NamedTuple

from PIL import Image

PACKAGE = "emoji-datasource-google@16.0.0"
_SKIN_TONES = {"1F3FB": "light", "1F3FC": "medium-light", "1F3FD": "medium", "1F3FE": "medium-dark", "1F3FF": "dark"}


class Emoji(NamedTuple):
    picture: Image.Image
    """It is 64 px wide, on white."""
    caption: str
    group: str
    """Its skin tone if it has one, and otherwise its category in Unicode."""


def read_emoji(archive: Path | None = None) -> list[Emoji]:
    """Returns all but the pairs with two skin tones. Without the package's `archive`, npm downloads it."""
    with tempfile.TemporaryDirectory() as folder, tarfile.open(archive or _download(Path(folder))) as tar:
        files = {m.name: tar.extractfile(m).read() for m in tar if "/64/" in m.name or m.name.endswith(".json")}
    found = []
    for entry in json.loads(files["package/emoji.json"]):
        if not entry["has_img_google"] or entry["category"] == "Component":
            continue
        variants = [(entry["image"], entry["name"].lower(), entry["category"])]
        for code, variant in entry.get("skin_variations", {}).items():
            if tone := _SKIN_TONES.get(code):
                variants.append((variant["image"], f"{entry['name'].lower()}, {tone} skin", tone))
        for name, caption, group in variants:
            picture = Image.open(io.BytesIO(files[f"package/img/google/64/{name}"])).convert("RGBA")
            on_white = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture)
            found.append(Emoji(on_white.convert("RGB"), caption, group))
    return found


def _download(folder: Path) -> Path:
    try:
        subprocess.run(["npm", "pack", "--silent", PACKAGE], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError) as error:
        raise SystemExit(f"Cannot download {PACKAGE}: {error}. Install npm, or give its .tgz with --source.") from None
    return next(folder.glob("*.tgz"))
