"""Reads a sample of the data for `init`, and settles how they are to be read."""

import contextlib
import re
import sys
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple, get_args

import numpy as np
from rich.prompt import Prompt

from orchestrator.cli.common import say
from schemas.config.data import CaptionLines, Source
from schemas.config.run import TextConfig
from schemas.errors import UsageError
from schemas.jobs import WorkerConfig
from workers.data.captions import SeveralLines
from workers.data.colours import UnclearRange
from workers.data.preparation.estimate import sample_of
from workers.data.preparation.instructions import check_not_instructions, is_prose
from workers.data.preparation.pieces import Recipe
from workers.data.sources.catalog import Catalog
from workers.data.sources.listing import list_source
from workers.data.sources.reader import Reader
from workers.data.sources.scan import Scan, scan
from workers.data.sources.skips import NoCaptions, Skips, check_encoding, check_usable, describe_skipped
from workers.data.unknown_text import MULTILINGUAL_ENCODER, unknown_text_in
from workers.store.run_store import INTERACTIVE_RETRY_SECONDS

# The multilingual encoder is four times the download, which a few emoji or loanwords do not repay.
_MAX_UNKNOWN = 0.005
_MEANINGS = {"alternatives": "each line is a caption", "whole": "a file is one caption", "first": "only line 1 counts"}
# Such as `de.utf8=Ein Vogel`, or a generator's `Negative prompt: blurry`.
_LABELLED_LINE = re.compile(r"[\w@.-]+=|[a-z]{2}(-\w+)?:|(Negative prompt|Steps):")


class Seen(NamedTuple):
    side: int
    is_grey: bool
    captions: list[str]
    columns: dict[str, Any]


@dataclass
class DataSample:
    """`source` gains the keys that are settled, and `comments` says why for those that were not the user's choice."""

    source: Source
    comments: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    scan: Scan = field(init=False)
    seen: list[Seen] = field(init=False)
    skips: Skips = field(init=False)

    @property
    def captions(self) -> list[str]:
        return [caption for seen in self.seen for caption in seen.captions] if self.scan.rules.captioned else []

    def choose(self, key: str, value: Any, why: str) -> None:
        self.source = self.source.model_copy(update={key: value})
        self.comments[key] = why

    def read(self, *, captioned: bool) -> None:
        try:
            self._read(captioned=captioned)
        except UnclearRange as error:
            self.choose("value_range", "per_image", "or the values of black and white, such as [0, 4095] for 12 bits")
            self.notes.append(f"{str(error).partition(' Give')[0]} So each image is scaled by its own range.")
            self.read(captioned=captioned)
        except SeveralLines as error:
            self._settle_lines(error)

    def _settle_lines(self, question: SeveralLines) -> None:
        self.choose("caption_lines", "whole", "")
        self.read(captioned=True)
        meaning = _likely_meaning([caption for caption in self.captions if "\n" in caption])
        if sys.stdin and sys.stdin.isatty() and sys.stdout.isatty():
            for line in str(question).splitlines():
                say(line)
            meaning = Prompt.ask("caption_lines", choices=list(get_args(CaptionLines)), default=meaning)
        else:
            self.notes.append(
                f"Caption files have several lines, which are taken as `{meaning}`: {_MEANINGS[meaning]}. "
                "Check `data.caption_lines`."
            )
        others = " or ".join(f"{other} ({text})" for other, text in _MEANINGS.items() if other != meaning)
        self.choose("caption_lines", meaning, f"{_MEANINGS[meaning]}; or {others}")
        if meaning != "whole":
            self.read(captioned=True)

    def _read(self, *, captioned: bool) -> None:
        worker_config = WorkerConfig(store="", storage_options={}, retry_for=INTERACTIVE_RETRY_SECONDS, device="cpu")
        self.seen, self.skips = [], Skips()
        with Reader(worker_config) as reader, contextlib.closing(Catalog()) as catalog:
            self.scan = scan(list_source(self.source, reader, catalog), captioned=captioned)
            for item in sample_of(self.scan, Recipe(worker_config, self.scan.rules, {}, 3, None), self.skips):
                if item.image:
                    is_grey = bool(np.ptp(np.asarray(item.image), axis=-1).max() == 0)
                    self.seen.append(
                        Seen(min(item.image.size), is_grey, [*item.example.captions], item.example.columns)
                    )


def look_at_data(source: Source) -> DataSample:
    sample = DataSample(source)
    if not _find_captions(sample):
        sample.notes.append("There are no captions, so the cascade takes no prompt.")
    if not sample.seen:
        check_usable(source, 0, sample.skips.counts())
    check_not_instructions([(seen.captions, seen.columns) for seen in sample.seen], sample.source)
    sample.notes += sample.scan.notes
    if skipped := sample.scan.skipped or sample.skips.counts():
        sample.notes.append(
            f"To be skipped{'' if sample.scan.skipped else ', of a sample'}: {describe_skipped(skipped)}."
        )
    return sample


def _find_captions(sample: DataSample) -> bool:
    """Leaves the sample read, with its captions if there are any."""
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
        sample.notes.append(
            f"The captions are taken from `{column}`, which has the most text. Check `data.caption_column`."
        )
        sample.read(captioned=True)
        return True
    by_folder = DataSample(sample.source.model_copy(update={"captions": "folders", "keep_uncaptioned": True}))
    by_folder.read(captioned=True)
    if len(set(by_folder.captions)) > 1 and all(seen.captions for seen in by_folder.seen) and not by_folder.scan.shards:
        sample.choose("captions", "folders", "no caption files were found, so each image takes its folder's name")
        sample.notes.append("There are no caption files, so the folders' names are the captions.")
        sample.read(captioned=True)
        return True
    return False


def _likely_meaning(texts: list[str]) -> str:
    """`whole` loses nothing, so it is taken unless the files clearly are something else."""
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
