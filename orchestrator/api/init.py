"""Implements `cascade init`, which reads a sample of the data and writes a config for them and the hardware."""

import functools
import itertools
import json
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import loky

from orchestrator.api import sizing
from orchestrator.api.data_sample import Ask, DataSample, choose_encoder, sample_data
from orchestrator.api.fine_tuning import fine_tuning_values, read_cascade
from orchestrator.api.sizing import Hardware, StageRecipe
from orchestrator.console.text import counted
from orchestrator.startup.placement import MEMORY_OF_AN_UNKNOWN_GPU
from schemas.config.data import Source
from schemas.config.loading import load_config, locate, stores_named_in
from schemas.config.run import DeviceChoice
from schemas.errors import UsageError, suggest
from schemas.footprint import Footprint
from schemas.gpus import GIB, requested_gpu_memory
from schemas.jobs import StageSpec
from schemas.log import logger
from schemas.records.run import Encoder, Encoders, Start

_ANY_STAGE = {"name": "base", "image_size": 64, "steps": 1}
_PLAIN_WORDS = {"folders", "alternatives", "whole", "first", "per_image"}
_DEFAULT_ENCODER_DIM = 512


def write_config(
    data: str,
    out: Path,
    device: DeviceChoice = "auto",
    overrides: Mapping[str, Any] = {},
    ask: Ask | None = None,
    *,
    gpus: int | None = None,
    gpu_memory: float | None = None,
    gpu_type: str | None = None,
    pretrained: Sequence[str] = (),
) -> None:
    """Writes a commented config to `out`. Without `ask`, it guesses what a caption file of several lines means.

    It is sized for this machine, or for `gpus` GPUs with `gpu_memory` GB each, or of `gpu_type`. With `pretrained`, it
    fine-tunes those pipelines.
    """
    if os.path.lexists(out):
        raise UsageError(f"{out} exists, and is left as it is. Choose another file with --out.")
    if out.suffix.lower() not in (".yaml", ".yml"):
        raise UsageError(f"--out: the config is YAML, for its comments. End {out.name} in .yaml.")
    hardware = _hardware(device, gpus, requested_gpu_memory(gpu_memory, gpu_type))
    source = _source_of(data, overrides)
    pipelines = read_cascade(pretrained)
    try:
        sample = sample_data(source, ask, wants_captions=not pipelines or any(keys.reads_text for keys in pipelines))
    except UsageError as error:
        if key := next((key for key in re.findall(r"(?:^|`)(data\.\w+)", str(error)) if key != "data.path"), None):
            raise UsageError(f"{error}\nGive `init` such a key with --set, as in --set {key}=VALUE.") from None
        raise
    found = sample.scan
    folder = out.absolute().parent
    if pretrained:
        template = "init_fine_tuning.yaml.jinja"
        values, what = fine_tuning_values(pipelines, sample, hardware, overrides.get("data.fit"))
        for stage in values["stages"]:
            stage["pretrained"] = _relative_if_near(folder, stage["pretrained"])
    else:
        template = "init.yaml.jinja"
        values, what = _values_from_scratch(sample, hardware, overrides)
    keys = sample.source.model_dump(mode="json", exclude_defaults=True)
    keys |= {key: _relative_if_near(folder, keys[key]) for key in ("path", "images") if key in keys}
    if "flip" in sample.comments:
        keys["flip"] = sample.source.flip
    values |= {
        "machine": _describe(hardware),
        "device": device,
        "examples": f"{found.examples:,}",
        "store": _unused_store(source.path or data, folder),
        "data": keys,
        "comments": sample.comments,
    }
    loader = jinja2.PackageLoader(__package__, "")
    environment = jinja2.Environment(
        loader=loader, undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters["quoted"] = _quoted
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(environment.get_template(template).render(values), encoding="utf-8")

    logger.info(f"Found {counted(found.examples, 'image')} of about {values['typical_size']} px ({found.layout}).")
    for note in sample.notes:
        logger.info(note)
    logger.info(f"Wrote {out}: {what} for {values['machine']}.")
    if hardware.device != "cpu":
        command = f"cascade plan {shlex.quote(str(out))} --measure"
        if hardware.gpus > 1:
            command += f" --gpus {hardware.gpus}"
        logger.info(f"To learn its hours, its memory and how many GPUs it can use, run this on such a GPU: {command}")
    logger.info(f"Next: cascade train {shlex.quote(str(out))}")


def _values_from_scratch(
    sample: DataSample, hardware: Hardware, overrides: Mapping[str, Any]
) -> tuple[dict[str, Any], str]:
    """Returns the template's values for a new cascade, and a few words on it."""
    fit = overrides.get("data.fit") or sample.choose_fit("buckets")
    typical_size = sample.typical_size(fit)
    is_grey = all(seen.is_grey for seen in sample.seen)
    channels = 1 if is_grey else 3
    tokens, cut = sizing.max_tokens(sample.captions)
    footprints = functools.partial(_footprints, channels, tokens if sample.captions else None)
    recipe = sizing.size_recipe(sample.scan.examples, typical_size, hardware, footprints)
    if recipe.wants_flips and "data.flip" not in overrides:
        if sizing.flips_seem_harmless(sample.captions, is_grey=is_grey):
            sample.choose("flip", True, "against overfitting; set it to false if left and right matter, as in writing")
        else:
            sample.comments["flip"] = "true helps against overfitting, unless left and right matter, as in writing"
    if not sample.captions:
        sample.notes.append("There are no captions, so the cascade takes no prompt.")
    if cut:
        share = f"About {cut:.0%} of the captions are" if cut >= 0.01 else "A few captions are"
        sample.notes.append(f"{share} longer than `text.max_tokens` ({tokens}), and will be cut.")
    values: dict[str, Any] = vars(recipe) | {
        "epochs": sizing.describe_epochs(recipe.steps * recipe.stages[0].batch_size / sample.scan.examples),
        "typical_size": typical_size,
        "fit": fit,
        "encoder": choose_encoder(sample) if sample.captions else None,
        "channels": channels,
        "max_tokens": tokens,
        "preview_count": 4 if recipe.stages[-1].image_size > 256 else 16,
    }
    return values, f"a cascade of {' -> '.join(str(stage.image_size) for stage in recipe.stages)} px"


def _source_of(data: str, overrides: Mapping[str, Any]) -> Source:
    keys = [f"data.{key}" for key in [*Source.model_fields, "fit"] if key not in ("path", "weight")]
    if other := next((key for key in overrides if key not in keys), None):
        remedy = suggest(other, keys)
        raise UsageError(f"--set {other}: `init` takes only the keys that say how data are read. {remedy}")
    loaded = load_config({"store": ".", "data": {"path": data}, "stages": [_ANY_STAGE]}, overrides)
    return loaded.sources_of("base").training[0]


def _quoted(value: Any) -> str:
    if isinstance(value, str) and value in _PLAIN_WORDS:
        return value
    escaped = json.dumps(value, ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in escaped)


def _relative_if_near(folder: Path, path: str) -> str:
    is_near = "://" not in path and Path(path).is_relative_to(folder.resolve().parent)
    return Path(os.path.relpath(path, folder.resolve())).as_posix() if is_near else path


def _unused_store(path: str, folder: Path) -> str:
    """Names the store after the data. If that name is taken, it adds their parent folder, and then a number."""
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


def _hardware(choice: DeviceChoice, gpus: int | None, memory: int | None) -> Hardware:
    """Returns the GPUs that were asked for, with this machine's standing in for what was left out."""
    from workers.runtime.devices import gpu_memory, local_device_kind, local_gpus

    if gpus is None and memory is None:
        device = local_device_kind(choice)
        return Hardware(device, local_gpus(), gpu_memory() or 0) if device == "cuda" else Hardware(device)
    if choice not in ("auto", "cuda"):
        raise UsageError(f"--device: {choice} cannot be combined with options that describe CUDA GPUs. Leave it out.")
    if gpus is not None and gpus < 1:
        raise UsageError(f"--gpus: should be at least 1, not {gpus}.")
    if (memory := memory or gpu_memory()) is None:
        memory = MEMORY_OF_AN_UNKNOWN_GPU
        logger.info(f"Each GPU is taken to have {memory // GIB} GB. Give --gpu-memory or --gpu-type if that is wrong.")
    return Hardware("cuda", gpus or local_gpus() or 1, memory)


def _describe(hardware: Hardware) -> str:
    if hardware.device == "cuda":
        return f"{counted(hardware.gpus, 'GPU')} of {hardware.gpu_memory / GIB:.0f} GB"
    return counted(loky.cpu_count(), "CPU core") if hardware.device == "cpu" else "an Apple GPU"


def _footprints(channels: int, tokens: int | None, stages: Sequence[StageRecipe], dropout: float) -> list[Footprint]:
    """Traces the models of a cascade that has no config yet."""
    from workers.stages.cost import built_footprint, trace

    drafts = [
        {"name": s.name, "image_size": s.image_size, "crop_size": s.crop_size, "steps": 1}
        | {"model": {"kind": "transformer", "preset": s.preset, "dropout": dropout}}
        for s in stages
    ]
    config = load_config({"store": ".", "data": {"path": ".", "channels": channels}, "stages": drafts})
    encoder = Encoder(source="", revision="", dim=_DEFAULT_ENCODER_DIM, max_tokens=tokens) if tokens else None
    start = Start.without_data(config.cascade(), Encoders(encoder))
    specs = (StageSpec(start, stage.name) for stage in stages)
    return [trace(spec).footprint or built_footprint(spec) for spec in specs]
