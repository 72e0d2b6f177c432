"""Sums up a source's indexes: its splits, its sizes, its captions, and what a stage takes from it."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from schemas.errors import UsageError
from schemas.prepared import Summary
from schemas.records import Encoder
from workers.data.preparation.needs import Use
from workers.data.sources.scan import Scan
from workers.data.sources.skips import Skips
from workers.models.prompts import normal_prompt

_FACTS = np.dtype([("draw", "f8"), ("side", "i4"), ("validation", "?"), ("train", "?")])


class Choice(NamedTuple):
    mask: NDArray[np.bool_]
    enlarged: int
    too_small: int

    @property
    def total(self) -> int:
        return int(self.mask.sum())


def distinct_prompts(index: pa.Table, encoder: Encoder | None) -> list[str]:
    captions = (caption for line in index["captions"].to_pylist() for caption in line)
    return list(dict.fromkeys(normal_prompt(caption, encoder) for caption in captions))


class Tally:
    """Keeps some twenty bytes an example."""

    def __init__(self, scan: Scan, encoder: Encoder | None) -> None:
        self.scan, self._encoder = scan, encoder
        self._facts = [np.empty(0, _FACTS)]
        self._skips = Skips()
        self._test = self._uncaptioned = 0
        self.truncated_embeddings = 0
        self.caption_hashes = [np.empty(0, np.int64)]
        """Of each piece's distinct captions. They only mean something in this process."""

    def add(self, index: pa.Table, skipped: Iterable[tuple[str, str]], test: int) -> None:
        facts, splits = np.empty(index.num_rows, _FACTS), np.array(index["split"].to_pylist(), object)
        facts["draw"], facts["side"] = index["draw"].to_numpy(), np.minimum(index["width"], index["height"])
        facts["validation"], facts["train"] = splits == "validation", splits == "train"
        self._facts.append(facts)
        self.caption_hashes.append(np.array(list(map(hash, distinct_prompts(index, self._encoder))), np.int64))
        texts = index["embeddings" if self.scan.rules.source.embeddings else "captions"].to_pylist()
        self._uncaptioned += sum(not text for text in texts)
        self.truncated_embeddings += sum(index["truncated"].to_pylist())
        self._test += test
        for item in skipped:
            self._skips.add(*item)

    @functools.cached_property
    def facts(self) -> NDArray[np.void]:
        facts, self._facts = np.concatenate(self._facts), []
        return facts

    def summary(self) -> Summary:
        return Summary(
            path=self.scan.rules.source.path or "",
            layout=self.scan.layout,
            notes=self.scan.notes,
            examples=len(self.facts),
            test=self._test,
            uncaptioned=self._uncaptioned * self.scan.rules.captioned,
            skipped=self._skips.counts(),
        )

    def held_out(self, share: float) -> NDArray[np.bool_]:
        """The source's own validation split stands in for the share of its own training split."""
        own: NDArray[np.bool_] = self.facts["validation"]
        drawn: NDArray[np.bool_] = (self.facts["draw"] < share) & ~(self.facts["train"] & own.any())
        return own | drawn

    def choose(self, use: Use, among: NDArray[np.bool_]) -> Choice:
        sides = self.facts["side"]
        mask = among & (sides >= use.min_size)
        return Choice(mask, int((mask & (sides < use.size)).sum()), int(among.sum() - mask.sum()))

    def training(self, use: Use) -> Choice:
        return self.choose(use, ~self.held_out(use.share))

    def check_training(self, use: Use, stage: str) -> None:
        chosen, path, count = self.training(use), self.scan.rules.source.path, len(self.facts)
        if chosen.total:
            return
        if chosen.too_small:
            raise UsageError(
                f"stages.{stage}.data.min_size: no training image in {path} has {use.min_size} px on its shorter side; "
                f"the largest has {self.facts['side'][~self.held_out(use.share)].max()}. Lower it."
            )
        if self.facts["validation"].any():
            raise UsageError(
                f"data.path: all {count:,} usable images in {path} are in a validation split, leaving none to "
                "train on. Add a `train` split, or point `data.path` at the split's own folder."
            )
        raise UsageError(
            f"data.validation: all {count:,} usable images are held out, leaving none to train on. "
            "Lower it, or add images."
        )
