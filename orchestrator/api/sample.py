"""Implements `sample`: it checks the options, chooses the stages, encodes the prompts, and saves the images."""

import contextlib
import json
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from PIL import Image

from orchestrator.api.outputs import check_file, check_folder, check_outside_data, check_samples_folder, save_picture
from orchestrator.api.run import open_store
from orchestrator.console.data_summary import prompt_warnings
from orchestrator.console.progress import Display
from orchestrator.console.text import counted
from orchestrator.startup.stored_run import (
    At,
    check_guide,
    checkpoint_choices,
    chosen_device,
    relocated_encoder,
    warn_of_unrecorded_sampling,
)
from orchestrator.startup.user_code import trusted_code
from schemas.config.diffusion import MAX_SAMPLING_STEPS, TIMESTEPS, Sampler
from schemas.config.run import Config, DeviceChoice
from schemas.errors import UsageError, suggest
from schemas.jobs import StageSpec
from schemas.log import logger
from schemas.records.run import Encoder, Start
from workers.data.images import read_image, square, to_srgb
from workers.data.limits import UnusableExample
from workers.data.precomputed_embeddings import fit_embeddings
from workers.data.sources.files import METADATA_FILE, SAMPLES_MARKER
from workers.store import RunStore

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from workers.sampling.sample import StageSamples

ImageSource = Image.Image | str | os.PathLike[str]
_MAX_GRID_IMAGES = 256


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

    @property
    def overrides(self) -> dict[str, Any]:
        """The given options that replace keys of each stage's `sampling` section."""
        keys = ("steps", "guidance", "sampler", "autoguidance", "guidance_interval")
        return {key: value for key in keys if (value := getattr(self, key)) is not None}


@dataclass(frozen=True)
class Samples:
    """A lazy set of images. They are drawn while `batches` is iterated, which can be done once."""

    prompts: list[str]
    per_prompt: int
    seed: int
    batches: "Iterator[dict[str, StageSamples]]"
    overrides: dict[str, Any]


def draw_samples(
    store: RunStore, prompts: list[str], options: SampleOptions, config: Config | None = None, trust_code: bool = False
) -> Samples:
    start = store.current_start()
    encoder, preview = start.encoder, start.config.preview
    code = trusted_code(start, config, trust_code=trust_code)
    _check_options(start, prompts, options)
    names = _choose_stages(store, start, options.from_stage, options.to_stage)
    specs = [StageSpec(start, name, code) for name in names]
    _warn_of_ignored_options(specs, options)
    weights = checkpoint_choices(start.config, options.at, raw=options.raw, average=options.average)
    for spec in specs:
        chosen = weights[spec.name].versions(store.stage(spec.name), spec.config)  # refuses a bad choice early
        check_guide(store, spec.config, chosen, options.autoguidance)
        warn_of_unrecorded_sampling(spec.config, config)
    picture = _input_picture(start, specs[0].name, options.image)

    given = None if options.embeddings is None else _given_embeddings(encoder, options.embeddings, prompts)
    dataset = store.prepared.dataset(start.dataset) if encoder and (not prompts or not encoder.source) else None
    if given is not None:
        prompts = [f"embedding {number}" for number in range(len(given))]
    elif encoder and not encoder.source and prompts and not (dataset and {*prompts} <= {"", *dataset.example_captions}):
        raise UsageError("This run has `text.encoder: null`, so it cannot encode a prompt. Give --embeddings instead.")
    if (encoder or (preview and preview.prompts)) and not prompts:
        prompts = (preview and preview.prompts) or (dataset and dataset.example_captions) or [""]
        logger.warning("No prompt was given, so these are the prompts of the previews.")
    prompts = prompts or [""]

    import torch

    from workers.jobs.preview import example_embeddings
    from workers.runtime.devices import local_device_kind
    from workers.sampling.sample import SampleRequest, as_input, sample_in_batches

    device = torch.device(local_device_kind(chosen_device(options.device, config)))
    to_encode = prompts if given is None else []
    text = None
    if encoder and not encoder.source:
        text = example_embeddings(store, encoder, dataset, to_encode)
    elif encoder:
        text = _encode(to_encode, relocated_encoder(encoder, config), device)
    if text is not None and given is not None:
        text = torch.cat([text, torch.from_numpy(given).float()])
    request = SampleRequest(prompts, text, options.n, options.seed, options.overrides, weights, given is not None)
    batches = sample_in_batches(store, specs, request, device, as_input(picture) if picture else None)
    return Samples(prompts, options.n, options.seed, batches, options.overrides)


