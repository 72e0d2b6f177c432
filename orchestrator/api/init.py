"""Implements `cascade init`, which reads a sample of the data and writes a config for them and this machine."""

import contextlib
import importlib.resources
import itertools
import json
import os
import re
import shlex
import statistics
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import loky
import numpy as np

from orchestrator.console.text import counted
from schemas.config.data import Source
from schemas.config.loading import load_config, locate, stores_named_in
from schemas.config.run import DeviceChoice, TextConfig
from schemas.errors import UsageError, suggest
from schemas.jobs import WorkerConfig
from schemas.log import logger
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
_CASCADE_SIZES = {
    "cpu": [(16, 32), (8, 16), (8,)],
    "gpu": [(64, 256, 1024), (64, 256, 512), (64, 256), (64, 128), (32, 64), (16, 32), (8, 16), (8,)],
}
# The multilingual encoder is four times the download, which a few emoji or loanwords do not repay.
_MAX_UNKNOWN = 0.005
_MEANINGS = {"alternatives": "each line is a caption", "whole": "a file is one caption", "first": "only line 1 counts"}
# This matches lines such as `de.utf8=Ein Vogel`, or a generator's `Negative prompt: blurry`.
_LABELLED_LINE = re.compile(r"[\w@.-]+=|[a-z]{2}(-\w+)?:|(Negative prompt|Steps):")

Ask = Callable[[str, str], str]
"""Takes a question and a default, and returns the user's answer."""


def write_config(
    data: str, out: Path, device: DeviceChoice = "auto", overrides: Mapping[str, Any] = {}, ask: Ask | None = None
) -> None:
    """Writes a commented config to `out`. Without `ask`, it guesses what a caption file of several lines means."""
    if os.path.lexists(out):
        raise UsageError(f"{out} exists, and is left as it is. Choose another file with --out.")
    if out.suffix.lower() not in (".yaml", ".yml"):
        raise UsageError(f"--out: the config is YAML, for its comments. End {out.name} in .yaml.")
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
    longest = max((len(caption.encode()) for caption in sample.captions), default=0)
    if len(sample.seen) < found.examples:
        longest *= 2  # a sample misses the longest captions
    keys = sample.source.model_dump(mode="json", exclude_defaults=True)
    keys |= {key: _relative_if_near(folder, keys[key]) for key in ("path", "images") if key in keys}

    values: dict[str, Any] = _settings_for_machine(typical_size, found.examples, device) | {
        "device": device,
        "examples": f"{found.examples:,}",
        "typical_size": typical_size,
        "store": _unused_store(source.path or data, folder),
        "data": keys,
        "comments": sample.comments,
        "encoder": choose_encoder(sample) if sample.captions else None,
        "channels": 1 if all(seen.is_grey for seen in sample.seen) else 3,
        "validation": _held_out_share(found.examples),
        # T5 averages about four bytes a token; this leaves room for longer prompts.
        "max_tokens": min(max(longest // 2 + 2, 16), 77),
    }
    environment = jinja2.Environment(undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    environment.filters["quoted"] = _quoted
    template = importlib.resources.files(__package__).joinpath("init.yaml.jinja").read_text()
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(environment.from_string(template).render(values), encoding="utf-8")

    sizes = " -> ".join(str(stage["image_size"]) for stage in values["stages"])
    logger.info(f"Found {counted(found.examples, 'image')} of about {typical_size} px ({found.layout}).")
    for note in sample.notes:
        logger.info(note)
    logger.info(f"Wrote {out}: a {sizes} px cascade for {values['machine']}.")
    logger.info(f"Next: cascade train {shlex.quote(str(out))}")


def _source_of(data: str, overrides: Mapping[str, Any]) -> Source:
    keys = [f"data.{key}" for key in Source.model_fields if key not in ("path", "weight")]
    if other := next((key for key in overrides if key not in keys), None):
        remedy = suggest(other, keys)
        raise UsageError(f"--set {other}: `init` takes only the keys that say how data are read. {remedy}")
    loaded = load_config({"store": ".", "data": {"path": data}, "stages": [_ANY_STAGE]}, overrides)
    return loaded.sources_of("base").training[0]


def _held_out_share(examples: int) -> float:
    """Holds out about ten images or more, since a small dataset overfits soonest and needs them to find its best."""
    return round(min(max(10 / examples, 0.02), 0.1), 2) if examples >= 30 else 0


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


def _settings_for_machine(typical_size: int, examples: int, choice: DeviceChoice) -> dict[str, Any]:
    import torch

    from workers.runtime.devices import local_device_kind, local_gpus

    device = local_device_kind(choice)
    candidates = _CASCADE_SIZES["cpu" if device == "cpu" else "gpu"]
    sizes = next((option for option in candidates if option[-1] <= typical_size * 1.15), candidates[-1])
    if device == "cpu":
        machine, preset = counted(loky.cpu_count(), "CPU core"), "tiny"
        recipe = {"warmup_steps": 30, "steps": 2000, "steps_per_job": 250}
    else:
        gigabytes = torch.cuda.get_device_properties(0).total_memory / 2**30 if device == "cuda" else 0
        machine = f"{counted(local_gpus(), 'GPU')} of {gigabytes:.0f} GB" if device == "cuda" else "an Apple GPU"
        preset = "medium" if gigabytes >= 20 and examples >= 50_000 else "small"
        steps = min(max(examples * 5 // 1000, 20), 300) * 1000
        recipe = {"warmup_steps": 500, "steps": steps, "steps_per_job": 1000}

    stages = [
        {
            "name": "base" if number == 0 else "sr" if len(sizes) == 2 else f"sr{size}",
            "image_size": size,
            "crop_size": 256 if size > 256 else None,
            "preset": preset if number == 0 or preset == "tiny" else "small",
            "batch_size": 32 if number == 0 else 8 if device == "cpu" or size > 128 else 16,
        }
        for number, size in enumerate(sizes)
    ]
    return recipe | {"machine": machine, "stages": stages, "preview_count": 4 if sizes[-1] > 256 else 16}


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
