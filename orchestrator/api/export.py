"""Implements `export`, which writes a run's weights as safetensors files, diffusers pipelines or LoRA files."""

import contextlib
import functools
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from orchestrator.api.model_card import write_model_cards
from orchestrator.api.outputs import foreign_file_error, is_in_use
from orchestrator.startup.data import model_paths
from orchestrator.startup.relocation import relocated_start
from orchestrator.startup.stored_run import (
    Choices,
    check_guide,
    trained_stages,
    warn_of_unrecorded_sampling,
)
from orchestrator.startup.user_code import trusted_code
from schemas.config.code import Code
from schemas.config.run import Config
from schemas.errors import UsageError, suggest
from schemas.jobs import StageSpec
from schemas.log import logger
from schemas.records.checkpoints import Version
from schemas.records.exports import MANIFEST_FILE, Conventions, ExportedFile, ExportedStage, Manifest
from schemas.records.run import Encoder, Start
from workers.io.object_store import sha256_of
from workers.store import RunStore

if TYPE_CHECKING:
    from workers.stages.build import BuiltStage

_FORMATS = ("safetensors", "diffusers", "lora")
_LORA_FILE = "pytorch_lora_weights.safetensors"
_STAGE_KEYS = {"name", "image_size", "upsamples", "scale", "crop_size", "precision", "diffusion", "sampling"}


def export_run(
    store: RunStore, folder: Path, format: str, choices: Choices, config: Config | None, force: bool, trust_code: bool
) -> list[Path]:
    if format not in _FORMATS:
        raise UsageError(f"format: there is no '{format}'. {suggest(format, _FORMATS)}")
    start = relocated_start(store, config)
    names = trained = trained_stages(store, start)
    if format == "lora" and not (names := [name for name in trained if start.config.stage(name).lora]):
        raise UsageError("--format: no stage of this run has `lora`. Use diffusers or safetensors.")
    _check_spares_sources(start, [folder / name for name in names] if format != "safetensors" else [])
    for stage in map(start.config.stage, names):
        chosen = choices[stage.name].versions(store.stage(stage.name), stage)  # refuses a bad choice before any writing
        if format == "diffusers" and not stage.has_if_pipeline:
            check_guide(store, stage, chosen)
        warn_of_unrecorded_sampling(stage, config)
        place = folder / stage.name
        in_the_way = format != "safetensors" and is_in_use(place)
        if in_the_way and not (place.is_dir() and (force or Manifest.read(place).files)):
            remedy = "Give another folder, or add --force to write into it" if place.is_dir() else "Move it"
            raise UsageError(f"--out: {place} exists, and is not an earlier export. {remedy}.")
    # Building a model may run the user's code, which a file of weights needs only to merge LoRA.
    builds = format == "diffusers" or any(start.config.stage(name).lora for name in names)
    code = trusted_code(store, start, config, trust_code=trust_code) if builds else Code()
    specs = [StageSpec(start, name, code) for name in names]
    if format == "diffusers":
        _check_have_pipelines(specs)
    write = {"safetensors": _write_weights, "diffusers": _write_pipelines, "lora": _write_loras}[format]
    with _staging_folder(folder) as staged:
        versions = write(store, specs, choices, staged)
        if format == "safetensors":
            suffixes = (".safetensors", ".json")
            files = [_StagedFile(name, Path(), staged / (name + suffix)) for name in names for suffix in suffixes]
        else:
            files = [_StagedFile(name, Path(name), path) for name in names for path in (staged / name).rglob("*")]
        stages = {spec.name: _describe(spec, versions[spec.name], format) for spec in specs if format != "lora"}
        files = [file for file in files if file.path.is_file()]
        _install(files, stages, staged, folder, store.run_id() or "", start, force)
    for stage in start.config.stages:
        if stage.name not in names:
            logger.warning(
                f"Left out '{stage.name}', which {'has no LoRA' if stage.name in trained else 'is not trained yet'}."
            )
    written = {"safetensors": "{}.safetensors", "diffusers": "{}", "lora": f"{{}}/{_LORA_FILE}"}[format]
    return [folder / written.format(name) for name in names]


