"""Rewrites the Python objects in a config as the sections that stand for them, before the config is validated.

An object is known by its attributes, since reading a config imports neither torch nor the other trainers.
"""

import os
from collections.abc import Mapping
from typing import Any

from schemas.config.code import LiveTarget
from schemas.config.data import VALIDATION
from schemas.config.fields import Section
from schemas.config.models import DenoisingModel, ImagenModel
from schemas.errors import UsageError

_IMAGEN_TOKENS = 256

Raw = dict[str, Any]


def with_objects_as_targets(config: Mapping[str, Any]) -> Raw:
    """Returns a copy in which each stage has a name and each object is a `LiveTarget`, which is never copied."""
    raw = dict(config)
    if isinstance(raw.get("data"), str | os.PathLike):
        raw["data"] = {"path": raw["data"]}
    elif _is_object(raw.get("data")):
        raise UsageError("data: names files. Give a dataset object to a stage, as its `dataset`.")
    if not isinstance(raw.get("stages"), list | tuple):
        return raw
    stages = [dict(stage) if isinstance(stage, dict) else stage for stage in raw["stages"]]
    defaults = raw.get("defaults")
    if isinstance(defaults, dict):
        if _library_of(defaults):
            stages = [{"model": defaults["model"]} | stage if isinstance(stage, dict) else stage for stage in stages]
            defaults = {key: value for key, value in defaults.items() if key != "model"}
        raw["defaults"] = _with_targets(defaults)
    stages = _with_library_models(raw, stages)
    shared_name = defaults.get("name") if isinstance(defaults, dict) else None
    for number, stage in enumerate(stages):
        if isinstance(stage, dict):
            name = shared_name or (f"stage{number + 1}" if number else "base")
            stages[number] = {"name": name} | _with_targets(stage)
    return raw | {"stages": stages}


def _with_targets(stage: Raw) -> Raw:
    stage = dict(stage)
    for key in stage.keys() & {"model", "loss", "dataset"}:
        stage[key] = _as_target(stage[key])
    if isinstance(dataset := stage.get("dataset"), dict) and "validation" in dataset:
        stage["dataset"] = _with_validation_objects(dataset)
    if isinstance(callbacks := stage.get("callbacks"), list | tuple):
        stage["callbacks"] = list(map(_as_target, callbacks))
    elif _is_object(callbacks):
        stage["callbacks"] = [_as_target(callbacks)]
    return stage


def _is_object(value: Any) -> bool:
    if isinstance(value, list | tuple):  # a list of examples is a dataset
        return not (value and all(isinstance(item, str) for item in value))
    return not (value is None or isinstance(value, str | int | float | Mapping | Section | os.PathLike))


def _as_target(value: Any) -> Any:
    if isinstance(value, dict) and _is_object(value.get("target")):
        return value | {"target": LiveTarget.of(value["target"])}
    return LiveTarget.of(value) if _is_object(value) else value


def _with_validation_objects(dataset: Raw) -> Raw:
    sets = dataset["validation"]
    sets = {VALIDATION: sets} if _is_object(sets) else sets
    if not (isinstance(sets, dict) and any(map(_is_object, sets.values()))):
        return dataset
    objects = {name: LiveTarget.of(value) for name, value in sets.items() if _is_object(value)}
    return dataset | {"validation": sets | {name: {} for name in objects}, "validation_objects": objects}


def _library_of(stage: Any) -> tuple[str, str] | None:
    """Returns the kind and the variant of a stage's model, if that is an object of one of the other trainers."""
    if not isinstance(stage, dict) or stage.get("loss"):
        return None
    for base in type(stage.get("model")).__mro__:
        for section in (ImagenModel, DenoisingModel):
            is_theirs = base.__module__.startswith(section.library.replace("-", "_"))
            if is_theirs and base.__name__ in section.variants() and "classifier_free" not in base.__module__:
                return section.library, base.__name__
    return None


def _with_library_models(raw: Raw, stages: list[Any]) -> list[Any]:
    """Takes the stages' and the run's keys from such objects. An `Imagen` that is listed once gives all its UNets."""
    result = []
    for place, stage in enumerate(stages):
        if (found := _library_of(stage)) is None:
            result.append(stage)
            continue
        given = stage["model"]
        model = {"kind": found[0], "variant": found[1], "target": LiveTarget.of(given)}
        if isinstance(data := raw.get("data") or {}, dict):
            raw["data"] = {"channels": given.channels} | data
        if found[0] == DenoisingModel.library:
            result.append(_with_own_keys(stage, model | _options(given, "objective"), given.image_size))
            continue
        _check_imagen(given)
        text = {"encoder": given.text_encoder_name, "max_tokens": _IMAGEN_TOKENS, "lowercase": False}
        raw.setdefault("text", text if given.condition_on_text else None)
        places = [at for at, other in enumerate(stages) if isinstance(other, dict) and other.get("model") is given]
        if len(places) > len(given.unets):
            raise UsageError(f"stages: {len(places)} name an Imagen of {len(given.unets)} UNets. Give each UNet one.")
        for unet in range(len(given.unets)) if len(places) == 1 else [places.index(place)]:
            own = _with_own_keys(stage, model | _options(given, "pred_objectives"), given.image_sizes[unet])
            if crop := given.random_crop_sizes[unet]:
                own["crop_size"] = crop
            if len(places) == 1 and unet and "name" in own:
                own["name"] = f"{own['name']}{unet + 1}"
            result.append(own)
    return result


def _options(given: Any, prediction_key: str) -> Raw:
    """Records what the model predicts, so that a trained stage refuses an object that predicts something else."""
    return {"options": {prediction_key: getattr(given, prediction_key)}} if hasattr(given, prediction_key) else {}


def _with_own_keys(stage: Raw, model: Raw, size: Any) -> Raw:
    size = size[0] if isinstance(size, tuple | list) and len(set(size)) == 1 else size
    if stage.get("image_size", size) != size:
        raise UsageError(f"image_size: is {stage['image_size']}, and the stage's model was made for {size}. Remove it.")
    return stage | {"model": model, "image_size": size}


def _check_imagen(imagen: Any) -> None:
    if imagen.is_video or any(type(unet).__name__ == "NullUnet" for unet in imagen.unets):
        remedy = "Give it a UNet for images at each size; `stages=[...]` in `train` then chooses which to train."
        raise UsageError(f"model: an Imagen with a NullUnet, or for video, cannot be trained. {remedy}")
