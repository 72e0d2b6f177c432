"""Implements `sample`: it checks the options, chooses the stages, encodes the prompts, and draws the images."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from PIL import Image

from orchestrator.api import pictures
from orchestrator.api.models import Models
from orchestrator.api.pictures import ImageSource, Size
from orchestrator.console.data_summary import prompt_warnings
from orchestrator.startup.stored_run import At, chosen_device
from schemas.config.diffusion import MAX_SAMPLING_STEPS, TIMESTEPS, Sampler
from schemas.config.run import Cascade, DeviceChoice
from schemas.config.shapes import Shape, scaled
from schemas.config.stage import StageConfig
from schemas.errors import UsageError, suggest
from schemas.log import logger
from schemas.records.prepared import Dataset, example_prompts
from schemas.records.run import Encoder, Start
from workers.data.limits import UnusableExample
from workers.data.precomputed_embeddings import fit_embeddings

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from workers.sampling.sample import StageSamples
    from workers.stages.base import InitImage

_MAX_EXAMPLE_PROMPTS = 16
_DEFAULT_STRENGTH = 0.6


@dataclass(frozen=True)
class SampleOptions:
    """The options that `Run.sample` and `cascade sample` share. `Run.sample` describes them."""

    n: int = 1
    seed: int = 0
    steps: int | None = None
    guidance: float | None = None
    sampler: Sampler | None = None
    from_stage: str | None = None
    image: ImageSource | None = None
    to_stage: str | None = None
    device: DeviceChoice = "auto"
    embeddings: Any = None
    at: At = "latest"
    raw: bool = False
    average: int = 1
    autoguidance: float | None = None
    guidance_interval: tuple[int, int] | None = None
    size: Size | None = None
    negative: str = ""
    init: ImageSource | None = None
    strength: float | None = None
    mask: ImageSource | None = None

    @property
    def overrides(self) -> dict[str, Any]:
        """The given options that replace keys of each stage's `sampling` section."""
        keys = ("steps", "guidance", "sampler", "autoguidance", "guidance_interval")
        return {key: value for key in keys if (value := getattr(self, key)) is not None}

    @property
    def recorded(self) -> dict[str, Any]:
        """The given options that metadata.jsonl notes beside each image."""
        given = {"sampling": self.overrides, "negative": self.negative, "strength": self.strength}
        files = {key: Path(file).name for key in ("init", "mask") if isinstance(file := getattr(self, key), str | Path)}
        return {key: value for key, value in given.items() if value} | files


@dataclass(frozen=True)
class Samples:
    """A lazy set of images. They are drawn while `batches` is iterated, which can be done once."""

    prompts: list[str]
    per_prompt: int
    seed: int
    batches: "Iterator[dict[str, StageSamples]]"
    recorded: dict[str, Any]


def draw_samples(models: Models, prompts: list[str], options: SampleOptions) -> Samples:
    start, config = models.start, models.start.config
    check_options(start, prompts, options)
    names = choose_stages(models, options.from_stage, options.to_stage)
    stages = list(map(config.stage, names))
    _check_stages_follow(start, stages, options)
    models.choose(names, options.at, raw=options.raw, average=options.average, autoguidance=options.autoguidance)

    low = _input_picture(config, stages[0], options.image)
    init = None if options.init is None else pictures.read_picture(options.init, config.data)
    mask = None if options.mask is None or init is None else pictures.read_mask(options.mask, init)
    shapes = {}
    if stages[-1].image_size:
        shapes = pictures.stage_shapes(stages, pictures.output_shape(config, stages, options.size, init, low))
    given = None if options.embeddings is None else _given_embeddings(models, names, options.embeddings, prompts)
    prompts = _prompts(models, prompts) if given is None else [f"embedding {number}" for number in range(len(given))]

    import torch

    from workers.sampling.sample import SampleRequest, as_input, sample_in_batches

    device = device_for(models, options)
    text = encode_for_stages(models, names, options.negative, prompts if given is None else [], device)
    if given is not None:
        text = {name: torch.cat([empty, torch.from_numpy(given).float()]) for name, empty in text.items()}
    first_input = None
    if low:
        shape = scaled(shapes[names[0]], 1 / config.scale_of(names[0]))
        pictures.warn_if_reduced(low, shape, "--image", "`cascade upscale` enlarges it at its own size.")
        first_input = as_input(pictures.fitted(low, shape, config.data, pads=config.data.fit == "pad"))
    inits = _init_images(config, shapes, init, mask, options.strength) if init else {}
    request = SampleRequest(
        prompts, text, options.n, options.seed, options.overrides, given is not None, options.negative, shapes, inits
    )
    batches = sample_in_batches(list(map(models.load, names)), request, device, first_input)
    return Samples(prompts, options.n, options.seed, batches, options.recorded)