def _check_spares_sources(start: Start, places: list[Path]) -> None:
    """Refuses to write over a pretrained model that the run loads, even with `--force`."""
    for key, source in model_paths(start.config, start.encoders):
        for place in places:
            if place.is_dir() and _overlap(place.resolve(), Path(source).resolve()):
                raise UsageError(f"--out: the run cannot be opened without {source}, its `{key}`. Give another folder.")


def _overlap(first: Path, second: Path) -> bool:
    return first.is_relative_to(second) or second.is_relative_to(first)


def _describe(spec: StageSpec, version: Version, format: str) -> ExportedStage:
    """Returns the manifest's record of a stage. A pipeline holds all of its parts, so its record names no path."""
    config, encoder = spec.config, spec.encoder
    keys = config.model_dump(mode="json", include=_STAGE_KEYS)
    keys["diffusion"]["redraw_share"] = 0
    model = config.model.stock_pipeline and config.model.pretrained_model
    if config.model.backbone and not model:
        keys["model"] = config.model.backbone.model_dump(mode="json")
    if format == "diffusers":
        encoder = encoder and encoder.model_copy(update={"source": "", "pipeline_folder": None})
    elif config.model.runs_user_code:
        keys.pop("model", None)
    else:
        keys |= config.model_dump(mode="json", include={"autoencoder", "model"} if model else {"autoencoder"})
    shapes: dict[str, Any] = {"shape": config.shape, "input_shape": spec.example.low_resolution}
    return ExportedStage(keys=keys, channels=spec.example.channels, encoder=encoder, step=version.step, **shapes)


@contextlib.contextmanager
def _staging_folder(folder: Path) -> Iterator[Path]:
    """Yields a temporary folder inside `folder`, so that a failure leaves an earlier export, or nothing."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as temporary:
            yield Path(temporary)
    finally:
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


class _StagedFile(NamedTuple):
    stage: str
    home: Path
    """The folder of the export that holds the file's manifest. Each pipeline has its own, so that it can be moved."""
    path: Path


def _install(
    files: list[_StagedFile],
    stages: dict[str, ExportedStage],
    staged: Path,
    folder: Path,
    run: str,
    start: Start,
    force: bool,
) -> None:
    """Moves the files into place, unless one would replace something other than this run's earlier export."""
    manifests = {file.home: dict(Manifest.read(folder / file.home).files) for file in files}
    for file in files:
        final = folder / file.path.relative_to(staged)
        name = file.path.relative_to(staged / file.home).as_posix()
        if final.is_dir():
            raise UsageError(f"--out: {final} is a folder. Move it, or give another place.")
        new = sha256_of(file.path)
        known = manifests[file.home].get(name)
        old = sha256_of(final) if final.exists() else new
        if old != new and not force and not (known and known.run == run and old in known.sha256):
            raise foreign_file_error(final, "--out")
        conventions = Conventions.of(start.config, StageSpec(start, file.stage).encoder, file.stage)
        manifests[file.home][name] = ExportedFile(run=run, sha256=sorted({old, new}), conventions=conventions)

    for home, listed in manifests.items():
        (folder / home).mkdir(exist_ok=True)
        own = {file.stage: stages[file.stage] for file in files if file.home == home and file.stage in stages}
        manifest = Manifest(files=listed, stages=own or Manifest.read(folder / home).stages)
        (staged / MANIFEST_FILE).write_text(manifest.model_dump_json(indent=1), "utf-8")
        mode = (staged / MANIFEST_FILE).stat().st_mode
        (staged / MANIFEST_FILE).replace(folder / home / MANIFEST_FILE)
    for file in files:
        final = folder / file.path.relative_to(staged)
        final.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(PermissionError):
            file.path.chmod(mode)  # safetensors makes its files private
        file.path.replace(final)
        if force and file.home != Path():  # diffusers would load another pipeline's shards in place of this file
            final.with_name(f"{final.name}.index.json").unlink(missing_ok=True)


