"""Chooses a stage's training and validation examples, so that no image is in both sets."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from schemas.config.data import VALIDATION
from schemas.errors import UsageError
from workers.data.preparation.requirements import DataRequirements, SourceUse
from workers.data.preparation.statistics import SourceStatistics

Mask = NDArray[np.bool_]


class SelectedExamples(NamedTuple):
    """The examples selected from one source. `copies` were left out because the same image is held out."""

    use: SourceUse
    mask: Mask
    enlarged: int
    too_small: int
    copies: int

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
        sides = self._source_stats[use.part].facts["side"]
        mask = among & (sides >= use.min_size)
        enlarged = int((mask & (sides < use.size)).sum())
        return SelectedExamples(use, mask, enlarged, too_small=int(among.sum() - mask.sum()), copies=copies)

    def check(self) -> None:
        """Raises if a source leaves nothing to train on."""
        for choice in self.training:
            if choice.total:
                continue
            stats = self._source_stats[choice.use.part]
            path, facts = stats.scan.rules.source.path, stats.facts
            if choice.too_small:
                largest = facts["side"][~stats.held_out(choice.use.share)].max()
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
