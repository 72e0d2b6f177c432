"""Summarises each source from its indexes, and splits its examples so that no image is trained on and held out."""

import array
import functools
import json
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from schemas.config.data import VALIDATION
from schemas.errors import UsageError
from schemas.records.prepared import Summary
from schemas.records.run import Encoder
from workers.data.captions import check_not_instructions
from workers.data.preparation.requirements import DataRequirements, SourceUse
from workers.data.sources.scan import Scan
from workers.data.sources.skips import SkipCounter
from workers.data.unknown_text import UnknownTextCounter
from workers.encoders import normal_prompt

_FACTS = np.dtype(
    [("draw", "f8"), ("content", "i8"), ("width", "i4"), ("height", "i4"), ("validation", "?"), ("train", "?")]
)
MUCH_CUT = 0.25  # of a picture's area
FEW_CUT = 0.1  # of the pictures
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
        self._skips = SkipCounter()
        self._unknown_text = UnknownTextCounter(None if scan.rules.source.embeddings else encoder)
        self._uncaptioned = 0
        self.test_contents = array.array("q")
        self.truncated_embeddings = 0
        self.caption_hashes = [np.empty(0, np.int64)]
        """Each array holds Python's hashes of one piece's distinct captions, which are valid only in this process."""

    def add(self, index: pa.Table, skipped: Iterable[tuple[str, str]], test_contents: list[int]) -> None:
        facts = np.empty(index.num_rows, _FACTS)
        splits = np.array(index["split"].to_pylist(), object)
        for column in ("content", "width", "height"):
            facts[column] = index[column].to_numpy()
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

    @property
    def sides(self) -> NDArray[np.int32]:
        """The shorter side of each image."""
        sides: NDArray[np.int32] = np.minimum(self.facts["width"], self.facts["height"])
        return sides

    def map_sizes(self, function: Callable[[int, int], float]) -> NDArray[np.float64]:
        """Returns a function of each image's width and height. It is called once for each distinct size."""
        sizes, places = np.unique(
            self.facts["width"].astype(np.int64) << 32 | self.facts["height"], return_inverse=True
        )
        return np.array([function(*divmod(size, 2**32)) for size in sizes.tolist()], float)[places]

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


Mask = NDArray[np.bool_]


class SelectedExamples(NamedTuple):
    """The examples selected from one source. `copies` were left out because the same image is held out."""

    use: SourceUse
    mask: Mask
    enlarged: int
    too_small: int
    copies: int
    cut: int

    @property
    def total(self) -> int:
        return int(self.mask.sum())


class StageSplit:
    """A stage's split. `training` has a selection for each source, and `held_out` has those of each validation set."""

    def __init__(self, stage: str, needs: DataRequirements, source_stats: Sequence[SourceStatistics]) -> None:
        self._stage = stage
        self._source_stats = source_stats
        drawn = [(use, source_stats[use.part].held_out(use.share)) for use in needs.training[stage]]
        named = {name: (use, source_stats[use.part].held_out(1)) for name, use in needs.validation[stage].items()}

        self.held_out: dict[str, list[SelectedExamples]] = {}
        for name, (use, mask) in [*((VALIDATION, held) for held in drawn), *named.items()]:
            if (choice := self._choose(use, mask)).total:
                self.held_out.setdefault(name, []).append(choice)

        # A split by path stays as it is, since a run that has one has already trained on the copies.
        by_content = [held for held in drawn if source_stats[held[0].part].scan.rules.source.split_by == "content"]
        contents = [source_stats[use.part].facts["content"][mask] for use, mask in [*by_content, *named.values()]]
        contents += [np.array(source_stats[use.part].test_contents, np.int64) for use, _ in by_content]
        held_contents = np.concatenate([np.empty(0, np.int64), *contents])
        self.training: list[SelectedExamples] = []
        for use, mask in drawn:
            copies = np.isin(source_stats[use.part].facts["content"], held_contents) & ~mask
            self.training.append(self._choose(use, ~mask & ~copies, int(copies.sum())))

    def _choose(self, use: SourceUse, among: Mask, copies: int = 0) -> SelectedExamples:
        stats = self._source_stats[use.part]
        mask = among & (stats.sides >= use.min_size)
        enlarged = int(stats.map_sizes(use.framing.enlarges)[mask].sum())
        cut = int((stats.map_sizes(use.framing.share_cut)[mask] > MUCH_CUT).sum())
        return SelectedExamples(use, mask, enlarged, int(among.sum() - mask.sum()), copies, cut)

    def check(self) -> None:
        """Raises if a source leaves nothing to train on."""
        for choice in self.training:
            if choice.total:
                continue
            stats = self._source_stats[choice.use.part]
            path, facts = stats.scan.rules.source.path, stats.facts
            if choice.too_small:
                largest = stats.sides[~stats.held_out(choice.use.share)].max()
                raise UsageError(
                    f"stages.{self._stage}.data.min_size: no training image in {path} has {choice.use.min_size} px on "
                    f"its shorter side; the largest has {largest}. Lower it."
                )
            if choice.copies:
                raise UsageError(
                    f"data.validation: every image of {path} is held out or is a copy of one that is, leaving none to "
                    "train on. Hold out others."
                )
            if facts["validation"].any():
                raise UsageError(
                    f"data.path: all {len(facts):,} usable images in {path} are in a validation split, leaving none to "
                    "train on. Add a `train` split, or point `data.path` at the split's own folder."
                )
            raise UsageError(
                f"data.validation: all {len(facts):,} usable images are held out, leaving none to train on. "
                "Lower it, or add images."
            )
