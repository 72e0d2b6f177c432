"""`cascade init`: looks at the data and at this machine, and writes a config for them."""

import importlib.resources
import itertools
import json
import os
import re
import shlex
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from orchestrator.cli.init_data import choose_encoder, look_at_data
from orchestrator.console.text import counted
from schemas.config.data import Source
from schemas.config.loading import load_config, locate, stores_named_in
from schemas.config.run import DeviceChoice
from schemas.errors import UsageError, suggest
from workers.runtime.cpus import available_cores

_ANY_STAGE = {"name": "base", "image_size": 64, "steps": 1}
_PLAIN_WORDS = {"folders", "alternatives", "whole", "first", "per_image"}
_LADDERS = {
    "cpu": [(16, 32), (8, 16), (8,)],
    "gpu": [(64, 256, 1024), (64, 256, 512), (64, 256), (64, 128), (32, 64), (16, 32), (8, 16), (8,)],
}


def write_config(data: str, out: Path, device: DeviceChoice = "auto", overrides: Mapping[str, Any] = {}) -> list[str]:
    """Returns what to tell the user."""
    if os.path.lexists(out):
        raise UsageError(f"{out} exists, and is left as it is. Choose another file with --out.")
    if out.suffix.lower() not in (".yaml", ".yml"):
        raise UsageError(f"--out: the config is YAML, for its comments. End {out.name} in .yaml.")
    source = _source_of(data, overrides)
    try:
        sample = look_at_data(source)
    except UsageError as error:
        if key := next((key for key in re.findall(r"(?:^|`)(data\.\w+)", str(error)) if key != "data.path"), None):
            raise UsageError(f"{error}\nGive `init` such a key with --set, as in --set {key}=VALUE.") from None
        raise
    found, path, folder = sample.scan, source.path or data, out.absolute().parent
    typical_size = int(statistics.median(seen.side for seen in sample.seen))
    # A sample of many images misses the longest captions.
    longest = max((len(caption.encode()) for caption in sample.captions), default=0)
    longest *= 1 if len(sample.seen) >= found.examples else 2
    keys = sample.source.model_dump(mode="json", exclude_defaults=True)
    keys |= {key: _as_seen_from(folder, keys[key]) for key in ("path", "images") if key in keys}

    values: dict[str, Any] = _for_machine(typical_size, found.examples, device) | {
        "device": device,
        "examples": f"{found.examples:,}",
        "typical_size": typical_size,
        "store": _unused_store(path, folder),
        "data": keys,
        "comments": sample.comments,
        "encoder": choose_encoder(sample) if sample.captions else None,
        "channels": 1 if all(seen.is_grey for seen in sample.seen) else 3,
        "validation": _held_out_share(found.examples),
        # T5 averages about four bytes a token; this leaves room for longer prompts.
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
        *sample.notes,
        f"Wrote {out}: a {sizes} px cascade for {values['machine']}.",
        f"Next: cascade train {shlex.quote(str(out))}",
    ]


def _source_of(data: str, overrides: Mapping[str, Any]) -> Source:
    keys = [f"data.{key}" for key in Source.model_fields if key not in ("path", "weight")]
    if other := next((key for key in overrides if key not in keys), None):
        raise UsageError(
            f"--set {other}: `init` takes only the keys that say how data are read. {suggest(other, keys)}"
        )
    loaded = load_config({"store": ".", "data": {"path": data}, "stages": [_ANY_STAGE]}, overrides)
    return loaded.sources_of("base").training[0]


def _held_out_share(examples: int) -> float:
    """About ten images at least, since a small set overfits soonest, and only they can tell its best checkpoint."""
    return round(min(max(10 / examples, 0.02), 0.1), 2) if examples >= 30 else 0


def _quoted(value: Any) -> str:
    if isinstance(value, str) and value in _PLAIN_WORDS:
        return value
    escaped = json.dumps(value, ensure_ascii=False)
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


def _for_machine(typical_size: int, examples: int, choice: DeviceChoice) -> dict[str, Any]:
    import torch

    from workers.runtime.devices import local_device_kind, local_gpus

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
