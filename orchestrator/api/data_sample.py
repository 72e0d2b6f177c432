"""Reads a sample of the data for `init`, and chooses the keys with which they are read."""

import contextlib
import math
import re
import statistics
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from schemas.config.data import Source
from schemas.config.shapes import Fit, Framing
from schemas.config.text import TextConfig
from schemas.errors import UsageError
from schemas.jobs import WorkerConfig
from workers.data.captions import AmbiguousCaptionLines, check_not_instructions, is_prose
from workers.data.images import AmbiguousValueRange
from workers.data.preparation.estimate import sample_examples
from workers.data.preparation.pieces import Recipe
from workers.data.preparation.statistics import FEW_CUT, MUCH_CUT
from workers.data.sources.catalog import Catalog
from workers.data.sources.listing import list_source
from workers.data.sources.reader import Reader
from workers.data.sources.scan import Scan, scan
from workers.data.sources.skips import NoCaptions, SkipCounter, check_encoding, check_usable, describe_skipped
from workers.data.unknown_text import MULTILINGUAL_ENCODER, unknown_text_in
from workers.store.run_store import INTERACTIVE_RETRY_SECONDS

# The multilingual encoder is four times the download, which a few emoji or loanwords do not repay.
_MAX_UNKNOWN = 0.005
_MEANINGS = {"alternatives": "each line is a caption", "whole": "a file is one caption", "first": "only line 1 counts"}
# This matches lines such as `de.utf8=Ein Vogel`, or a generator's `Negative prompt: blurry`.
_LABELLED_LINE = re.compile(r"[\w@.-]+=|[a-z]{2}(-\w+)?:|(Negative prompt|Steps):")

Ask = Callable[[str, str], str]
"""Takes a question and a default, and returns the user's answer."""


class SampledImage(NamedTuple):
    size: tuple[int, int]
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

    @property
    def share_much_cut(self) -> float:
        """The share of the images that lose much of their area to a square crop."""
        return statistics.fmean(Framing(((1, 1),)).share_cut(*seen.size) > MUCH_CUT for seen in self.seen)

    def choose_fit(self, uncropped: Fit) -> Fit:
        """Returns `uncropped` if cropping would cut much from more than a few images."""
        if self.share_much_cut <= FEW_CUT:
            return "crop"
        how = "are sorted into aspect buckets" if uncropped == "buckets" else "are padded"
        self.notes.append(f"A square crop would cut much from {self.share_much_cut:.0%} of the images, so they {how}.")
        return uncropped

    def typical_size(self, fit: Fit) -> int:
        """Returns the `image_size` at which the median image is neither enlarged nor reduced."""
        sides: dict[Fit, Callable[[tuple[int, int]], int]] = {
            "crop": min,
            "pad": max,
            "buckets": lambda size: math.isqrt(math.prod(size)),
        }
        return int(statistics.median(sides[fit](seen.size) for seen in self.seen))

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
                    is_grey = bool(np.ptp(np.asarray(item.image), axis=-1).max() == 0)
                    self.seen.append(
                        SampledImage(item.image.size, is_grey, [*item.example.captions], item.example.columns)
                    )


def sample_data(source: Source, ask: Ask | None, *, wants_captions: bool = True) -> DataSample:
    sample = DataSample(source, ask)
    if wants_captions:
        _find_captions(sample)
    else:
        sample.read(captioned=False)
    if not sample.seen:
        check_usable(source, 0, sample.skips.counts())
    check_not_instructions([(seen.captions, seen.columns) for seen in sample.seen], sample.source)
    sample.notes += sample.scan.notes
    if skipped := sample.scan.skipped or sample.skips.counts():
        scope = "" if sample.scan.skipped else ", of a sample"
        sample.notes.append(f"To be skipped{scope}: {describe_skipped(skipped)}.")
    return sample


def _find_captions(sample: DataSample) -> None:
    """Reads the sample with captions from files, a text column or folder names, if there are any."""
    try:
        sample.read(captioned=True)
        check_encoding(sample.source, sample.skips.counts())
        if sample.captions:
            return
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
        return
    source = sample.source.model_copy(update={"captions": "folders", "keep_uncaptioned": True})
    by_folder = DataSample(source, sample.ask)
    by_folder.read(captioned=True)
    if len(set(by_folder.captions)) > 1 and all(seen.captions for seen in by_folder.seen) and not by_folder.scan.shards:
        sample.choose("captions", "folders", "no caption files were found, so each image takes its folder's name")
        sample.notes.append("There are no caption files, so the folders' names are the captions.")
        sample.read(captioned=True)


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
