"""Summarises each source from its indexes, and splits its examples so that no image is trained on and held out."""

import array
import functools
import json
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from schemas.records.prepared import Summary
from schemas.records.run import Encoder
from workers.data.preparation.instructions import check_not_instructions
from workers.data.sources.scan import Scan
from workers.data.sources.skips import Skips
from workers.data.unknown_text import UnknownTextCounter
from workers.encoders.prompts import normal_prompt

_FACTS = np.dtype([("draw", "f8"), ("content", "i8"), ("side", "i4"), ("validation", "?"), ("train", "?")])
_EXAMPLES_CHECKED = 64


def distinct_prompts(index: pa.Table, encoder: Encoder | None) -> list[str]:
    captions = (caption for line in index["captions"].to_pylist() for caption in line)
    return list(dict.fromkeys(normal_prompt(caption, encoder) for caption in captions))


class SourceStatistics:
    """Accumulates the statistics of one source, in about thirty bytes of memory per example."""

    def __init__(self, scan: Scan, encoder: Encoder | None) -> None:
        self.scan = scan
        self._encoder = encoder
        self._facts = [np.empty(0, _FACTS)]
        self._skips = Skips()
        self._unknown_text = UnknownTextCounter(None if scan.rules.source.embeddings else encoder)
        self._uncaptioned = 0
        self.test_contents = array.array("q")
        self.truncated_embeddings = 0
        self.caption_hashes = [np.empty(0, np.int64)]
        """Each array holds Python's hashes of one piece's distinct captions, which are valid only in this process."""

    def add(self, index: pa.Table, skipped: Iterable[tuple[str, str]], test_contents: list[int]) -> None:
        facts = np.empty(index.num_rows, _FACTS)
        splits = np.array(index["split"].to_pylist(), object)
        facts["content"], facts["side"] = index["content"].to_numpy(), np.minimum(index["width"], index["height"])
        by_path = self.scan.rules.source.split_by == "path"
        facts["draw"] = index["draw"].to_numpy() if by_path else (facts["content"] >> 10) / 2**53
        captions = index["captions"].to_pylist()
        if self.scan.rules.captioned:
            if not any(map(len, self._facts)):
                first = index.slice(0, _EXAMPLES_CHECKED).to_pylist()
                examples = [(line["captions"], json.loads(line["columns"] or "{}")) for line in first]
                check_not_instructions(examples, self.scan.rules.source)
            self._unknown_text.add(captions)
        facts["validation"], facts["train"] = splits == "validation", splits == "train"
        self._facts.append(facts)
        self.caption_hashes.append(np.array(list(map(hash, distinct_prompts(index, self._encoder))), np.int64))
        texts = index["embeddings"].to_pylist() if self.scan.rules.source.embeddings else captions
        self._uncaptioned += sum(not text for text in texts)
        self.truncated_embeddings += sum(index["truncated"].to_pylist())
        self.test_contents.extend(test_contents)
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
            test=len(self.test_contents),
            uncaptioned=self._uncaptioned if self.scan.rules.captioned else 0,
            skipped=self._skips.counts(),
            unknown_text=self._unknown_text.total(),
        )

    def held_out(self, share: float) -> NDArray[np.bool_]:
        """Returns the validation mask. If the source has a validation split, none of its train split is held out."""
        own: NDArray[np.bool_] = self.facts["validation"]
        drawn: NDArray[np.bool_] = (self.facts["draw"] < share) & ~(self.facts["train"] & own.any())
        return own | drawn
