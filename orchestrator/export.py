"""Writes a run's weights out of its store."""

import functools
import json
import shutil
from pathlib import Path

from schemas.errors import UsageError, suggest
from schemas.records import Version
from workers.models.unet_arguments import unet_arguments
from workers.store import RunStore, StageStore

_FORMATS = ("safetensors",)


def export_run(store: RunStore, folder: Path, format: str) -> list[Path]:
    if format not in _FORMATS:
        raise UsageError(f"format: there is no '{format}'. {suggest(format, _FORMATS)}")
    start, paths = store.current_start(), []
    for config in start.config.stages:
        stage, path = store.stage(config.name), folder / f"{config.name}.safetensors"
        if stage.load(functools.partial(_copy_weights, stage, path))[1]:
            arguments = unet_arguments(config, start.config.data.channels, start.encoder.dim if start.encoder else None)
            path.with_suffix(".json").write_text(json.dumps(arguments, indent=1))
            paths.append(path)
    if not paths:
        raise UsageError(f"No stage of {store.location} is trained yet. Run `cascade train` first.")
    return paths


def _copy_weights(stage: StageStore, path: Path, version: Version) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")  # an earlier export stays whole until this one is
    try:
        with stage.blob(version, version.sampling_blob) as weights:
            shutil.copyfile(weights, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
