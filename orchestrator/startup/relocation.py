"""Lets a run open after it has been moved or sent: it copies local inputs into the store, and finds them again."""

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.startup.provenance import secrets_of
from schemas.config.code import Code
from schemas.config.run import Cascade, Config
from schemas.log import logger
from schemas.records.run import Start, digest
from workers.store import RunStore
from workers.store.copies import RELATIVE_PATH
from workers.user_code import gather

# A larger model would delay each new run by minutes, and fill a disk in a sweep.
_MAX_COPY_BYTES = 2 * 10**9


@dataclass
class _LocalModel:
    """A folder from which a run loads frozen networks."""

    source: str
    keys: list[str] = field(default_factory=list)  # the config keys that name it
    revisions: dict[str, str] = field(default_factory=dict)  # the digest of each subfolder that is loaded

    @property
    def key(self) -> str:
        return digest(self.revisions)

    def is_at(self, place: str) -> bool:
        from workers.encoders.hub import has_revision

        return all(has_revision(Path(place, folder), revision) for folder, revision in self.revisions.items())


def _named_models(config: Cascade) -> dict[str, str]:
    """Returns the models that a config names, by key."""
    named = {"text": config.text.encoder if config.text else None}
    for stage in config.stages:
        for key, section in {"autoencoder": stage.autoencoder, "pretrained": stage.model.pretrained_model}.items():
            named[f"{stage.name}.{key}"] = section.pretrained if section else None
        named[f"{stage.name}.text"] = stage.text.encoder if stage.text else None
    return {key: name for key, name in named.items() if name and Path(name).is_absolute()}


def _local_models(start: Start) -> list[_LocalModel]:
    parts = [(encoder.source, encoder.folder, encoder.revision) for encoder in start.encoders.all()]
    for stage in start.config.stages:
        if (vae := stage.autoencoder) and vae.latents:
            parts.append((vae.pretrained, vae.latents.folder, vae.latents.revision))
        if (model := stage.model.pretrained_model) and model.pipeline:
            parts.append((model.pretrained, model.pipeline.network_folder, model.pipeline.revision))
    models: dict[str, _LocalModel] = {}
    for source, folder, revision in parts:
        if Path(source).is_absolute():
            keys = [key for key, name in _named_models(start.config).items() if name == source]
            models.setdefault(source, _LocalModel(source, keys)).revisions[folder] = revision
    return list(models.values())


def with_copies(store: RunStore, draft: Start, config: Config, code: Code) -> Start:
    """Copies the user's code and small local models into the store, and returns the record that leads to them."""
    draft = draft.model_copy(update={"store": store.location, "self_contained": config.self_contained})
    if not config.self_contained:
        return draft
    for model in _local_models(draft):
        is_base = any(key.endswith(".pretrained") for key in model.keys)  # a fine-tuning only refers to its base
        if not is_base and not store.copies.has_model(model.key):
            _copy_model(store, model)
    if code.live:  # an object is recorded by its name, by which it can be found again unless a script defined it
        plugins = draft.config.plugins().items()
        code = gather({key: plugin for key, plugin in plugins if not plugin.target.startswith("__main__:")})
    secrets = secrets_of(config)
    if leaky := next((m.path for m in code.modules.values() if any(secret in m.text for secret in secrets)), None):
        logger.warning(f"{leaky} holds one of the run's credentials, so the store gets no copy of your code.")
        return draft
    return draft.model_copy(update={"code_copy": store.copies.add_code(code)}) if code.modules else draft


def _copy_model(store: RunStore, model: _LocalModel) -> None:
    from workers.encoders.hub import files_to_load

    paths = [path for folder in model.revisions for path in files_to_load(Path(model.source), folder)]
    files = {path.relative_to(model.source).as_posix(): path for path in paths}
    if sum(path.stat().st_size for path in paths) <= _MAX_COPY_BYTES and all(re.match(RELATIVE_PATH, n) for n in files):
        store.copies.add_model(model.key, files)


def relocated_start(store: RunStore, config: Config | None) -> Start:
    """Returns the latest start, with the places at which this machine has its local models, code and shared data."""
    start = store.current_start()
    moved = {model.source: _find_model(store, start, config, model) for model in _local_models(start)}
    for plugin in start.config.plugins().values():
        file, _, name = plugin.target.rpartition(":")
        if file.endswith(".py") and not _exists(file) and (place := _beside_the_store(store, start, file)):
            moved[plugin.target] = f"{place}:{name}"
    return with_relocated_data(store, _with_paths(start, moved), config)


def with_relocated_data(store: RunStore, start: Start, config: Config | None) -> Start:
    prepared = start.config.data.prepared
    if not prepared or "://" in prepared or Path(prepared).is_dir():
        return start
    place = (config and config.data.prepared) or _beside_the_store(store, start, prepared)
    return _with_paths(start, {prepared: place or prepared})


def with_relocated_sources(store: RunStore, start: Start) -> Start:
    """Follows the images too, if they have moved along with the store. Only training reads them."""
    paths = (path for source in start.config.all_sources() for path in (source.path, source.images) if path)
    gone = (path for path in paths if Path(path).is_absolute() and not _exists(path))
    return _with_paths(start, {path: _beside_the_store(store, start, path) or path for path in gone})


def _with_paths(start: Start, moved: dict[str, str]) -> Start:
    """Replaces paths wherever they stand. A model's recurs in the config, and in what was read from the model."""
    if all(old == new for old, new in moved.items()):
        return start
    record = start.model_dump_json(exclude={"schedules"})
    for paths in moved.items():
        old, new = (json.dumps(path, ensure_ascii=False) for path in paths)
        record = record.replace(old, new)
    return Start.model_validate_json(record)


def _find_model(store: RunStore, start: Start, config: Config | None, model: _LocalModel) -> str:
    given = _named_models(config) if config else {}
    places = [*(given.get(key) for key in model.keys), model.source, _beside_the_store(store, start, model.source)]
    folders = list(dict.fromkeys(place for place in places if place and Path(place).is_dir()))
    has_copy = store.copies.has_model(model.key)
    if len(folders) + has_copy > 1 and (found := next(filter(model.is_at, folders), None)):
        return found
    if has_copy:
        return str(store.copies.model_folder(model.key))
    # Loading checks the weights, and some commands need none.
    return folders[0] if folders else model.source


def _beside_the_store(store: RunStore, start: Start, path: str) -> str | None:
    """Returns what `path` has become, if it was moved together with the store."""
    if start.store is None or "://" in start.store + store.location:
        return None
    place = os.path.normpath(Path(store.location, os.path.relpath(path, start.store)))
    return place if _exists(place) else None


def _exists(path: str) -> bool:
    """For a glob, it tells whether the folder above its first wildcard exists."""
    fixed = re.split(r"[*?[{]", path)[0]
    return Path(path).exists() or (fixed != path and Path(fixed.rpartition("/")[0]).is_dir())