def device_for(models: Models, options: SampleOptions) -> "torch.device":
    import torch

    from workers.runtime.devices import local_device_kind

    return torch.device(local_device_kind(chosen_device(options.device, models.config)))


def _dataset(models: Models) -> Dataset | None:
    return models.store.prepared.dataset(models.start.dataset) if models.store else None


def _prompts(models: Models, given: list[str]) -> list[str]:
    preview = models.start.config.preview
    if given or not (models.start.encoder or (preview and preview.prompts)):
        return given or [""]
    prompts = (preview and preview.prompts) or example_prompts(models.start, _dataset(models))[:_MAX_EXAMPLE_PROMPTS]
    logger.warning(f"No prompt was given, so {'these are the prompts of the previews' if prompts else 'it is empty'}.")
    return prompts or [""]


def _init_images(
    config: Cascade, shapes: Mapping[str, Shape], init: Image.Image, mask: Image.Image | None, strength: float | None
) -> "dict[str, InitImage]":
    from workers.sampling.sample import as_input
    from workers.stages.base import InitImage

    pictures.warn_if_reduced(init, list(shapes.values())[-1], "--init", "--size chooses another size.")
    strength = strength or (1 if mask else _DEFAULT_STRENGTH)
    inits = {}
    for name, shape in shapes.items():
        weights = (as_input(pictures.fitted(mask, shape, config.data)) + 1) / 2 if mask else None
        inits[name] = InitImage(as_input(pictures.fitted(init, shape, config.data)), strength, weights)
    return inits


def _check_stages_follow(start: Start, stages: Sequence[StageConfig], options: SampleOptions) -> None:
    """Refuses an option that a stage cannot follow, and warns of one that changes nothing."""
    for stage in stages:
        if stage.model.library and (options.steps or options.sampler):
            logger.warning(f"'{stage.name}' samples as its `model.options` say, whatever --steps and --sampler are.")
        if options.init is not None and not stage.model.backbone:
            raise UsageError(f"--init: '{stage.name}' is not a built-in or pretrained model. Leave it out.")
        if options.negative and stage.model.library:
            raise UsageError(f"--negative: {stage.model.library} has no negative prompt. Leave it out.")
        if options.size is not None and not stage.image_size:
            raise UsageError(f"--size: '{stage.name}' has no `image_size`. Leave it out.")
        if options.sampler == "pipeline" and not stage.model.stock_pipeline:
            raise UsageError(f"--sampler: '{stage.name}' has no pretrained pipeline of diffusers. Use dpm++.")
    guided = [s for s in stages if not s.model.backbone or (start.encoders.of(s) and s.knows_the_empty_prompt)]
    if options.guidance not in (None, 1) and not guided:
        logger.warning("The guidance changes nothing, as no stage was trained both with and without captions.")
    if options.negative and all(options.overrides.get("guidance", s.sampling.guidance) == 1 for s in guided):
        logger.warning("The negative prompt changes nothing, as it acts through guidance, and no stage is guided.")


def encode_for_stages(
    models: Models, names: Sequence[str], negative: str, prompts: list[str], device: "torch.device"
) -> "dict[str, Tensor]":
    """Returns, for each stage with text, the embeddings of the negative prompt, which may be empty, and `prompts`."""
    encoders = {name: encoder for name in names if (encoder := models.spec(name).encoder)}
    embeddings = {each: _encode(models, each, negative, prompts, device) for each in dict.fromkeys(encoders.values())}
    return {name: embeddings[encoder] for name, encoder in encoders.items()}


def _encode(models: Models, encoder: Encoder, negative: str, prompts: list[str], device: "torch.device") -> "Tensor":
    import torch

    from workers.encoders.base import Tokenizer
    from workers.encoders.classes import class_embeddings
    from workers.encoders.prompts import encode_prompts
    from workers.jobs.preview import example_embeddings

    if encoder.classes:
        return torch.from_numpy(class_embeddings(encoder, [negative, *prompts])).float()
    if not encoder.source:
        dataset = _dataset(models)
        if negative or not {*prompts} <= {"", *(dataset.example_captions if dataset else [])}:
            raise UsageError(
                "This run has `text.encoder: null`, so it cannot encode a prompt. Give --embeddings instead."
            )
        return example_embeddings(models.store, encoder, dataset, prompts)
    if cut := sum(Tokenizer(encoder).are_truncated([negative, *prompts])):
        logger.warning(f"{cut} of the prompts were cut to the run's {encoder.max_tokens} tokens.")
    for warning in prompt_warnings([*prompts, negative] if negative else prompts, encoder):
        logger.warning(warning)
    return encode_prompts(encoder, [negative, *prompts], device)


