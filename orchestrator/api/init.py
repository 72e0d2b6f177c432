"""Implements `cascade init`, which reads a sample of the data and writes a config for them and the hardware."""

import contextlib
import functools
import importlib.resources
import itertools
import json
import os
import re
import shlex
import statistics
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import loky
import numpy as np

from orchestrator.api import sizing
from orchestrator.api.sizing import Hardware, StageRecipe
from orchestrator.console.text import counted
from orchestrator.startup.placement import MEMORY_OF_AN_UNKNOWN_GPU
from schemas.config.data import Source
from schemas.config.loading import load_config, locate, stores_named_in
from schemas.config.run import DeviceChoice, TextConfig
from schemas.errors import UsageError, suggest
from schemas.footprint import Footprint
from schemas.gpus import GIB, requested_gpu_memory
from schemas.jobs import StageSpec, WorkerConfig
from schemas.log import logger
from schemas.records.run import NO_DATASET, Encoder, StagePlan, Start
from workers.data.captions import AmbiguousCaptionLines, check_not_instructions, is_prose
from workers.data.images import AmbiguousValueRange
from workers.data.preparation.estimate import sample_examples
from workers.data.preparation.pieces import Recipe
from workers.data.sources.catalog import Catalog
from workers.data.sources.listing import list_source
from workers.data.sources.reader import Reader
from workers.data.sources.scan import Scan, scan
from workers.data.sources.skips import NoCaptions, SkipCounter, check_encoding, check_usable, describe_skipped
from workers.data.unknown_text import MULTILINGUAL_ENCODER, unknown_text_in
from workers.store.run_store import INTERACTIVE_RETRY_SECONDS

_ANY_STAGE = {"name": "base", "image_size": 64, "steps": 1}
_PLAIN_WORDS = {"folders", "alternatives", "whole", "first", "per_image"}
_DEFAULT_ENCODER_DIM = 512
# The multilingual encoder is four times the download, which a few emoji or loanwords do not repay.
_MAX_UNKNOWN = 0.005
_MEANINGS = {"alternatives": "each line is a caption", "whole": "a file is one caption", "first": "only line 1 counts"}
# This matches lines such as `de.utf8=Ein Vogel`, or a generator's `Negative prompt: blurry`.
_LABELLED_LINE = re.compile(r"[\w@.-]+=|[a-z]{2}(-\w+)?:|(Negative prompt|Steps):")

Ask = Callable[[str, str], str]
"""Takes a question and a default, and returns the user's answer."""


