"""Gives `train` its config, which for a run's store is the one that the run last recorded."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from orchestrator.startup.relocation import relocated_start, with_relocated_sources
from orchestrator.startup.user_code import stored_code
from schemas.config.code import is_instance
from schemas.config.loading import ConfigSource, apply_override, load_config, locate
from schemas.config.run import Cascade, Config
from schemas.config.text import ENCODER_KEYS
from schemas.errors import UsageError
from workers.store import RunStore
from workers.user_code import untrusted_code_error


def names_a_store(source: ConfigSource) -> bool:
    return isinstance(source, str | os.PathLike) and ("://" in os.fspath(source) or Path(source).is_dir())


def config_to_train(source: ConfigSource, overrides: Mapping[str, Any] | None, *, trust_code: bool) -> Config:
    if not (isinstance(source, str | os.PathLike) and names_a_store(source)):
        return load_config(source, overrides)
    overrides = dict(overrides or {})
    if "store" in overrides:
        raise UsageError("--set store: the store is the one that you have named. Leave this out, or give a config.")
    url = locate(os.fspath(source), Path.cwd())
    store = RunStore.at(url, _storage_options(overrides))
    if not store.exists():
        raise UsageError(f"There is no run at {store.location}. Give a config file, which `cascade init DATA` writes.")
    start = with_relocated_sources(store, relocated_start(store, None))
    raw = _as_given(start.config) | {"store": url, "self_contained": start.self_contained}
    config = load_config(raw, for_each_stage(overrides, start.config))
    if plugins := config.plugins():
        instances = [key for key, plugin in plugins.items() if is_instance(plugin.target)]
        if instances or not trust_code:
            key = [*instances, *plugins][0]
            raise untrusted_code_error(key, plugins[key])
        config.shipped_code = stored_code(store, start, plugins).packed()
    return config


def _as_given(recorded: Cascade) -> dict[str, Any]:
    """Leaves out what pretrained pipelines bring, which a config may not set."""
    raw = recorded.model_dump(mode="json")
    for stage, section in zip(recorded.stages, raw["stages"], strict=True):
        if stage.model.pretrained_model and stage.text and stage.text.pipeline_folder is not None:
            del section["text"]
    if raw["text"] and all(stage.has_own_text for stage in recorded.stages):
        raw["text"] = {key: value for key, value in raw["text"].items() if key not in ENCODER_KEYS}
    return raw


def _storage_options(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A run records no credentials, so the options that open it can only come from `--set`."""
    raw: dict[str, Any] = {}
    for key, value in overrides.items():
        if key.partition(".")[0] == "storage_options":
            apply_override(raw, key, value)
    return dict(raw.get("storage_options") or {})


def for_each_stage(overrides: Mapping[str, Any], config: Cascade) -> dict[str, Any]:
    """Spreads `defaults` over the stages of a config that has been validated, where their own keys would win."""
    if "defaults" in overrides:
        raise UsageError("--set defaults: name one of its keys, such as defaults.steps=2000.")
    shared = {key.removeprefix("defaults."): value for key, value in overrides.items() if key.startswith("defaults.")}
    spread = {f"stages.{stage.name}.{key}": value for key, value in shared.items() for stage in config.stages}
    return spread | {key: value for key, value in overrides.items() if not key.startswith("defaults.")}