def _warn_of_ignored_options(specs: list[StageSpec], options: SampleOptions) -> None:
    for spec in specs:
        if spec.config.model.library and (options.steps or options.sampler):
            logger.warning(f"'{spec.name}' samples as its `model.options` say, whatever --steps and --sampler are.")
    guided = any(not s.config.model.backbone or (s.start.encoder and s.config.diffusion.caption_dropout) for s in specs)
    if options.guidance not in (None, 1) and not guided:
        logger.warning("The guidance changes nothing, as no stage was trained both with and without captions.")


def _encode(prompts: list[str], encoder: Encoder, device: "torch.device") -> "Tensor":
    """Returns the embeddings of the empty prompt, which guidance needs, and then those of `prompts`."""
    from workers.encoders.base import Tokenizer
    from workers.encoders.prompts import encode_prompts

    if cut := sum(Tokenizer(encoder).are_truncated(prompts)):
        logger.warning(f"{cut} of the prompts were cut to the run's {encoder.max_tokens} tokens.")
    for warning in prompt_warnings(prompts, encoder):
        logger.warning(warning)
    return encode_prompts(encoder, ["", *prompts], device)


def _given_embeddings(encoder: Encoder | None, embeddings: Any, prompts: list[str]) -> Any:
    if encoder is None or prompts:
        raise UsageError("--embeddings stand in for the prompts of a run with text. Leave one of them out.")
    try:
        value = Path(embeddings).read_bytes() if isinstance(embeddings, str | os.PathLike) else embeddings
        return fit_embeddings(value, encoder, "--embeddings")[0]
    except (UnusableExample, OSError) as error:
        raise UsageError(f"--embeddings: {error}. Give an array of (tokens, {encoder.dim}).") from None


def _check_options(start: Start, prompts: list[str], options: SampleOptions) -> None:
    if not start.config.takes_prompts and any(prompts):
        raise UsageError("This run was trained with `text: null`, so it takes no prompt. Leave the prompts out.")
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


def _choose_stages(store: RunStore, start: Start, from_stage: str | None, to_stage: str | None) -> list[str]:
    """Returns the names of the stages to sample through, in order."""
    config = start.config
    first = from_stage and config.stage(from_stage).name
    ends = [to_stage] if to_stage else [stage.name for stage in reversed(config.stages)]
    if not (ends := [end for end in ends if not {s.name for s in config.chain(end)} & {*start.without_samples}]):
        subject = f"Stage '{to_stage}'" if to_stage else "This run"
        raise UsageError(f"{subject} draws no images. Give its models `sample`.")
    chains = [[stage.name for stage in config.chain(end)] for end in ends]
    chains = [chain[chain.index(first) :] if first else chain for chain in chains if not first or first in chain]
    if not chains:
        raise UsageError(f"Stage '{to_stage}' does not follow '{from_stage}'. Swap them, or leave one out.")

    latest = {stage.name: store.stage(stage.name).latest() for stage in config.stages}
    chain = next((chain for chain in chains if latest[chain[0]]), chains[0])
    names = []
    for name in chain:
        if latest[name]:
            names.append(name)
        elif names and not to_stage:
            logger.warning(f"Stopped at '{names[-1]}', the last trained stage: '{name}' is not trained yet.")
            break
        else:
            raise UsageError(f"Stage '{name}' is not trained yet. Train it, or sample from stages that are.")
    return names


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
            picture = to_srgb(image, data.channels, data, "the image")
        else:
            picture = read_image(Path(image).read_bytes(), data.channels, data, os.fspath(image)).image
    except (UnusableExample, OSError) as error:
        cause = getattr(error, "strerror", error)
        raise UsageError(f"Cannot read the image {image}: {cause}. Give a PNG, JPEG or WebP file.") from None
    return square(picture, start.config.stage(source).image_size)


