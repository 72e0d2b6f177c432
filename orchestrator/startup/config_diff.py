"""Compares a config with the one that a run was trained with, and refuses changes that it cannot apply."""

import json
import math
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from schemas.config.run import Cascade
from schemas.config.shapes import describe_shape
from schemas.config.stage import InitFrom
from schemas.errors import UsageError
from schemas.records.checkpoints import Version
from schemas.records.run import Encoders, Start
from workers.store import RunStore

# No trained stage can change these. Its model and its `Stage` name further keys.
_FIXED_KEYS = (
    "model.kind",
    *(f"diffusion.{key}" for key in ("objective", "prediction", "schedule", "shift", "residual_scale")),
    "optimizer.kind",
    *(f"lora.{key}" for key in ("rank", "alpha", "targets")),
    "autoencoder.latents.revision",
)
# A change to these keys has an effect only on a stage that has steps left.
_RUN_KEYS_FOR_STEPS = ("seed", "text.max_tokens", "text.lowercase", "data.flip", "data.fit")
_STAGE_KEYS_FOR_STEPS = (
    "optimizer",
    "ema",
    "diffusion",
    "batch_size",
    "crop_size",
    "degradations",
    "curriculum",
    "model.dropout",
)

MORE_STEPS = (
    "To train on, raise its `steps` or `epochs`, or its `patience` if it stopped early. To train anew, use another "
    "`store`."
)


def _flatten(value: Any, key: str = "") -> dict[str, Any]:
    if not isinstance(value, dict) or not value:
        return {key: value}
    return {k: v for name, item in value.items() for k, v in _flatten(item, f"{key}.{name}".lstrip(".")).items()}


def _flat_config(config: Cascade) -> dict[str, Any]:
    """Returns the config's values by dotted key, such as `stages.base.steps`."""
    values = config.model_dump(mode="json")
    for stage in values["stages"]:
        if inherited := stage["model"].pop("inherited", None):  # a subclass's options, with their presets filled in
            stage["model"]["options"] |= inherited["model"]
    return _flatten(values | {"stages": {stage["name"]: stage for stage in values["stages"]}})


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def describe_changes(before: Cascade, after: Cascade) -> list[str]:
    old, new = _flat_config(before), _flat_config(after)
    old_names, new_names = ([stage.name for stage in config.stages] for config in (before, after))
    changes = [f"stage '{name}' added" for name in new_names if name not in old_names]
    changes += [f"stage '{name}' left out (its checkpoints stay)" for name in old_names if name not in new_names]
    changed = [key for key in new if key in old and old[key] != new[key]]
    changes += [f"{key} {_as_json(old[key])} -> {_as_json(new[key])}" for key in changed]
    # A stage's data and a validation source hold only the keys that were given.
    sections = {key.rpartition(".")[0] for key in old} & {key.rpartition(".")[0] for key in new}
    for key in sorted(key for key in old.keys() ^ new.keys() if key.rpartition(".")[0] in sections):
        if re.search(r"\.(data|options|unet|needs)\.|^data\.validation\.", key):
            changes.append(f"{key} set to {_as_json(new[key])}" if key in new else f"{key} removed")
    for keys, others, word in ((new, old, "off"), (old, new, "on")):  # a section that is null on one side
        changes += [f"{key} turned {word}" for key in keys if any(k.startswith(f"{key}.") for k in others)]
    return changes


def differing_keys(configs: Sequence[Cascade]) -> dict[str, list[Any]]:
    """Returns each config's value of the keys in which they differ. A stage that only one has is a single key."""
    flat = [_flat_config(config) for config in configs]
    rows: dict[str, list[Any]] = {}
    names = [[stage.name for stage in config.stages] for config in configs]
    if any(own != names[0] for own in names):
        rows["stages"] = list(names)
    for key in dict.fromkeys(key for values in flat for key in values):
        stages = (name for own in names for name in own if key.startswith(f"stages.{name}."))
        stage = max(stages, key=len, default=None)
        present = [values.get(key) for values, own in zip(flat, names, strict=True) if stage is None or stage in own]
        if any(value != present[0] for value in present):
            rows[key] = [values.get(key) for values in flat]
    return rows


def check_resumable(
    store: RunStore,
    config: Cascade,
    encoders: Encoders,
    latest: Mapping[str, Version | None],
    own_keys: Mapping[str, Collection[str]] = {},
) -> None:
    """Refuses a change that a trained stage cannot take. `own_keys` are the `fixed_keys` of custom stages."""
    for name, version in latest.items():
        if version is None or (trained := store.start(version.start)) is None:
            continue
        if conflicts := _conflicts(name, trained, config, encoders, own_keys.get(name, ())):
            key, was, now = conflicts[0]
            hint = " A stage upsamples the one before it in the list." if key.endswith(".upsamples") else ""
            raise UsageError(
                f"{key}: is {_as_json(now)}, but stage '{name}' was trained to step {version.step:,} with "
                f"{_as_json(was)}, and its saved state cannot take the change.{hint} Put the old value back, "
                "or train anew under another `store` or stage name."
            )
        _check_init_from(store, config, version, trained)


