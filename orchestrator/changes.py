"""How a config differs from the one that a run was trained with, and whether its weights can take that."""

import json
from collections.abc import Mapping
from typing import Any

from schemas.config import Cascade
from schemas.errors import UsageError
from schemas.records import Encoder, Start, Version
from workers.store import RunStore

_FIXED_BY_WEIGHTS = (
    "model.kind",
    "image_size",
    "model.variant",
    "model.unet_class",
    "model.dims",
    "model.attention",
    "model.layers",
    "model.self_attention",
    "model.head_dim",
    "diffusion.prediction",
    "diffusion.schedule",
    "optimizer.kind",
)


def _flat(value: Any, key: str = "") -> dict[str, Any]:
    if not isinstance(value, dict) or not value:
        return {key: value}
    return {k: v for name, item in value.items() for k, v in _flat(item, f"{key}.{name}".lstrip(".")).items()}


def _keys(config: Cascade) -> dict[str, Any]:
    values = config.model_dump(mode="json")
    return _flat(values | {"stages": {stage["name"]: stage for stage in values["stages"]}})


def _shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def describe_changes(before: Cascade, after: Cascade) -> list[str]:
    old, new = _keys(before), _keys(after)
    old_names, new_names = ([stage.name for stage in config.stages] for config in (before, after))
    changes = [f"stage '{name}' added" for name in new_names if name not in old_names]
    changes += [f"stage '{name}' left out (its versions stay)" for name in old_names if name not in new_names]
    changes += [f"{key} {_shown(old[key])} -> {_shown(new[key])}" for key in new if old.get(key, new[key]) != new[key]]
    # A stage's data and a validation source hold only the keys that were given.
    sections = {key.rpartition(".")[0] for key in old} & {key.rpartition(".")[0] for key in new}
    for key in sorted(key for key in old.keys() ^ new.keys() if key.rpartition(".")[0] in sections):
        if any(part in key for part in (".data.", ".options.", ".unet.", ".needs.")) or key.startswith(
            "data.validation."
        ):
            changes.append(f"{key} set to {_shown(new[key])}" if key in new else f"{key} removed")
    for keys, others, word in ((new, old, "off"), (old, new, "on")):  # a section that is null on one side
        changes += [f"{key} turned {word}" for key in keys if any(k.startswith(f"{key}.") for k in others)]
    return changes


def check_resumable(
    store: RunStore, config: Cascade, encoder: Encoder | None, latest: Mapping[str, Version | None]
) -> None:
    for name, version in latest.items():
        if version and (trained := store.start(version.start)):
            for key, was, now in _conflicts(name, trained, config, encoder):
                raise UsageError(
                    f"{key}: is {_shown(now)}, but stage '{name}' was trained to step {version.step:,} with "
                    f"{_shown(was)}, and its saved state cannot take the change. Put the old value back, "
                    "or train anew under another `store` or stage name."
                )


def _conflicts(name: str, trained: Start, config: Cascade, encoder: Encoder | None) -> list[tuple[str, Any, Any]]:
    old, new = _keys(trained.config), _keys(config)
    keys = ["data.channels", *(f"stages.{name}.{key}" for key in _FIXED_BY_WEIGHTS)]
    if (trained.config.stage(name).upsamples is None) != (config.stage(name).upsamples is None):
        keys.append(f"stages.{name}.upsamples")
    if config.stage(name).is_custom:  # only loading the weights can tell
        keys = [f"stages.{name}.model.kind", f"stages.{name}.optimizer.kind"]
    conflicts = [(key, old.get(key), new.get(key)) for key in keys if old.get(key) != new.get(key)]
    if config.stage(name).may_use_the_encoder and (trained.encoder and trained.encoder.revision) != (
        encoder and encoder.revision
    ):
        was, now = (
            e and (f"{e.source} at {e.revision[:8]}" if e.source else f"null, {e.dim} wide")
            for e in (trained.encoder, encoder)
        )
        conflicts.append(("text.encoder", was, now))
    return conflicts
