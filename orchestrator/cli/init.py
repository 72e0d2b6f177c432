"""`cascade init`: looks at the data and at this machine, and writes a config for them."""

import contextlib
import importlib.resources
import itertools
import json
import os
import posixpath
import re
import shlex
import statistics
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
from PIL import Image

from orchestrator.terminal import counted
from schemas.config import DeviceChoice
from schemas.config_file import load_config, locate, stores_named_in
from schemas.data import Source
from schemas.errors import UsageError
from schemas.jobs import Workplace
from workers.cores import available_cores
from workers.data.preparation.estimate import sample_of
from workers.data.preparation.pieces import Recipe
from workers.data.sources.catalog import Catalog
from workers.data.sources.files import suffix_of
from workers.data.sources.listing import list_source
from workers.data.sources.reader import Reader
from workers.data.sources.scan import Scan, scan
from workers.data.sources.skips import NoCaptions, describe_skipped
from workers.data.sources.splits import split_of
from workers.store.run_store import BRIEF_PATIENCE_SECONDS

_ANY_STAGE = {"name": "base", "image_size": 64, "steps": 1}
_LADDERS = {
    "cpu": [(16, 32), (8, 16), (8,)],
    "gpu": [(64, 256, 1024), (64, 256, 512), (64, 256), (64, 128), (32, 64), (16, 32), (8, 16), (8,)],
}


def write_config(data: str, out: Path, device: DeviceChoice = "auto") -> list[str]:
    """Returns what to tell the user."""
    if os.path.lexists(out):
        raise UsageError(f"{out} exists, and is left as it is. Choose another file with --out.")
    if out.suffix.lower() not in (".yaml", ".yml"):
        raise UsageError(f"--out: the config is YAML, for its comments. End {out.name} in .yaml.")
    path = load_config({"store": "-", "data": {"path": data}, "stages": [_ANY_STAGE]}).data.path or data
    (found, sample), captions, notes = _examples(path)
    typical_size = int(statistics.median(seen.side for seen in sample))
    # A sample of many images misses the longest captions.
    longest = max(seen.caption_length for seen in sample) * (1 if len(sample) >= found.examples else 2)

    values: dict[str, Any] = _for_machine(typical_size, found.examples, device) | {
        "device": device,
        "examples": f"{found.examples:,}",
        "typical_size": typical_size,
        "store": _unused_store(path, out.absolute().parent),
        "data": _as_seen_from(out.absolute().parent, path),
        "captions": captions,
        "caption_column": found.rules.source.caption_column,
        "channels": 1 if all(seen.is_grey for seen in sample) else 3,
        "validation": _held_out_share(found.examples),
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
        f"Found {counted(found.examples, 'image')} of about {typical_size} px ({found.layout}).",
        *notes,
        f"Wrote {out}: a {sizes} px cascade for {values['machine']}.",
        f"Next: cascade train {shlex.quote(str(out))}",
    ]


def _held_out_share(examples: int) -> float:
    """About ten images at least, since a small set overfits soonest, and only they can tell its best checkpoint."""
    return round(min(max(10 / examples, 0.02), 0.1), 2) if examples >= 30 else 0


def _quoted(text: str) -> str:
    escaped = json.dumps(text, ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in escaped)


def _as_seen_from(folder: Path, path: str) -> str:
    is_near = "://" not in path and Path(path).is_relative_to(folder.resolve().parent)
    return Path(os.path.relpath(path, folder.resolve())).as_posix() if is_near else path


def _unused_store(path: str, folder: Path) -> str:
    """Names the store after the data, and if that is taken after their folder too, or with a number."""
    parts = [part.partition(".")[0] for part in re.split(r"[/\\]", path) if part and not re.search(r"[*?[{:]", part)]
    name = (parts[-1] if parts else "") or "run"
    longer = "-".join(filter(None, [*parts[-2:-1], name]))
    # Some file systems ignore case.
    named = {store.casefold() for store in stores_named_in(folder)}
    for candidate in itertools.chain([name, longer], (f"{longer}-{number}" for number in itertools.count(2))):
        store = locate(f"runs/{candidate}", folder)
        if store.casefold() not in named and not os.path.lexists(store):
            break
    return f"runs/{candidate}"


