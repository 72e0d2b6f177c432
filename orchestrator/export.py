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
    start = store.current_start()
    versions = [version for stage in start.config.stages if (version := store.stage(stage.name).latest())]
    if not versions:
        raise UsageError(f"No stage of {store.location} is trained yet. Run `cascade train` first.")
    folder.mkdir(parents=True, exist_ok=True)
    paths = []
    for version in versions:
        stage, path = store.stage(version.stage), folder / f"{version.stage}.safetensors"
        stage.read_following(version, functools.partial(_copy_weights, stage, path))
        text_dim = start.encoder.dim if start.encoder else None
        arguments = unet_arguments(start.config.stage(version.stage), start.config.data.channels, text_dim)
        path.with_suffix(".json").write_text(json.dumps(arguments, indent=1))
        paths.append(path)
    return paths


def _copy_weights(stage: StageStore, path: Path, version: Version) -> None:
    partial = path.with_name(f".{path.name}.partial")  # an earlier export stays whole until this one is
    try:
        with stage.blob(version, version.sampling_blob) as weights:
            shutil.copyfile(weights, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