def _merged_model(store: RunStore, spec: StageSpec, choices: Choices) -> "tuple[Version, BuiltStage]":
    from workers.stages.build import BuiltStage
    from workers.stages.lora import merge_lora
    from workers.weights.load import read_weights

    version, weights = read_weights(store.stage(spec.name), spec.config, choices[spec.name])
    built = BuiltStage(spec, weights, step=version.step)
    if spec.config.lora:
        merge_lora(built.model)
    return version, built


def _write_weights(store: RunStore, specs: list[StageSpec], choices: Choices, folder: Path) -> dict[str, Version]:
    from workers.checkpoint.snapshot import Tensors
    from workers.weights.load import read_weights

    versions = {}
    for spec in specs:
        name, stage = spec.name, spec.config
        if stage.lora:
            versions[name], built = _merged_model(store, spec, choices)
            weights = Tensors.of(built.model.state_dict().items())
        else:
            versions[name], weights = read_weights(store.stage(name), stage, choices[name])
        weights.save(folder / f"{name}.safetensors")
        arguments = stage.model.network_arguments(spec.example.denoised)
        arguments = arguments or stage.model.model_dump(mode="json", exclude={"inherited"})
        (folder / f"{name}.json").write_text(json.dumps(arguments, indent=1))
    return versions


def _write_loras(store: RunStore, specs: list[StageSpec], choices: Choices, folder: Path) -> dict[str, Version]:
    from workers.checkpoint.snapshot import Tensors
    from workers.stages.lora import lora_file_weights
    from workers.weights.load import read_weights

    versions = {}
    for spec in specs:
        versions[spec.name], weights = read_weights(store.stage(spec.name), spec.config, choices[spec.name])
        (folder / spec.name).mkdir()
        Tensors(lora_file_weights(weights.by_name(), spec.config)).save(folder / spec.name / _LORA_FILE)
    return versions


def _check_have_pipelines(specs: list[StageSpec]) -> None:
    from workers.stages.build import make_stage

    for spec in specs:
        if not make_stage(spec).defines("export_pipeline"):
            remedy = "Use safetensors."
            raise UsageError(f"--format: '{spec.name}' is not the built-in model, and has no pipeline. {remedy}")


def _write_pipelines(store: RunStore, specs: list[StageSpec], choices: Choices, folder: Path) -> dict[str, Version]:
    import torch

    from workers.encoders import open_text_encoder
    from workers.encoders.base import quiet_transformers
    from workers.stages.lora import merge_lora
    from workers.weights.load import load_guide

    def merged_guide(spec: StageSpec, step: int) -> Any:
        if (guide := load_guide(store, spec, step)) is not None and spec.config.lora:
            merge_lora(guide)
        return guide

    text_encoder = functools.lru_cache(1)(lambda encoder: open_text_encoder(encoder, torch.device("cpu")).parts())
    versions: dict[str, Version] = {}
    first_with: dict[Encoder, str] = {}
    for spec in specs:
        name = spec.name
        # A pretrained pipeline is written with the encoder that it came with.
        encoder = (
            spec.encoder if spec.encoder and spec.encoder.source and not spec.config.model.stock_pipeline else None
        )
        versions[name], built = _merged_model(store, spec, choices)
        built.context.guide = functools.partial(merged_guide, spec, built.step)
        with quiet_transformers():
            built.stage.export_pipeline(built.model.eval(), text_encoder(encoder) if encoder else None, folder / name)
        if encoder and (first := first_with.setdefault(encoder, name)) != name:
            for path in (folder / name).glob("text_encoder/*.safetensors"):
                _hard_link(folder / first / "text_encoder" / path.name, path)
    write_model_cards(specs, versions, choices, folder)
    return versions


def _hard_link(original: Path, copy: Path) -> None:
    """Replaces `copy` with a hard link where possible, so that a large encoder takes disk space only once."""
    copy.unlink()
    try:
        os.link(original, copy)
    except OSError:
        shutil.copyfile(original, copy)
