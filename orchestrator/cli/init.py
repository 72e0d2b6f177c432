"""`cascade init`: looks at a folder and at this machine, and writes a config for them."""

import importlib.resources
import json
import os
import shlex
import statistics
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from orchestrator.terminal import counted
from schemas.config import DataConfig
from schemas.errors import UsageError
from workers.data.images import UnreadableImage, read_image
from workers.data.scan import NoCaptions, Scan, describe_skipped, scan

_IMAGES_LOOKED_AT = 64
_LADDERS = {
    "cpu": [(16, 32), (8, 16), (8,)],
    "gpu": [(64, 256, 1024), (64, 256, 512), (64, 256), (64, 128), (32, 64), (16, 32), (8, 16), (8,)],
}


def write_config(data: Path, out: Path) -> list[str]:
    """Returns what to tell the user."""
    if out.exists():
        raise UsageError(f"{out} exists, and is left as it is. Choose another file with --out.")
    if out.suffix.lower() not in (".yaml", ".yml"):
        raise UsageError(f"--out: the config is YAML, for its comments. End {out.name} in .yaml.")
    folder = DataConfig(path=str(data.resolve()), max_unusable=1)
    found, captions, notes = _examples(folder)
    pictures = _some_pictures(found, folder)
    typical_size = int(statistics.median(min(picture.size) for picture in pictures))
    longest = max((len(caption) for example in found.examples for caption in example.captions), default=0)

    values: dict[str, Any] = _for_machine(typical_size, len(found.examples)) | {
        "examples": f"{len(found.examples):,}",
        "typical_size": typical_size,
        "store": f"runs/{data.resolve().name or 'run'}",
        "data": _as_seen_from(out.absolute().parent, data),
        "captions": captions,
        "channels": 1 if all(_is_grey(picture) for picture in pictures) else 3,
        "validation": 0.02 if len(found.examples) >= 200 else 0,
        # T5 averages about four characters a token; this leaves room for longer prompts.
        "max_tokens": min(max(longest // 2 + 2, 16), 77),
    }
    environment = jinja2.Environment(undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    environment.filters["quoted"] = _quoted
    template = importlib.resources.files(__package__).joinpath("init.yaml.jinja").read_text()
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(environment.from_string(template).render(values), encoding="utf-8")

    sizes = " -> ".join(str(stage["image_size"]) for stage in values["stages"])
    return [
        f"Found {counted(len(found.examples), 'image')} of about {typical_size} px ({found.layout}).",
        *notes,
        f"Wrote {out}: a {sizes} px cascade for {values['machine']}.",
        f"Next: cascade train {shlex.quote(str(out))}",
    ]


def _quoted(text: str) -> str:
    escaped = json.dumps(text, ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in escaped)


def _as_seen_from(folder: Path, data: Path) -> str:
    data, folder = data.resolve(), folder.resolve()
    return Path(os.path.relpath(data, folder)).as_posix() if data.is_relative_to(folder.parent) else str(data)


def _examples(folder: DataConfig) -> tuple[Scan, str | None, list[str]]:
    try:
        found = scan(folder, captioned=True)
        return found, "auto", [f"To be skipped: {describe_skipped(found.skipped)}."] * bool(found.skipped)
    except NoCaptions as error:
        if error.near_miss:  # the user has captions, and would not want to train without them
            raise
    found = scan(folder, captioned=False)
    classes = {Path(example.source).parent.name for example in found.examples}
    if len(classes - {"train", "validation", "val", "valid", "dev"}) > 1 and "" not in classes:
        by_folder = scan(folder.model_copy(update={"captions": "folders"}), captioned=True)
        return by_folder, "folders", ["There are no caption files, so the folders' names are the captions."]
    return found, None, ["There are no captions, so the cascade takes no prompt."]


def _some_pictures(found: Scan, folder: DataConfig) -> list[Image.Image]:
    pictures = []
    for example in found.examples[:: max(len(found.examples) // _IMAGES_LOOKED_AT, 1)]:
        try:
            pictures.append(read_image(example.path, folder))
        except UnreadableImage as error:
            failure = f"{example.source}: {error}"
    if not pictures:
        raise UsageError(f"Cannot read the images in {folder.path} ({failure}). Give a folder of images.")
    return pictures


def _is_grey(picture: Image.Image) -> bool:
    return bool(np.ptp(np.asarray(picture), axis=-1).max() == 0)


def _for_machine(typical_size: int, examples: int) -> dict[str, Any]:
    import torch

    from workers.devices import available_cores, local_device_kind, local_gpus

    device = local_device_kind("auto")
    ladders = _LADDERS["cpu" if device == "cpu" else "gpu"]
    sizes = next((ladder for ladder in ladders if ladder[-1] <= typical_size * 1.15), ladders[-1])
    if device == "cpu":
        machine, preset = counted(available_cores(), "CPU core"), "tiny"
        recipe = {"lr": "2.0e-3", "warmup_steps": 30, "steps": 2000, "steps_per_job": 250}
    else:
        gigabytes = torch.cuda.get_device_properties(0).total_memory / 2**30 if device == "cuda" else 0
        machine = f"{counted(local_gpus(), 'GPU')} of {gigabytes:.0f} GB" if device == "cuda" else "an Apple GPU"
        preset = "medium" if gigabytes >= 20 and examples >= 50_000 else "small"
        steps = min(max(examples * 5 // 1000, 20), 300) * 1000
        recipe = {"lr": "2.0e-4", "warmup_steps": 500, "steps": steps, "steps_per_job": 1000}

    stages = [
        {
            "name": "base" if number == 0 else "sr" if len(sizes) == 2 else f"sr{size}",
            "image_size": size,
            "crop_size": 256 if size > 256 else None,
            "preset": preset if number == 0 or preset == "tiny" else "small",
            "batch_size": 32 if number == 0 else 8 if device == "cpu" or size > 128 else 16,
        }
        for number, size in enumerate(sizes)
    ]
    return recipe | {"machine": machine, "stages": stages, "preview_count": 4 if sizes[-1] > 256 else 16}