def _check_init_from(store: RunStore, config: Cascade, version: Version, trained: Start) -> None:
    """Refuses a new `init_from` for a stage that has a checkpoint, since it would be ignored."""
    name = version.stage
    first = store.stage(name).version(1)
    source = config.stage(name).init_from
    starts = filter(None, [trained, store.start(first.start) if first else None])
    if source is None or any(_has_source(start.config, config, name, source) for start in starts):
        return
    raise UsageError(
        f"stages.{name}.init_from: stage '{name}' began from other weights, and is at step {version.step:,}. To start "
        "from these, use another `store` or stage name. To go on from where it is, remove `init_from`."
    )


def _has_source(before: Cascade, config: Cascade, name: str, source: InitFrom) -> bool:
    old = before.stage(name).init_from
    if old is None or (old.stage or name) != (source.stage or name):
        return False
    if old.path is None or source.path is None or old.path == source.path:
        return old.path == source.path
    # A project that was moved or copied names the same source by a new path.
    moved = before.data.path != config.data.path or ("://" not in old.path and not Path(old.path).exists())
    return moved and PurePosixPath(old.path).name == PurePosixPath(source.path).name


def check_changes_take_effect(before: Cascade, after: Cascade, finished: Mapping[str, Version]) -> None:
    """Refuses a change to training that applies only to `finished` stages, which come with their checkpoints."""
    old, new = _flat_config(before), _flat_config(after)
    changed = {key for key in old.keys() | new.keys() if old.get(key) != new.get(key)}
    known = {stage.name for stage in before.stages}

    def changes_of(name: str) -> dict[str, str]:
        """Returns the stage's changed keys, by their names within a stage."""
        prefix = f"stages.{name}."
        own = {key.removeprefix(prefix): key for key in sorted(changed) if key.startswith(prefix)}
        sections = tuple(f"{section}." for section in _STAGE_KEYS_FOR_STEPS)
        found = {short: key for short, key in own.items() if f"{short}.".startswith(sections)}
        if (new.get(f"{prefix}epochs") or 0) > (old.get(f"{prefix}epochs") or math.inf):
            found["epochs"] = f"{prefix}epochs"
        return found | {key: key for key in _RUN_KEYS_FOR_STEPS if key in changed}

    # One edit under `defaults` changes the finished stages too.
    effective = {key for stage in after.stages if stage.name not in finished for key in changes_of(stage.name)}
    for name, version in finished.items():
        key = next((key for short, key in changes_of(name).items() if short not in effective), None)
        if key and name in known:
            raise UsageError(
                f"{key}: is {_as_json(new.get(key))} in place of {_as_json(old.get(key))}, but stage '{name}' has "
                f"ended at step {version.step:,}, so that would change nothing. {MORE_STEPS}"
            )


def _conflicts(
    name: str, trained: Start, config: Cascade, encoders: Encoders, own_keys: Collection[str]
) -> list[tuple[str, Any, Any]]:
    """Returns the key, the old value and the new value of each change that the trained stage cannot take."""
    old, new = _flat_config(trained.config), _flat_config(config)
    fixed = [*_FIXED_KEYS, *own_keys, *config.stage(name).model.fixed_keys()]
    keys = [key if key == "data.channels" else f"stages.{name}.{key}" for key in fixed]
    values = [(key, old.get(key), new.get(key)) for key in keys]
    conflicts = [(key, was, now) for key, was, now in values if not _agree(key, was, now)]

    if _input_of(trained.config, name) != _input_of(config, name):
        conflicts.append((f"stages.{name}.upsamples", _input_of(trained.config, name), _input_of(config, name)))
    before, stage = trained.config.stage(name), config.stage(name)
    both = (trained.encoders.of(before), encoders.of(stage))
    if (before.may_use_text_encoder or stage.may_use_text_encoder) and len({e and e.revision for e in both}) > 1:
        was, now = (e and (f"{e.source} at {e.revision[:8]}" if e.source else f"null, {e.dim} wide") for e in both)
        conflicts.append(
            (f"stages.{name}.text" if before.has_own_text or stage.has_own_text else "text.encoder", was, now)
        )
    return conflicts


def _agree(key: str, was: Any, now: Any) -> bool:
    """Compares two values. A list with an entry for each UNet, as imagen-pytorch has, may grow with the cascade."""
    if key.endswith(("pred_objectives", "noise_schedules")) and isinstance(was, list) and isinstance(now, list):
        return was == now[: len(was)]
    return bool(was == now)


def _input_of(config: Cascade, name: str) -> str | None:
    shape = config.input_shape(name)
    return f"a stage of {describe_shape(shape)}" if shape else None