def _given_embeddings(models: Models, names: Sequence[str], embeddings: Any, prompts: list[str]) -> Any:
    encoders = [encoder for name in names if (encoder := models.spec(name).encoder)]
    if len({(encoder.dim, encoder.max_tokens) for encoder in encoders}) > 1:
        raise UsageError("--embeddings suit one text encoder, and these stages have several. Give prompts instead.")
    encoder = next(iter(encoders), None)
    if encoder is None or prompts:
        raise UsageError("--embeddings stand in for the prompts of a run with text. Leave one of them out.")
    try:
        value = Path(embeddings).read_bytes() if isinstance(embeddings, str | os.PathLike) else embeddings
        return fit_embeddings(value, encoder, "--embeddings")[0]
    except (UnusableExample, OSError) as error:
        raise UsageError(f"--embeddings: {error}. Give an array of (tokens, {encoder.dim}).") from None


def check_options(start: Start, prompts: list[str], options: SampleOptions) -> None:
    if not start.config.takes_prompts and (any(prompts) or options.negative):
        unwanted = "the prompts" if any(prompts) else "--negative"
        raise UsageError(f"This model was trained without captions, so it takes no prompt. Leave {unwanted} out.")
    if options.init is None and (options.mask is not None or options.strength is not None):
        raise UsageError("--mask and --strength are for a picture to start from. Give one with --init.")
    if options.strength is not None and not 0 < options.strength <= 1:
        raise UsageError(f"strength: should be above 0 and at most 1, not {options.strength}.")
    if options.n < 1:
        raise UsageError(f"n: should be 1 or more, not {options.n}.")
    if options.steps is not None and not 1 <= options.steps <= MAX_SAMPLING_STEPS:
        raise UsageError(f"steps: should be from 1 to {MAX_SAMPLING_STEPS}, not {options.steps}.")
    for key, weight in (("guidance", options.guidance), ("autoguidance", options.autoguidance)):
        if weight is not None and not 0 <= weight < math.inf:
            raise UsageError(f"{key}: should be 0 or more, not {weight}.")
    if (ends := options.guidance_interval) is not None and not (len(ends) == 2 and 0 <= ends[0] <= ends[1] < TIMESTEPS):
        raise UsageError(f"guidance_interval: should be two timesteps from 0 to 999, the lower first, not {ends}.")
    for key, value, kind in (("sampler", options.sampler, Sampler), ("device", options.device, DeviceChoice)):
        if value is not None and value not in get_args(kind):
            raise UsageError(f"{key}: there is no '{value}'. {suggest(value, get_args(kind))}")


def choose_stages(models: Models, from_stage: str | None, to_stage: str | None) -> list[str]:
    """Returns the names of the stages to sample through, in order."""
    start, config = models.start, models.start.config
    first = from_stage and config.stage(from_stage).name
    ends = [to_stage] if to_stage else [stage.name for stage in reversed(config.stages)]
    if not (ends := [end for end in ends if not {s.name for s in config.chain(end)} & {*start.without_samples}]):
        subject = f"Stage '{to_stage}'" if to_stage else "This run"
        raise UsageError(f"{subject} draws no images. Give its models `sample`.")
    chains = [[stage.name for stage in config.chain(end)] for end in ends]
    chains = [chain[chain.index(first) :] if first else chain for chain in chains if not first or first in chain]
    if not chains:
        raise UsageError(f"Stage '{to_stage}' does not follow '{from_stage}'. Swap them, or leave one out.")

    is_trained = {stage.name: models.is_trained(stage.name) for stage in config.stages}
    chain = next((chain for chain in chains if is_trained[chain[0]]), chains[0])
    names = []
    for name in chain:
        if is_trained[name]:
            names.append(name)
        elif names and not to_stage:
            logger.warning(f"Stopped at '{names[-1]}', the last trained stage: '{name}' is not trained yet.")
            break
        else:
            raise UsageError(f"Stage '{name}' is not trained yet. Train it, or sample from stages that are.")
    return names


def _input_picture(config: Cascade, first: StageConfig, image: ImageSource | None) -> Image.Image | None:
    if not first.is_upsampler:
        if image is not None:
            remedy = "Name an upsampler with --from, or redraw the picture with --init."
            raise UsageError(f"Stage '{first.name}' starts from noise, not an image. {remedy}")
        return None
    if image is None:
        remedy = "or leave --from out" if first.upsamples else "or use `cascade upscale`"
        raise UsageError(f"Stage '{first.name}' enlarges an image. Give one with --image, {remedy}.")
    return pictures.read_picture(image, config.data)