class _Seen(NamedTuple):
    source: str
    side: int
    caption_length: int
    is_grey: bool
    sentences: dict[str, int]
    """Its other columns that hold several words, with their lengths."""


class _Look(NamedTuple):
    scan: Scan
    sample: list[_Seen]


def _examples(path: str) -> tuple[_Look, str | None, list[str]]:
    try:
        look = _look(Source(path=path), captioned=True)
        skipped = [f"To be skipped: {describe_skipped(look.scan.skipped)}."] * bool(look.scan.skipped)
        if any(seen.caption_length for seen in look.sample):
            return look, "auto", [*look.scan.notes, *skipped]
    except NoCaptions as error:
        if error.near_miss:  # the user has captions, and would not want to train without them
            raise
    look = _look(Source(path=path), captioned=False)
    if lengths := sum((Counter(seen.sentences) for seen in look.sample), Counter[str]()):
        column = lengths.most_common(1)[0][0]
        note = f"The captions are taken from `{column}`, the column with the most text. Check `data.caption_column`."
        return _look(Source(path=path, caption_column=[column]), captioned=True), "auto", [note]
    folders = {posixpath.dirname(seen.source) for seen in look.sample}
    classes = {name for name in map(posixpath.basename, folders) if not split_of(name) and not suffix_of(name)}
    if len(classes) > 1 and "" not in classes:
        by_folder = _look(Source(path=path, captions="folders"), captioned=True)
        return by_folder, "folders", ["There are no caption files, so the folders' names are the captions."]
    return look, None, ["There are no captions, so the cascade takes no prompt."]


def _look(source: Source, *, captioned: bool) -> _Look:
    workplace = Workplace(store="", storage_options={}, retry_for=BRIEF_PATIENCE_SECONDS, device="cpu")
    with Reader(workplace) as reader, contextlib.closing(Catalog()) as catalog:
        found = scan(list_source(source, reader, catalog), captioned=captioned)
        recipe = Recipe(workplace, replace(found.rules, captioned=False), {}, 3, None)
        sample = [
            _Seen(
                example.source,
                min(image.size),
                max(map(len, example.captions), default=0),
                _is_grey(image),
                _sentences(example.columns),
            )
            for example, image, _, _ in sample_of(found, recipe)
            if image
        ]
    if not sample:
        raise UsageError(f"Cannot read the images in {source.path}. Give a folder of images.")
    return _Look(found, sample)


def _sentences(columns: dict[str, Any]) -> dict[str, int]:
    prose = re.compile(r"[^{\[].*[^\W\d] [^\W\d]", re.DOTALL)
    return {name: len(text) for name, text in columns.items() if isinstance(text, str) and prose.match(text)}


def _is_grey(picture: Image.Image) -> bool:
    return bool(np.ptp(np.asarray(picture), axis=-1).max() == 0)


def _for_machine(typical_size: int, examples: int, choice: DeviceChoice) -> dict[str, Any]:
    import torch

    from workers.devices import local_device_kind, local_gpus

    device = local_device_kind(choice)
    ladders = _LADDERS["cpu" if device == "cpu" else "gpu"]
    sizes = next((ladder for ladder in ladders if ladder[-1] <= typical_size * 1.15), ladders[-1])
    if device == "cpu":
        machine, preset = counted(available_cores(), "CPU core"), "tiny"
        recipe = {"warmup_steps": 30, "steps": 2000, "steps_per_job": 250}
    else:
        gigabytes = torch.cuda.get_device_properties(0).total_memory / 2**30 if device == "cuda" else 0
        machine = f"{counted(local_gpus(), 'GPU')} of {gigabytes:.0f} GB" if device == "cuda" else "an Apple GPU"
        preset = "medium" if gigabytes >= 20 and examples >= 50_000 else "small"
        steps = min(max(examples * 5 // 1000, 20), 300) * 1000
        recipe = {"warmup_steps": 500, "steps": steps, "steps_per_job": 1000}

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