def write_config(
    data: str,
    out: Path,
    device: DeviceChoice = "auto",
    overrides: Mapping[str, Any] = {},
    ask: Ask | None = None,
    *,
    gpus: int | None = None,
    gpu_memory: float | None = None,
    gpu_type: str | None = None,
) -> None:
    """Writes a commented config to `out`. Without `ask`, it guesses what a caption file of several lines means.

    It is sized for this machine, or for `gpus` GPUs with `gpu_memory` GB each, or of `gpu_type`.
    """
    if os.path.lexists(out):
        raise UsageError(f"{out} exists, and is left as it is. Choose another file with --out.")
    if out.suffix.lower() not in (".yaml", ".yml"):
        raise UsageError(f"--out: the config is YAML, for its comments. End {out.name} in .yaml.")
    hardware = _hardware(device, gpus, requested_gpu_memory(gpu_memory, gpu_type))
    source = _source_of(data, overrides)
    try:
        sample = sample_data(source, ask)
    except UsageError as error:
        if key := next((key for key in re.findall(r"(?:^|`)(data\.\w+)", str(error)) if key != "data.path"), None):
            raise UsageError(f"{error}\nGive `init` such a key with --set, as in --set {key}=VALUE.") from None
        raise
    found = sample.scan
    folder = out.absolute().parent
    typical_size = int(statistics.median(seen.side for seen in sample.seen))
    is_grey = all(seen.is_grey for seen in sample.seen)
    channels = 1 if is_grey else 3
    tokens, cut = sizing.max_tokens(sample.captions)
    footprints = functools.partial(_footprints, channels, tokens if sample.captions else None)
    recipe = sizing.size_recipe(found.examples, typical_size, hardware, footprints)
    if recipe.wants_flips and "data.flip" not in overrides:
        if sizing.flips_seem_harmless(sample.captions, is_grey=is_grey):
            sample.choose("flip", True, "against overfitting; set it to false if left and right matter, as in writing")
        else:
            sample.comments["flip"] = "true helps against overfitting, unless left and right matter, as in writing"
    if cut:
        share = f"About {cut:.0%} of the captions are" if cut >= 0.01 else "A few captions are"
        sample.notes.append(f"{share} longer than `text.max_tokens` ({tokens}), and will be cut.")
    keys = sample.source.model_dump(mode="json", exclude_defaults=True)
    keys |= {key: _relative_if_near(folder, keys[key]) for key in ("path", "images") if key in keys}
    if "flip" in sample.comments:
        keys["flip"] = sample.source.flip

    epochs = recipe.steps * recipe.stages[0].batch_size / found.examples
    values: dict[str, Any] = vars(recipe) | {
        "machine": _describe(hardware),
        "device": device,
        "examples": f"{found.examples:,}",
        "epochs": f"{epochs:,.0f}" if epochs >= 10 else f"{epochs:.2g}",
        "typical_size": typical_size,
        "store": _unused_store(source.path or data, folder),
        "data": keys,
        "comments": sample.comments,
        "encoder": choose_encoder(sample) if sample.captions else None,
        "channels": channels,
        "max_tokens": tokens,
        "preview_count": 4 if recipe.stages[-1].image_size > 256 else 16,
    }
    environment = jinja2.Environment(undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    environment.filters["quoted"] = _quoted
    template = importlib.resources.files(__package__).joinpath("init.yaml.jinja").read_text()
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(environment.from_string(template).render(values), encoding="utf-8")

    sizes = " -> ".join(str(stage.image_size) for stage in recipe.stages)
    logger.info(f"Found {counted(found.examples, 'image')} of about {typical_size} px ({found.layout}).")
    for note in sample.notes:
        logger.info(note)
    logger.info(f"Wrote {out}: a {sizes} px cascade for {values['machine']}.")
    if hardware.device != "cpu":
        command = f"cascade plan {shlex.quote(str(out))} --measure"
        if hardware.gpus > 1:
            command += f" --gpus {hardware.gpus}"
        logger.info(f"To learn its hours, its memory and how many GPUs it can use, run this on such a GPU: {command}")
    logger.info(f"Next: cascade train {shlex.quote(str(out))}")


def _source_of(data: str, overrides: Mapping[str, Any]) -> Source:
    keys = [f"data.{key}" for key in Source.model_fields if key not in ("path", "weight")]
    if other := next((key for key in overrides if key not in keys), None):
        remedy = suggest(other, keys)
        raise UsageError(f"--set {other}: `init` takes only the keys that say how data are read. {remedy}")
    loaded = load_config({"store": ".", "data": {"path": data}, "stages": [_ANY_STAGE]}, overrides)
    return loaded.sources_of("base").training[0]


def _quoted(value: Any) -> str:
    if isinstance(value, str) and value in _PLAIN_WORDS:
        return value
    escaped = json.dumps(value, ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in escaped)


def _relative_if_near(folder: Path, path: str) -> str:
    is_near = "://" not in path and Path(path).is_relative_to(folder.resolve().parent)
    return Path(os.path.relpath(path, folder.resolve())).as_posix() if is_near else path


def _unused_store(path: str, folder: Path) -> str:
    """Names the store after the data. If that name is taken, it adds their parent folder, and then a number."""
    parts = [part.partition(".")[0] for part in re.split(r"[/\\]", path) if part and not re.search(r"[*?[{:]", part)]
    name = (parts[-1] if parts else "") or "run"
    longer = "-".join(filter(None, [*parts[-2:-1], name]))
    # Some file systems ignore case.
    named = {store.casefold() for store in stores_named_in(folder)}
    for candidate in itertools.chain([name, longer], (f"{longer}-{number}" for number in itertools.count(2))):
        store = locate(f"runs/{candidate}", folder)
        if store.casefold() not in named and not os.path.lexists(store):
            break
    return f"runs/{candidate}"


def _hardware(choice: DeviceChoice, gpus: int | None, memory: int | None) -> Hardware:
    """Returns the GPUs that were asked for, with this machine's standing in for what was left out."""
    from workers.runtime.devices import gpu_memory, local_device_kind, local_gpus

    if gpus is None and memory is None:
        device = local_device_kind(choice)
        return Hardware(device, local_gpus(), gpu_memory() or 0) if device == "cuda" else Hardware(device)
    if choice not in ("auto", "cuda"):
        raise UsageError(f"--device: {choice} cannot be combined with options that describe CUDA GPUs. Leave it out.")
    if gpus is not None and gpus < 1:
        raise UsageError(f"--gpus: should be at least 1, not {gpus}.")
    if (memory := memory or gpu_memory()) is None:
        memory = MEMORY_OF_AN_UNKNOWN_GPU
        logger.info(f"Each GPU is taken to have {memory // GIB} GB. Give --gpu-memory or --gpu-type if that is wrong.")
    return Hardware("cuda", gpus or local_gpus() or 1, memory)


def _describe(hardware: Hardware) -> str:
    if hardware.device == "cuda":
        return f"{counted(hardware.gpus, 'GPU')} of {hardware.gpu_memory / GIB:.0f} GB"
    return counted(loky.cpu_count(), "CPU core") if hardware.device == "cpu" else "an Apple GPU"


def _footprints(channels: int, tokens: int | None, stages: Sequence[StageRecipe], dropout: float) -> list[Footprint]:
    """Traces the models of a cascade that has no config yet."""
    from workers.stages.cost import built_footprint, trace

    drafts = [
        {"name": s.name, "image_size": s.image_size, "crop_size": s.crop_size, "steps": 1}
        | {"model": {"kind": "transformer", "preset": s.preset, "dropout": dropout}}
        for s in stages
    ]
    config = load_config({"store": ".", "data": {"path": ".", "channels": channels}, "stages": drafts})
    start = Start(
        time=0,
        host="",
        pid=0,
        backend="init",
        device="cpu",
        config=config.cascade(),
        encoder=Encoder(source="", revision="", dim=_DEFAULT_ENCODER_DIM, max_tokens=tokens) if tokens else None,
        dataset=NO_DATASET,
        plans={stage.name: StagePlan(steps=1, steps_per_job=1, devices=1, threads=1) for stage in stages},
    )
    specs = (StageSpec(start, stage.name) for stage in stages)
    return [trace(spec).footprint or built_footprint(spec) for spec in specs]


class SampledImage(NamedTuple):
    side: int
    is_grey: bool
    captions: list[str]
    columns: dict[str, Any]


@dataclass
class DataSample:
    """A sample of the data. The keys chosen for reading it are added to `source`, with their reasons in `comments`."""

    source: Source
    ask: Ask | None
    comments: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    scan: Scan = field(init=False)
    seen: list[SampledImage] = field(init=False)
    skips: SkipCounter = field(init=False)

    @property
    def captions(self) -> list[str]:
        return [caption for seen in self.seen for caption in seen.captions] if self.scan.rules.captioned else []

    def choose(self, key: str, value: Any, why: str) -> None:
        self.source = self.source.model_copy(update={key: value})
        self.comments[key] = why

    def read(self, *, captioned: bool) -> None:
        try:
            self._read(captioned=captioned)
        except AmbiguousValueRange as error:
            self.choose("value_range", "per_image", "or the values of black and white, such as [0, 4095] for 12 bits")
            self.notes.append(f"{str(error).partition(' Give')[0]} So each image is scaled by its own range.")
            self.read(captioned=captioned)
        except AmbiguousCaptionLines as error:
            self._choose_caption_lines(error)

    def _choose_caption_lines(self, question: AmbiguousCaptionLines) -> None:
        self.choose("caption_lines", "whole", "")
        self.read(captioned=True)
        meaning = _likely_meaning([caption for caption in self.captions if "\n" in caption])
        if self.ask:
            meaning = self.ask(str(question), meaning)
        else:
            guess = f"are taken as `{meaning}`: {_MEANINGS[meaning]}"
            self.notes.append(f"Caption files have several lines, which {guess}. Check `data.caption_lines`.")
        others = " or ".join(f"{other} ({text})" for other, text in _MEANINGS.items() if other != meaning)
        self.choose("caption_lines", meaning, f"{_MEANINGS[meaning]}; or {others}")
        if meaning != "whole":
            self.read(captioned=True)

    def _read(self, *, captioned: bool) -> None:
        worker_config = WorkerConfig(store="", storage_options={}, retry_for=INTERACTIVE_RETRY_SECONDS, device="cpu")
        self.seen, self.skips = [], SkipCounter()
        with Reader(worker_config) as reader, contextlib.closing(Catalog()) as catalog:
            self.scan = scan(list_source(self.source, reader, catalog), captioned=captioned)
            for item in sample_examples(self.scan, Recipe(worker_config, self.scan.rules, {}, 3, None), self.skips):
                if item.image:
                    side = min(item.image.size)
                    is_grey = bool(np.ptp(np.asarray(item.image), axis=-1).max() == 0)
                    self.seen.append(SampledImage(side, is_grey, [*item.example.captions], item.example.columns))


def sample_data(source: Source, ask: Ask | None) -> DataSample:
    sample = DataSample(source, ask)
    if not _find_captions(sample):
        sample.notes.append("There are no captions, so the cascade takes no prompt.")
    if not sample.seen:
        check_usable(source, 0, sample.skips.counts())
    check_not_instructions([(seen.captions, seen.columns) for seen in sample.seen], sample.source)
    sample.notes += sample.scan.notes
    if skipped := sample.scan.skipped or sample.skips.counts():
        scope = "" if sample.scan.skipped else ", of a sample"
        sample.notes.append(f"To be skipped{scope}: {describe_skipped(skipped)}.")
    return sample


def _find_captions(sample: DataSample) -> bool:
    """Reads the sample with captions from files, a text column or folder names. Returns whether any were found."""
    try:
        sample.read(captioned=True)
        check_encoding(sample.source, sample.skips.counts())
        if sample.captions:
            return True
    except NoCaptions as error:
        if error.near_miss:  # the user has captions, and would not want to train without them
            raise
    sample.read(captioned=False)
    lengths = Counter[str]()
    for seen in sample.seen:
        lengths.update({name: len(text) for name, text in seen.columns.items() if is_prose(text)})
    if lengths:
        column = lengths.most_common(1)[0][0]
        sample.choose("caption_column", [column], "a guess: the column with the most text")
        note = f"The captions are taken from `{column}`, which has the most text. Check `data.caption_column`."
        sample.notes.append(note)
        sample.read(captioned=True)
        return True
    source = sample.source.model_copy(update={"captions": "folders", "keep_uncaptioned": True})
    by_folder = DataSample(source, sample.ask)
    by_folder.read(captioned=True)
    if len(set(by_folder.captions)) > 1 and all(seen.captions for seen in by_folder.seen) and not by_folder.scan.shards:
        sample.choose("captions", "folders", "no caption files were found, so each image takes its folder's name")
        sample.notes.append("There are no caption files, so the folders' names are the captions.")
        sample.read(captioned=True)
        return True
    return False


def _likely_meaning(texts: list[str]) -> str:
    """Guesses `data.caption_lines`. The default is `whole`, because it loses no text."""
    files = [text.splitlines() for text in texts]
    later = [line for lines in files for line in lines[1:]]
    if 2 * sum(bool(_LABELLED_LINE.match(line)) for line in later) > len(later):
        return "first"
    are_alike = len(files) > 2 and len({len(lines) for lines in files}) == 1
    return "alternatives" if are_alike and all(line[:1].isalpha() for lines in files for line in lines) else "whole"


def choose_encoder(sample: DataSample) -> str:
    """Returns the default encoder, unless it cannot read the captions."""
    from workers.encoders.resolve import resolve_encoder

    text, captions = TextConfig(), sample.captions
    assert text.encoder is not None
    if all(map(str.isascii, captions)):
        return text.encoder
    try:
        unknown = unknown_text_in(captions, resolve_encoder(text))
        if unknown is None or unknown.share <= _MAX_UNKNOWN:
            return text.encoder
        why = f"cannot read {unknown.share:.1%} of the captions' characters"
    except UsageError:
        why = "may not read these captions, and could not be fetched to try"
    sample.notes.append(f"{text.encoder} {why}, so the encoder is {MULTILINGUAL_ENCODER}.")
    return MULTILINGUAL_ENCODER
