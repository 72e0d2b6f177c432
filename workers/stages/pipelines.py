"""Writes a built-in stage as a diffusers pipeline that carries its own code."""

import importlib.resources
import json
from pathlib import Path
from typing import Any

import diffusers

from workers.diffusion.ddpm import BETA_SCHEDULES
from workers.stages.base import Context

_CODE = "workers.standalone"


def write_pipeline(components: dict[str, Any], context: Context, folder: Path, *, masks_text: bool) -> None:
    """Writes the arguments of `CascadeStagePipeline`, in the layout that `DiffusionPipeline.from_pretrained` reads."""
    index: dict[str, Any] = {"_class_name": ["pipeline", "CascadeStagePipeline"]}
    index["_diffusers_version"] = diffusers.__version__
    for name, component in components.items():
        index[name] = [None, None] if component is None else _write_component(component, folder / name)
    index["recipe"] = _recipe(context) | {"masks_text": masks_text}
    (folder / "model_index.json").write_text(json.dumps(index, indent=1))
    for module in ("pipeline", "sampling"):
        _copy_module(module, folder)


def _write_component(component: Any, folder: Path) -> list[str]:
    """Returns the library or file that holds the component's class, and the name of that class."""
    component.save_pretrained(folder, max_shard_size="1000GB")  # `init_from` reads a single file
    package, _, module = type(component).__module__.rpartition(".")
    if package == _CODE:
        _copy_module(module, folder)
    return [module if package == _CODE else package.partition(".")[0], type(component).__name__]


def _copy_module(name: str, folder: Path) -> None:
    (folder / f"{name}.py").write_bytes(importlib.resources.files(_CODE).joinpath(f"{name}.py").read_bytes())


def _recipe(context: Context) -> dict[str, Any]:
    example, diffusion, text = context.example, context.config.diffusion, context.cascade.text
    recipe = diffusion.model_dump(include={"objective", "prediction", "shift", "residual_scale", "max_noise_level"})
    return recipe | {
        "beta_schedule": BETA_SCHEDULES[diffusion.schedule],
        "channels": example.channels,
        "image_size": example.height,
        "input_size": example.low_resolution[0] if example.low_resolution else None,
        "text_shape": example.text,
        "lowercase": bool(text and text.lowercase),
        "drops_captions": bool(example.text and diffusion.caption_dropout),
        "sampling": context.config.sampling.model_dump(),
    }
