"""Writes a stage as a diffusers pipeline: a built-in one with its own code, and a pretrained one as it came."""

import importlib.resources
import json
import posixpath
from pathlib import Path
from typing import Any

import diffusers
from huggingface_hub import snapshot_download

from schemas.config.pretrained import Pipeline
from workers.diffusion.ddpm import BETA_SCHEDULES
from workers.encoders.base import is_masked
from workers.encoders.hub import loading
from workers.stages.base import Context

_CODE = "workers.standalone"


def write_pipeline(components: dict[str, Any], context: Context, folder: Path, *, masks_text: bool) -> None:
    """Writes the arguments of `CascadeStagePipeline`, in the layout that `DiffusionPipeline.from_pretrained` reads."""
    index: dict[str, Any] = {"_class_name": ["pipeline", "CascadeStagePipeline"]}
    index["_diffusers_version"] = diffusers.__version__
    for name, component in components.items():
        index[name] = [None, None] if component is None else _write_component(component, folder / name)
    encoder = components["text_encoder"]
    masks = {"masks_text": masks_text, "masks_encoder": encoder is not None and is_masked(encoder)}
    index["recipe"] = _recipe(context) | masks
    (folder / "model_index.json").write_text(json.dumps(index, indent=1))
    for module in ("pipeline", "sampling"):
        _copy_module(module, folder)


def write_stock_pipeline(source: Pipeline, unet: Any, scheduler: Any, folder: Path) -> None:
    """Writes the pretrained pipeline with this network and scheduler. The rest, such as a safety checker, stays."""
    if source.family == "unconditional":
        pipeline = diffusers.DDPMPipeline(unet, scheduler)
    else:
        with loading(source.source, source.revision, "model.pretrained") as options:
            place = source.source
            if source.folder and options["revision"]:  # diffusers cannot fetch a pipeline from a subfolder
                place = snapshot_download(place, allow_patterns=f"{source.folder}/*", **options)
            place = posixpath.join(place, source.folder) if source.folder else place
            pipeline = diffusers.DiffusionPipeline.from_pretrained(place, unet=unet, scheduler=scheduler, **options)
    for component in [pipeline, *pipeline.components.values()]:  # a path of this machine means nothing elsewhere
        if isinstance(component, diffusers.ConfigMixin):
            component.register_to_config(_name_or_path="")
    pipeline.save_pretrained(folder, max_shard_size="1000GB")


def _write_component(component: Any, folder: Path) -> list[str]:
    """Returns the library or file that holds the component's class, and the name of that class."""
    if isinstance(component, diffusers.ConfigMixin):
        component.register_to_config(_name_or_path="")
    component.save_pretrained(folder, max_shard_size="1000GB")  # `init_from` reads a single file
    package, _, module = type(component).__module__.rpartition(".")
    if package == _CODE:
        _copy_module(module, folder)
    return [module if package == _CODE else package.partition(".")[0], type(component).__name__]


def _copy_module(name: str, folder: Path) -> None:
    (folder / f"{name}.py").write_bytes(importlib.resources.files(_CODE).joinpath(f"{name}.py").read_bytes())


def _recipe(context: Context) -> dict[str, Any]:
    example, diffusion, text = context.example, context.config.diffusion, context.cascade.text_of(context.config.name)
    recipe = diffusion.model_dump(include={"objective", "prediction", "shift", "residual_scale", "max_noise_level"})
    return recipe | {
        "beta_schedule": BETA_SCHEDULES[diffusion.schedule],
        "channels": example.channels,
        "image_size": (example.height, example.width),
        "input_size": example.low_resolution,
        "latents": example.latents,
        "text_shape": example.text,
        "lowercase": bool(text and text.lowercase),
        "drops_captions": bool(example.text and diffusion.caption_dropout),
        "sampling": context.config.sampling.model_dump(),
    }
