"""Sampling on request: chooses the stages, checks the arguments, and encodes the prompts."""

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from PIL import Image

from orchestrator.api.checkpoint_args import At, checkpoint_choices
from orchestrator.console.data_summary import prompt_warnings
from orchestrator.startup.stored_run import chosen_device, relocated_encoder
from orchestrator.startup.user_code import trusted_code
from schemas.config.run import Config, DeviceChoice
from schemas.config.stage import MAX_SAMPLING_STEPS, Sampler
from schemas.errors import UsageError, suggest
from schemas.jobs import StageSpec
from schemas.records.run import Encoder, Start
from workers.data.colours import flattened
from workers.data.images import read_image, square
from workers.data.limits import Unusable
from workers.data.precomputed_embeddings import fitted_embeddings
from workers.store import RunStore

if TYPE_CHECKING:
    from workers.sampling.sample import StageSamples

ImageSource = Image.Image | str | os.PathLike[str]


@dataclass(frozen=True)
class Samples:
    """Images that are drawn as `batches` is read, which can be done once."""

    prompts: list[str]
    per_prompt: int
    seed: int
    batches: "Iterator[dict[str, StageSamples]]"
    notes: list[str]

    def pictures(self) -> list[Image.Image]:
        return [picture for batch in self.batches for picture in list(batch.values())[-1].pictures()]


def draw_samples(
    store: RunStore,
    prompts: list[str],
    *,
    n: int,
    seed: int,
    settings: Mapping[str, Any],
    from_stage: str | None = None,
    image: ImageSource | None = None,
    to_stage: str | None = None,
    device: DeviceChoice = "auto",
    embeddings: Any = None,
    config: Config | None = None,
    at: At = "latest",
    raw: bool = False,
    average: int = 1,
    trust_code: bool = False,
) -> Samples:
    start = store.current_start()
    code = trusted_code(start, config, trust_code=trust_code)
    overrides = {key: value for key, value in settings.items() if value is not None}
    _check_arguments(start, prompts, n, overrides, device)
    names, notes = _choose_stages(store, start, from_stage, to_stage)
    specs = [StageSpec(start, name, code) for name in names]
    for spec in specs:
        if spec.config.model.library and overrides.keys() - {"guidance"}:
            notes.append(f"'{spec.name}' samples as its `model.options` say, whatever --steps and --sampler are.")
    unguided = all(
        s.config.model.backbone and not (start.encoder and s.config.diffusion.caption_dropout) for s in specs
    )
    if overrides.get("guidance", 1) != 1 and unguided:
        notes.append("The guidance changes nothing, as no stage was trained both with and without captions.")
    weights = checkpoint_choices(start.config, at, raw=raw, average=average)
    for name in names:
        weights[name].versions(store.stage(name), start.config.stage(name))  # refuses a bad choice before any work
    picture = _input_picture(start, names[0], image)
    given = None if embeddings is None else _given_embeddings(start.encoder, embeddings, prompts)
    dataset = (
        store.prepared.dataset(start.dataset) if start.encoder and (not prompts or not start.encoder.source) else None
    )
    if given is not None:
        prompts = [f"embedding {number}" for number in range(len(given))]
    elif (
        start.encoder
        and not start.encoder.source
        and prompts
        and not (dataset and {*prompts} <= {"", *dataset.example_captions})
    ):
        raise UsageError("This run has `text.encoder: null`, so it cannot encode a prompt. Give --embeddings instead.")
    preview = start.config.preview
    if (start.encoder or (preview and preview.prompts)) and not prompts:
        prompts = (preview and preview.prompts) or (dataset and dataset.example_captions) or [""]
        notes.append("No prompt was given, so these are the prompts of the previews.")
    prompts = prompts or [""]

    import torch

    from workers.encoders.t5 import TextEncoder
    from workers.jobs.preview import example_embeddings
    from workers.runtime.devices import local_device_kind
    from workers.sampling.sample import SampleRequest, as_input, sample_in_batches

    target, text = torch.device(local_device_kind(chosen_device(device, config))), None
    encoded = prompts if given is None else []
    if start.encoder and not start.encoder.source:
        text = example_embeddings(store, start.encoder, dataset, encoded)
    elif start.encoder:
        encoder = TextEncoder(relocated_encoder(start.encoder, config), torch.device("cpu"))
        text = encoder.encode(["", *encoded])
        if cut := sum(encoder.are_truncated(encoded)):
            notes.append(f"{cut} of the prompts were cut to the run's {start.encoder.max_tokens} tokens.")
        notes += prompt_warnings(encoded, relocated_encoder(start.encoder, config))
        del encoder
    if text is not None and given is not None:
        text = torch.cat([text, torch.from_numpy(given).float()])
    request = SampleRequest(prompts, text, n, seed, overrides, weights=weights)
    batches = sample_in_batches(store, specs, request, target, as_input(picture) if picture else None)
    return Samples(prompts, n, seed, batches, notes)


