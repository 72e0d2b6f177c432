"""Completes a config from the pretrained pipelines and autoencoders that it names, and pins their revisions."""

import json
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from pydantic import ValidationError

from orchestrator.startup.pipeline_files import PipelineKeys, read_pipeline
from schemas.config.fields import given_keys
from schemas.config.messages import explain
from schemas.config.pretrained import AutoencoderConfig
from schemas.config.run import Config, merged
from schemas.config.shapes import Shape, describe_shape, scaled
from schemas.config.stage import StageConfig
from schemas.config.text import ENCODER_KEYS
from schemas.errors import UsageError
from workers.encoders.resolve import resolve_autoencoder


def with_pretrained_models(config: Config, trained: Mapping[str, StageConfig]) -> Config:
    """Returns the config with the keys that its pipelines decide. `trained` are the recorded stages with weights."""
    if not any(stage.model.pretrained_model or stage.autoencoder for stage in config.stages):
        return config
    raw = given_keys(config)
    shapes: dict[str, Shape] = {}
    for stage, section in zip(config.stages, raw["stages"], strict=True):
        shapes[stage.name] = stage.shape
        if stage.model.pretrained_model:
            keys = _read_pinned(stage, trained.get(stage.name))
            section |= _stage_keys(stage, section, keys, shapes, trained.get(stage.name))
            _set_channels(raw, keys)
            if "text" in raw and raw["text"] is None and section.get("text"):
                raise UsageError(
                    f"text: is null, but {keys.pipeline.source} reads text. Remove that, and if the images have no "
                    "captions, set `data.keep_uncaptioned: true`."
                )
        if section.get("autoencoder"):
            section["autoencoder"] = _with_latents(section["autoencoder"], stage.name, trained.get(stage.name))
    try:
        complete = Config.model_validate(raw)
    except ValidationError as error:
        raise UsageError(explain(error, raw)) from None
    _check_text_is_used(complete)
    return complete


def _read_pinned(stage: StageConfig, trained: StageConfig | None) -> PipelineKeys:
    model, key = stage.model.pretrained_model, f"stages.{stage.name}.model.pretrained"
    before = trained and trained.model.pretrained_model
    assert model is not None
    revision = model.revision
    if before and before.pipeline and before.pretrained == model.pretrained and revision in (None, before.revision):
        revision = before.pipeline.revision
    keys = read_pipeline(model, revision, stage.diffusion, key)
    if before and before.pipeline and before.pipeline.revision != keys.pipeline.revision:
        raise UsageError(
            f"{key}: is {model.pretrained} at {keys.pipeline.revision[:8]}, but stage '{stage.name}' began from "
            f"{before.pretrained} at {before.pipeline.revision[:8]}. Put that model back, or train anew under another "
            "`store` or stage name."
        )
    return keys


def _stage_keys(
    stage: StageConfig, given: dict[str, Any], keys: PipelineKeys, shapes: dict[str, Shape], trained: StageConfig | None
) -> dict[str, Any]:
    """Returns the stage's section with the pipeline's keys, and notes its shape in `shapes`."""
    _check_agree(given, keys.settled, f"stages.{stage.name}", keys.pipeline.source)
    defaults = keys.defaults | _size_keys(stage, keys, shapes)
    if trained:  # a stored run keeps its own defaults
        recorded = trained.model_dump(include={"image_size", "crop_size", "diffusion", "sampling"})
        defaults |= {key: value for key, value in recorded.items() if key in defaults}
    section = merged(merged(defaults, given), keys.settled)
    size = section["image_size"]
    shapes[stage.name] = (size, size) if isinstance(size, int) else size
    if keys.pipeline.family == "x4-upscaler":
        _check_factor(stage, section, keys, shapes)
    inner = section["model"].get("inherited", {}).get("model", section["model"])  # a subclass's, or the stage's own
    inner["pipeline"] = keys.pipeline.model_dump()
    return section


def _size_keys(stage: StageConfig, keys: PipelineKeys, shapes: Mapping[str, Shape]) -> dict[str, Any]:
    """Returns the default sizes. An upscaler whose images are larger than it knows trains on crops."""
    if keys.input_shape is None:
        if stage.scale or (stage.upsamples and "upsamples" in stage.model_fields_set):
            key = "scale" if stage.scale else "upsamples"
            raise UsageError(f"stages.{stage.name}.{key}: {keys.pipeline.source} is no upscaler. Remove it.")
        return {"upsamples": None, "image_size": keys.shape}
    factor = Fraction(keys.shape[0], keys.input_shape[0])
    sizes: dict[str, Any] = {"image_size": scaled(shapes[stage.upsamples], factor) if stage.upsamples else keys.shape}
    if not stage.upsamples:
        sizes["scale"] = max(round(factor), 2)
    shorter_side = min(stage.shape if stage.image_size else sizes["image_size"])
    crop = keys.defaults.get("crop_size") or min(keys.shape)
    return sizes | {"crop_size": crop if crop < shorter_side else None}


def _check_factor(stage: StageConfig, section: dict[str, Any], keys: PipelineKeys, shapes: dict[str, Shape]) -> None:
    """The x4 upscaler's input has the size of its latents, so its factor is that of its VAE."""
    assert keys.input_shape is not None
    factor = keys.shape[0] // keys.input_shape[0]
    problem = f"{keys.pipeline.source} enlarges exactly {factor} times"
    if not stage.upsamples and section["scale"] != factor:
        raise UsageError(f"stages.{stage.name}.scale: {problem}. Remove it.")
    if stage.upsamples and (wanted := scaled(shapes[stage.upsamples], factor)) != shapes[stage.name]:
        raise UsageError(f"stages.{stage.name}.image_size: {problem}, to {describe_shape(wanted)}. Remove it.")


def _check_agree(given: dict[str, Any], settled: dict[str, Any], prefix: str, source: str) -> None:
    for key in given.keys() & settled.keys():
        if isinstance(given[key], dict) and isinstance(settled[key], dict):
            if key == "text" and given[key].keys() - settled[key].keys():
                raise UsageError(f"{prefix}.text: comes from {source}, whose weights depend on it. Remove it.")
            _check_agree(given[key], settled[key], f"{prefix}.{key}", source)
        elif given[key] != settled[key]:
            value = "its own" if isinstance(settled[key], dict) else json.dumps(settled[key])
            raise UsageError(f"{prefix}.{key}: comes from {source}, which was trained with {value}. Remove it.")


def _set_channels(raw: dict[str, Any], keys: PipelineKeys) -> None:
    if raw.setdefault("data", {}).setdefault("channels", keys.channels) != keys.channels:
        raise UsageError(f"data.channels: must be {keys.channels}, as {keys.pipeline.source} has. Change or remove it.")


def _with_latents(section: dict[str, Any], name: str, trained: StageConfig | None) -> dict[str, Any]:
    autoencoder, before = AutoencoderConfig.model_validate(section), trained and trained.autoencoder
    revision = autoencoder.revision
    if (
        before
        and before.latents
        and before.pretrained == autoencoder.pretrained
        and revision in (None, before.revision)
    ):
        revision = before.latents.revision
    latents = resolve_autoencoder(autoencoder, revision, f"stages.{name}.autoencoder")
    return section | {"latents": latents.model_dump()}


def _check_text_is_used(config: Config) -> None:
    if config.text is None or not all(stage.has_own_text for stage in config.stages):
        return
    if unused := config.text.model_fields_set & ENCODER_KEYS:
        raise UsageError(f"text.{min(unused)}: has no effect, as each stage's model brings its own or none. Remove it.")