def sample_to_folder(
    run: str, prompts: list[str], options: SampleOptions, out: Path, grid: Path | None, *, force: bool, trust_code: bool
) -> None:
    """Saves samples in the folder `out`, and a labelled grid of all stages in the file `grid`."""
    check_folder(out)
    store, config = open_store(run)
    configs = [store.current_start().config, config]
    check_samples_folder(out, configs, force=force)
    if grid:
        check_file(grid, "--grid", "picture", force=force)
        if not grid.resolve().is_relative_to(out.resolve()):
            check_outside_data(grid, "--grid", configs)
    samples = draw_samples(store, prompts, options, config, trust_code)
    overview = Grid(samples) if grid else None
    with Display() as display:
        steps = save_samples(samples, out, overview, display.sampling)
        display.clear()
    stages = " -> ".join(f"{name} (step {step:,})" for name, step in steps.items())
    logger.info(f"Wrote {counted(len(samples.prompts) * options.n, 'image')} to {out}, from {stages}.")
    if overview and grid:
        overview.save(grid)
        part = f", with the first {overview.per_prompt} of each prompt" if overview.per_prompt < options.n else ""
        logger.info(f"Wrote the grid to {grid}{part}.")


class Grid:
    """A labelled picture of samples. It has a panel for each stage, with the first images of each prompt."""

    def __init__(self, samples: Samples) -> None:
        self._samples = samples
        self.per_prompt = min(samples.per_prompt, max(_MAX_GRID_IMAGES // len(samples.prompts), 1))
        self.panels: dict[str, list[Image.Image]] = {}
        self._seen = 0

    def add(self, batch: "Mapping[str, StageSamples]") -> None:
        from workers.jobs.preview import panel_title

        for drawn in batch.values():
            panel = self.panels.setdefault(panel_title(drawn.version, drawn.images.shape[-1]), [])
            for number, picture in enumerate(drawn.pictures(), start=self._seen):
                if number % self._samples.per_prompt < self.per_prompt:
                    panel.append(picture)
        self._seen += len(drawn.seeds)

    def save(self, path: Path) -> None:
        from workers.sampling.grid import draw_grid

        save_picture(draw_grid(self._samples.prompts, self.panels), path)


def save_samples(
    samples: Samples, folder: Path, grid: Grid | None = None, progress: Callable[[int, int], None] = lambda *_: None
) -> dict[str, int]:
    """Adds the samples to `folder` batch by batch, beside any earlier ones. Returns each stage's training step."""
    taken = (int(match[0]) for path in folder.glob("*.png") if (match := re.match(r"\d+", path.name)))
    number = max(taken, default=-1) + 1
    done, total = 0, len(samples.prompts) * samples.per_prompt
    progress(done, total)
    for batch in samples.batches:
        folder.mkdir(parents=True, exist_ok=True)
        if not any(folder.iterdir()):
            (folder / SAMPLES_MARKER).touch()
        stage, last = list(batch.items())[-1]
        shared = {"seed": samples.seed, "stage": stage, "step": last.version.step}
        if samples.overrides:
            shared["sampling"] = samples.overrides
        with (folder / METADATA_FILE).open("a", encoding="utf-8", buffering=1) as metadata:
            for place, (prompt, picture) in enumerate(zip(last.prompts, last.pictures(), strict=True)):
                name, number = _save_new(picture, folder, number, prompt)
                noise_seeds = {other: drawn.seeds[place] for other, drawn in batch.items()}
                line = {"file_name": name, "text": prompt, **shared, "noise_seeds": noise_seeds}
                metadata.write(json.dumps(line) + "\n")
        if grid:
            grid.add(batch)
        done += len(last.seeds)
        progress(done, total)
    return {name: drawn.version.step for name, drawn in batch.items()}


def _save_new(picture: Image.Image, folder: Path, number: int, prompt: str) -> tuple[str, int]:
    """Returns the new file's name and the next number. It skips names that a concurrent command has taken."""
    words = "-".join(re.findall(r"[a-z0-9]+", prompt.lower()))[:48].rstrip("-")
    while True:
        name = f"{number:05d}-{words}.png" if words else f"{number:05d}.png"
        number += 1
        with contextlib.suppress(FileExistsError), (folder / name).open("xb") as file:
            picture.save(file, "PNG")
            return name, number
