"""Implements `export`, which writes a run's weights as safetensors files or diffusers pipelines."""

import contextlib
import functools
import importlib.resources
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jinja2

from orchestrator.api.outputs import foreign_file_error, is_in_use
from orchestrator.startup.stored_run import (
    Choices,
    check_guide,
    relocated_encoder,
    trained_stages,
    warn_of_unrecorded_sampling,
)
from orchestrator.startup.user_code import trusted_code
from schemas.config.run import Config
from schemas.errors import UsageError, suggest
from schemas.jobs import StageSpec
from schemas.log import logger
from schemas.records.exports import MANIFEST_FILE, Conventions, ExportedFile, Manifest
from schemas.records.run import Start, Version
from workers.io.object_store import sha256_of
from workers.store import RunStore

_FORMATS = ("safetensors", "diffusers")
_PIPELINE_TOKENS = 77


def export_run(
    store: RunStore, folder: Path, format: str, choices: Choices, config: Config | None, force: bool, trust_code: bool
) -> list[Path]:
    if format not in _FORMATS:
        raise UsageError(f"format: there is no '{format}'. {suggest(format, _FORMATS)}")
    start = store.current_start()
    names = trained_stages(store, start)
    for stage in map(start.config.stage, names):
        chosen = choices[stage.name].versions(store.stage(stage.name), stage)  # refuses a bad choice before any writing
        if format == "diffusers" and not stage.has_if_pipeline:
            check_guide(store, stage, chosen)
        warn_of_unrecorded_sampling(stage, config)
        place = folder / stage.name
        in_the_way = format == "diffusers" and is_in_use(place)
        if in_the_way and not (place.is_dir() and (force or Manifest.read(place).files)):
            remedy = "Give another folder, or add --force to write into it" if place.is_dir() else "Move it"
            raise UsageError(f"--out: {place} exists, and is not an earlier export. {remedy}.")
    specs = []
    if format == "diffusers":
        code = trusted_code(start, config, trust_code=trust_code)
        specs = [StageSpec(start, name, code) for name in names]
        _check_have_pipelines(specs)
    with _staging_folder(folder) as staged:
        if format == "diffusers":
            _write_pipelines(store, specs, choices, config, staged)
            files = [_StagedFile(name, Path(name), path) for name in names for path in (staged / name).rglob("*")]
        else:
            _write_weights(store, start, names, choices, staged)
            suffixes = (".safetensors", ".json")
            files = [_StagedFile(name, Path(), staged / (name + suffix)) for name in names for suffix in suffixes]
        _install([file for file in files if file.path.is_file()], staged, folder, store.run_id() or "", start, force)
    for stage in start.config.stages:
        if stage.name not in names:
            logger.warning(f"Left out '{stage.name}', which is not trained yet.")
    return [folder / (name if format == "diffusers" else f"{name}.safetensors") for name in names]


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


def _install(files: list[_StagedFile], staged: Path, folder: Path, run: str, start: Start, force: bool) -> None:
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
        conventions = Conventions.of(start.config, start.encoder, file.stage)
        manifests[file.home][name] = ExportedFile(run=run, sha256=sorted({old, new}), conventions=conventions)

    for home, listed in manifests.items():
        (folder / home).mkdir(exist_ok=True)
        (staged / MANIFEST_FILE).write_text(Manifest(files=listed).model_dump_json(indent=1), "utf-8")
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


def _write_weights(store: RunStore, start: Start, names: list[str], choices: Choices, folder: Path) -> None:
    from workers.weights.load import read_weights

    for name in names:
        stage = start.config.stage(name)
        read_weights(store.stage(name), stage, choices[name])[1].save(folder / f"{name}.safetensors")
        arguments = stage.model.network_arguments(StageSpec(start, name).example)
        arguments = arguments or stage.model.model_dump(mode="json", exclude={"inherited"})
        (folder / f"{name}.json").write_text(json.dumps(arguments, indent=1))


def _check_have_pipelines(specs: list[StageSpec]) -> None:
    from workers.stages.build import make_stage

    for spec in specs:
        if not make_stage(spec).defines("export_pipeline"):
            remedy = "Use safetensors."
            raise UsageError(f"--format: '{spec.name}' is not the built-in model, and has no pipeline. {remedy}")


def _write_pipelines(
    store: RunStore, specs: list[StageSpec], choices: Choices, config: Config | None, folder: Path
) -> None:
    import torch

    from workers.encoders import open_text_encoder
    from workers.encoders.base import quiet_transformers
    from workers.stages.build import BuiltStage
    from workers.standalone.sampling import sampling_timesteps
    from workers.weights.load import load_guide, read_weights

    names = [spec.name for spec in specs]
    start = specs[0].start
    encoder = start.encoder
    versions: dict[str, Version] = {}
    text = None
    if encoder and encoder.source:
        text = open_text_encoder(relocated_encoder(encoder, config), torch.device("cpu")).parts()
    for name, spec in zip(names, specs, strict=True):
        versions[name], weights = read_weights(store.stage(name), spec.config, choices[name])
        built = BuiltStage(spec, weights, step=versions[name].step)
        built.context.guide = functools.partial(load_guide, store, spec, built.step)
        with quiet_transformers():
            built.stage.export_pipeline(built.model.eval(), text, folder / name)
        if name != names[0]:
            for path in (folder / name).glob("text_encoder/*.safetensors"):
                _hard_link(folder / names[0] / "text_encoder" / path.name, path)
    source = importlib.resources.files(__package__).joinpath("model_card.md.jinja").read_text("utf-8")
    card = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True).from_string(source)
    plain = bool(text and encoder and encoder.max_tokens == _PIPELINE_TOKENS and encoder.lowercase)
    for name in names:
        chain = start.config.chain(name)
        if not all(stage.model.backbone for stage in chain):
            continue  # the card describes the built-in pipelines
        chain = chain[max((place + 1 for place, stage in enumerate(chain) if stage.name not in names), default=0) :]
        about = {"chain": chain, "versions": versions, "choices": choices, "encoder": encoder, "plain": plain}
        readme = card.render(about, channels=start.config.data.channels, timesteps=sampling_timesteps)
        (folder / name / "README.md").write_text(readme, "utf-8")
    stock = [spec.config for spec in specs if spec.config.has_if_pipeline]
    remedy = "so give them `prompt_embeds`"
    if stock and encoder and text and not encoder.lowercase:
        logger.warning(f"The stock pipelines lower-case a plain prompt, and this run does not, {remedy}.")
    elif stock and encoder and text and not plain:
        lengths = f"{_PIPELINE_TOKENS} tokens, and this run was trained on {encoder.max_tokens}"
        logger.warning(f"The stock pipelines pad a plain prompt to {lengths}, {remedy}, as each README.md shows.")
    for stage in stock:
        if stage.sampling.model_dump(include={"guidance_interval", "autoguidance"}, exclude_defaults=True):
            logger.warning(f"The stock pipeline of '{stage.name}' has no guidance interval and no autoguidance.")


def _hard_link(original: Path, copy: Path) -> None:
    """Replaces `copy` with a hard link where possible, so that a large encoder takes disk space only once."""
    copy.unlink()
    try:
        os.link(original, copy)
    except OSError:
        shutil.copyfile(original, copy)
