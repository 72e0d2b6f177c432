"""Lets a stored run keep its own defaults when those of the package change.

A run records every key of its config. `migrate_start` brings that record up to today's keys when it is read, and
`with_recorded_defaults` takes from it what a config leaves out. The code that trains never asks how old a run is.
"""

from collections.abc import Collection
from typing import Any

from pydantic import ValidationError

from schemas.config.code import Plugin
from schemas.config.fields import Section, given_keys
from schemas.config.messages import explain
from schemas.config.models import kind_of
from schemas.config.run import Cascade, Config
from schemas.errors import UsageError
from schemas.text_files import ENCODING_OF_FIRST_RELEASE
from schemas.urls import without_url_secrets

# For each key that is newer than the first release, the value that describes a run which was stored without it.
# A key under `stages` stands for that key of every stage, as in "stages.optimizer.nesterov".
VALUES_BEFORE_A_KEY_EXISTED: dict[str, Any] = {
    "data.encoding": ENCODING_OF_FIRST_RELEASE,
    "data.caption_lines": "alternatives",
    "data.split_by": "path",
    "data.value_range": None,
    "data.fit": "crop",
    "text.max_unknown": 1.0,
    "text.revision": None,
    "stages.scale": None,
    "stages.lora": None,
    "stages.autoencoder": None,
    "stages.diffusion.objective": "ddpm",
    "stages.diffusion.density": "uniform",
    "stages.diffusion.shift": 1.0,
    "stages.diffusion.residual_scale": 0.0,
    "stages.sampling.guidance_interval": [0, 999],
    "stages.sampling.autoguidance": 1.0,
    "stages.degradations": None,
    "stages.optimizer.decay_from": None,
    "stages.keep.guide": False,
    "stages.shard_model": False,
}
# A class that was given in Python is recorded by the module that defined it then.
_MOVED_MODULES = {
    "workers.models.diffusion": "workers.stages.diffusion",
    "workers.models.protocol": "workers.stages.base",
}

# A run keeps its intervals, since `early_stopping.patience` counts evaluations. Its classes are part of its model.
_INHERITED_ALTHOUGH_AUTO = ("preview.every", "evaluation.every", "text.classes")

# A recorded model or objective changes the defaults of these, so even a value that equals today's default is written.
_SECTIONS_THAT_FOLLOW_THE_MODEL = (".optimizer.", ".diffusion.", ".sampling.")

# These choose a model, and the rest of its section follows from them.
_MODEL_CHOICES = ("preset", "dims", "target", "pretrained")


def migrate_start(record: dict[str, Any]) -> dict[str, Any]:
    """Returns a stored start as this release would have written it."""
    for key, value in VALUES_BEFORE_A_KEY_EXISTED.items():
        _fill(record.get("config"), key.split("."), value)
    _move_targets(record.get("config"))
    # 0.1.0 recorded a token before a URL's @. It is not shown again, or copied into a later start.
    return dict(_without_secrets(record))


def without_newer_keys(stage: dict[str, Any], prefix: str = "stages.") -> dict[str, Any]:
    """Drops the keys of a stage's dump that have the value from before they existed, to keep its digest stable."""
    return {
        key: without_newer_keys(value, f"{prefix}{key}.") if isinstance(value, dict) else value
        for key, value in stage.items()
        if (prefix + key, value) not in VALUES_BEFORE_A_KEY_EXISTED.items()
    }


def _move_targets(value: Any) -> None:
    if isinstance(value, list):
        for item in value:
            _move_targets(item)
    elif isinstance(value, dict):
        module, _, name = str(value.get("target")).rpartition(":")
        if module in _MOVED_MODULES:
            value["target"] = f"{_MOVED_MODULES[module]}:{name}"
        _move_targets([value.get(key) for key in ("stages", "model", "callbacks")])


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        # Options are passed to the user's code as they are, and prompts are no URLs to open.
        return {key: item if key in ("options", "prompts") else _without_secrets(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_secrets, value))
    return without_url_secrets(value) if isinstance(value, str) else value


def _fill(section: Any, path: list[str], value: Any) -> None:
    if isinstance(section, list):
        for item in section:
            _fill(item, path, value)
    elif isinstance(section, dict) and len(path) > 1:
        _fill(section.get(path[0]), path[1:], value)
    elif isinstance(section, dict):
        section.setdefault(path[0], value)


def with_recorded_defaults(
    config: Config, recorded: Cascade, trained: Collection[str]
) -> tuple[Config, dict[str, Any]]:
    """Returns the config with the run's values for omitted keys, and those of them that differ from the defaults.

    Only the stages in `trained` keep their values, since a stage without a checkpoint has nothing to resume.
    """
    raw = given_keys(config)
    kept: dict[str, Any] = {}
    if trained:
        _inherit(config, recorded, raw, "", kept)
    before = {stage.name: stage for stage in recorded.stages if stage.name in trained}
    for stage, section in zip(config.stages, raw["stages"], strict=True):
        if stage.name in before:
            _inherit(stage, before[stage.name], section, f"stages.{stage.name}.", kept)
    if not kept:
        return config, kept
    try:
        return Config.model_validate(raw), kept
    except ValidationError as error:
        raise UsageError(
            f"{explain(error, raw)}\nThe config leaves out {', '.join(kept)}, so the run keeps what it has recorded. "
            "Give a value to change that."
        ) from None


def _inherit(section: Section, recorded: Section, raw: dict[str, Any], prefix: str, kept: dict[str, Any]) -> None:
    """Adds the recorded values of omitted keys to `kept`, and to `raw`, which holds the keys given for `section`."""
    values = recorded.model_dump()
    for key in type(recorded).model_fields:
        current, before = getattr(section, key, None), getattr(recorded, key)
        if isinstance(current, Section):
            # Whether a section such as `preview` is on follows the config alone.
            if isinstance(before, Section) and (key != "model" or _is_same_model(raw.get(key, {}), values[key])):
                if type(current) is type(before):
                    inner = raw.setdefault(key, {"kind": values[key]["kind"]} if key == "model" else {})
                    _inherit(current, before, inner, f"{prefix}{key}.", kept)
                elif not isinstance(before, Plugin):  # only a config may name code to run
                    raw[key] = kept[prefix + key] = values[key]
        elif key == "upsamples":  # by default, it follows the order of the stages
            continue
        elif key not in raw and key in values and not _is_unset(prefix + key, current):
            if current != before:
                raw[key] = kept[prefix + key] = values[key]
            elif prefix.endswith(_SECTIONS_THAT_FOLLOW_THE_MODEL):
                raw[key] = values[key]


def _is_unset(key: str, default: Any) -> bool:
    """Such a key is not inherited, since omitting it is how one removes `crop_size`, a callback or `devices: 8`."""
    return default in (None, "auto", [], {}) and key not in _INHERITED_ALTHOUGH_AUTO


def _is_same_model(given: dict[str, Any], recorded: dict[str, Any]) -> bool:
    if given and kind_of(given) != recorded["kind"]:
        return False
    return all(given[key] == recorded.get(key) for key in _MODEL_CHOICES if key in given)