def _given_embeddings(encoder: Encoder | None, embeddings: Any, prompts: list[str]) -> Any:
    if encoder is None or prompts:
        raise UsageError("--embeddings stand in for the prompts of a run with text. Leave one of them out.")
    try:
        value = Path(embeddings).read_bytes() if isinstance(embeddings, str | os.PathLike) else embeddings
        return fitted_embeddings(value, encoder, "--embeddings")[0]
    except (Unusable, OSError) as error:
        raise UsageError(f"--embeddings: {error}. Give an array of (tokens, {encoder.dim}).") from None


def _check_arguments(start: Start, prompts: list[str], n: int, settings: Mapping[str, Any], device: str) -> None:
    if not start.config.takes_prompts and any(prompts):
        raise UsageError("This run was trained with `text: null`, so it takes no prompt. Leave the prompts out.")
    if n < 1:
        raise UsageError(f"n: should be 1 or more, not {n}.")
    if not 1 <= settings.get("steps", 1) <= MAX_SAMPLING_STEPS:
        raise UsageError(f"steps: should be from 1 to {MAX_SAMPLING_STEPS}, not {settings['steps']}.")
    if not 0 <= settings.get("guidance", 1) < math.inf:
        raise UsageError(f"guidance: should be 0 or more, not {settings['guidance']}.")
    for key, value, kind in (("sampler", settings.get("sampler"), Sampler), ("device", device, DeviceChoice)):
        if value is not None and value not in get_args(kind):
            raise UsageError(f"{key}: there is no '{value}'. {suggest(value, get_args(kind))}")


def _choose_stages(
    store: RunStore, start: Start, from_stage: str | None, to_stage: str | None
) -> tuple[list[str], list[str]]:
    config = start.config
    first = from_stage and config.stage(from_stage).name
    ends = [to_stage] if to_stage else [stage.name for stage in reversed(config.stages)]
    if not (ends := [end for end in ends if not {s.name for s in config.chain(end)} & {*start.without_samples}]):
        raise UsageError(
            f"{f'Stage {to_stage!r}' if to_stage else 'This run'} draws no images. Give its models `sample`."
        )
    chains = [[stage.name for stage in config.chain(end)] for end in ends]
    chains = [chain[chain.index(first) :] if first else chain for chain in chains if not first or first in chain]
    if not chains:
        raise UsageError(f"Stage '{to_stage}' does not follow '{from_stage}'. Swap them, or leave one out.")

    latest = {stage.name: store.stage(stage.name).latest() for stage in config.stages}
    chain = next((chain for chain in chains if latest[chain[0]]), chains[0])
    names, notes = [], []
    for name in chain:
        if latest[name]:
            names.append(name)
        elif names and not to_stage:
            notes.append(f"Stopped at '{names[-1]}', the last trained stage: '{name}' is not trained yet.")
            break
        else:
            raise UsageError(f"Stage '{name}' is not trained yet. Train it, or sample from stages that are.")
    return names, notes


def _input_picture(start: Start, first: str, image: ImageSource | None) -> Image.Image | None:
    source = start.config.stage(first).upsamples
    if source is None:
        if image is not None:
            raise UsageError(f"Stage '{first}' starts from noise, not an image. Name an upsampler with --from.")
        return None
    if image is None:
        raise UsageError(f"Stage '{first}' enlarges an image. Give one with --image, or leave --from out.")
    data = start.config.data
    try:
        if isinstance(image, Image.Image):
            picture = flattened(image, data.channels, data, "the image")
        else:
            picture = read_image(Path(image).read_bytes(), data.channels, data, os.fspath(image)).image
    except (Unusable, OSError) as error:
        raise UsageError(
            f"Cannot read the image {image}: {getattr(error, 'strerror', error)}. Give a PNG, JPEG or WebP file."
        ) from None
    return square(picture, start.config.stage(source).image_size)
