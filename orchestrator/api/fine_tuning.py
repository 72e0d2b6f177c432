"""Sizes the config that `init --from` writes to the pretrained pipelines, the data and the hardware."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from orchestrator.api import sizing
from orchestrator.api.data_sample import DataSample
from orchestrator.api.models import pipelines_in
from orchestrator.startup.pipeline_files import PipelineKeys, read_pipeline
from orchestrator.startup.pretrained import with_pretrained_models
from schemas.config.diffusion import DiffusionConfig
from schemas.config.loading import load_config, locate_model
from schemas.config.pretrained import LoraConfig, PretrainedConfig
from schemas.config.shapes import Fit, describe_shape
from schemas.config.stage import StageConfig
from schemas.errors import UsageError
from schemas.gpus import GIB

_ROUNDS = 4
_EPOCHS = 50
_MIN_STEPS, _MAX_STEPS, _CPU_STEPS = 600, 20_000, 400
_SMALL_GPU = 20 * GIB
_MAX_UPSCALER_SIZE = 1024


def fine_tuning_values(
    pipelines: Sequence[PipelineKeys], sample: DataSample, hardware: sizing.Hardware, fit: Fit | None
) -> tuple[dict[str, Any], str]:
    """Returns the template's values for fine-tuning these pipelines as one cascade, and a few words on it."""
    first = pipelines[0]
    # DDPM's pipeline draws only the size that it was made for.
    fit = fit or sample.choose_fit("pad" if first.pipeline.family == "unconditional" else "buckets")
    if fit == "buckets" and first.shape[0] != first.shape[1]:
        fit = "pad"
    typical_size = sample.typical_size(fit)
    drafts = [_draft(keys, number, typical_size if len(pipelines) == 1 else 0) for number, keys in enumerate(pipelines)]
    config = with_pretrained_models(load_config({"store": ".", "data": {"path": "."}, "stages": drafts}), {})
    if config.text is None:
        sample.notes.append("The model takes no prompt, so no captions are read.")
    elif not sample.captions:
        sample.choose("keep_uncaptioned", True, "no captions were found, so every image gets the empty prompt")
        sample.notes.append("There are no captions, so every image gets the empty prompt.")
    if (last := config.stages[-1]).side > 1.15 * typical_size:
        sample.notes.append(
            f"The images are smaller than the {describe_shape(last.shape)} of '{last.name}', which would teach it "
            "blur. Use larger ones, or lower `image_size`."
        )

    is_small = all(stage.side <= 64 and not stage.autoencoder for stage in config.stages)
    examples = sample.scan.examples
    batch_size = (16 if is_small else 4) * max(hardware.gpus // len(drafts), 1)
    steps = min(max(int(float(f"{_EPOCHS * examples / batch_size:.1g}")), _MIN_STEPS), _MAX_STEPS)
    if hardware.device == "cpu":
        batch_size, steps = batch_size // 2, _CPU_STEPS
    steps_per_job = min(steps // _ROUNDS, 500)
    if not (validation := sizing.held_out_share(examples, at_least=10)):
        sample.notes.append("There are too few images to hold any out, so only the previews can show overfitting.")
    values = {
        "stages": [_stage_values(*pair, hardware) for pair in zip(config.stages, pipelines, strict=True)],
        "fit": fit,
        "typical_size": typical_size,
        "channels": config.data.channels,
        "validation": validation,
        "batch_size": batch_size,
        "steps": steps,
        "steps_per_job": steps_per_job,
        "warmup_steps": min(steps // 20, 100),
        "epochs": sizing.describe_epochs(steps * batch_size / examples),
        "preview_count": 16 if is_small else 4,
        "preview_every": max(steps // steps_per_job // 10, 1),
        "has_text": config.text is not None,
    }
    return values, f"a fine-tuning of {' -> '.join(keys.pipeline.source for keys in pipelines)}"


def read_cascade(names: Sequence[str]) -> list[PipelineKeys]:
    """Returns the pipelines from the smallest to the largest. An export's folder stands for all of its stages."""
    sources: list[str] = []
    for source in (locate_model(name, Path.cwd()) for name in names):
        inner = pipelines_in(Path(source)) if Path(source).is_absolute() else []
        sources += list(map(str, inner)) or [source]
    pipelines = [
        read_pipeline(PretrainedConfig(pretrained=each), None, DiffusionConfig(), "--from") for each in sources
    ]
    pipelines.sort(key=lambda keys: keys.input_shape or (0, 0))
    if len(bases := [keys.pipeline.source for keys in pipelines if keys.input_shape is None]) > 1:
        raise UsageError(f"--from: {bases[0]} and {bases[1]} both draw from noise. Give one, and then its upscalers.")
    return pipelines


def _draft(keys: PipelineKeys, number: int, typical_size: int) -> dict[str, Any]:
    """Returns a stage's keys. An upscaler on its own takes the images at about their size, and trains on crops."""
    name = "base" if keys.input_shape is None else "upscaler" if number < 2 else f"upscaler{number}"
    draft = {"name": keys.export.keys["name"] if keys.export else name, "steps": 1}
    draft["model"] = {"pretrained": keys.pipeline.source}
    if keys.pipeline.family != "export":
        draft["lora"] = {}
        step = keys.shape[0] // 4
        if keys.input_shape and typical_size > keys.shape[0] and not keys.export:
            draft["image_size"] = max(min(typical_size, _MAX_UPSCALER_SIZE) // step * step, keys.shape[0])
    return draft


def _stage_values(stage: StageConfig, keys: PipelineKeys, hardware: sizing.Hardware) -> dict[str, Any]:
    family = keys.pipeline.family
    return {
        "name": stage.name,
        "pretrained": keys.pipeline.source,
        "revision": None if Path(keys.pipeline.source).is_absolute() else keys.pipeline.revision,
        "image_size": stage.image_size if isinstance(stage.image_size, int) else list(stage.image_size),
        "is_upsampler": stage.is_upsampler,
        "lora": stage.lora and LoraConfig().rank,
        "lr": f"{stage.optimizer.lr:g}",
        "samples_faster": family in ("unconditional", "stable-diffusion") and not keys.export,
        "gradient_checkpointing": family not in ("unconditional", "export") and hardware.gpu_memory < _SMALL_GPU,
    }
