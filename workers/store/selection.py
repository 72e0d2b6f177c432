"""Resolves a choice such as `--at best` or `--average 3` to stored checkpoints."""

import itertools
import math
from dataclasses import dataclass

from schemas.config.stage import StageConfig
from schemas.errors import UsageError
from schemas.log import logger
from schemas.records.checkpoints import Version
from workers.store.checkpoints import StageStore
from workers.store.scores import best_checkpoint, best_with_weights, deciding_metric

_MAX_LISTED = 12
_GUIDE_SHARE = 1 / 8  # as in Karras et al. 2024


@dataclass(frozen=True)
class CheckpointChoice:
    """Says which weights to load. The default is the EMA weights of the latest undamaged checkpoint."""

    version: Version | None = None
    step: int | None = None
    best: str | None = None  # a metric, or an empty string for the stage's own metric
    raw: bool = False
    average: int = 1  # the number of checkpoints to average, ending with the chosen one

    def blob(self, version: Version) -> str:
        return version.blob_to_sample(version.files, raw=self.raw)

    def versions(self, stage: StageStore, settings: StageConfig) -> list[Version]:
        """Returns the chosen checkpoints, newest first. An empty list stands for the latest undamaged one."""
        last = self.version or self._by_step_or_score(stage, settings)
        if self.average == 1:
            return [last] if last else []
        with_blobs = stage.with_blobs()
        # A rollback and the checkpoint that it copies count once.
        steps = (next(same) for _, same in itertools.groupby(stage.lineage(last), lambda version: version.step))
        found = list(itertools.takewhile(lambda v: v.id in with_blobs, itertools.islice(steps, self.average)))
        if len(found) < self.average:
            raise UsageError(
                f"--average: stage '{stage.name}' has the weights of {len(found)} such checkpoints in a row, not "
                f"{self.average}. Average fewer, or raise `keep.last` and train on."
            )
        return found

    def _by_step_or_score(self, stage: StageStore, settings: StageConfig) -> Version | None:
        if self.step is not None:
            if version := kept_at_step(stage, self.step):
                return version
            raise UsageError(f"Stage '{stage.name}' has no weights for step {self.step:,}. {describe_kept(stage)}")
        if self.best is None or (latest := stage.latest()) is None:
            return None
        own = deciding_metric(stage, latest, settings.keep)
        metric = self.best or own
        best = best_checkpoint(stage, latest, metric)
        if (version := stage.version(best.number) if best else None) is None:
            raise UsageError(
                f"Stage '{stage.name}' has no checkpoint with a score for {metric}. Name another: --at best:METRIC, or "
                "for one stage --at STAGE=best:METRIC. `cascade status` lists the scores."
            )
        if stage.has_blobs(version.id):
            return version
        if kept := kept_at_step(stage, version.step):
            return kept
        lost = f"Stage '{stage.name}' was best by {metric} at step {version.step:,}, whose weights were not kept"
        if metric == own and (kept := best_with_weights(stage, latest, metric)):
            logger.warning(f"{lost}. Using the best of those that were, at step {kept.step:,}.")
            return kept
        raise UsageError(f"{lost}; `keep: {{best: {metric}}}` keeps them. {describe_kept(stage)}")


def kept_at_step(stage: StageStore, step: int) -> Version | None:
    later = itertools.takewhile(lambda version: version.step >= step, stage.lineage())
    return next((version for version in later if version.step == step and stage.has_blobs(version.id)), None)


def guide_for(stage: StageStore, step: int) -> Version | None:
    """Returns the checkpoint that autoguides the one at `step`: the nearest to an eighth of it, and at most half."""
    with_blobs = stage.with_blobs()
    kept = filter(None, (stage.version(blobs.number) for blobs in with_blobs))
    early = [version for version in kept if version.id in with_blobs and 0 < 2 * version.step <= step]
    return min(early, key=lambda v: (abs(math.log(v.step / (_GUIDE_SHARE * step))), -v.number), default=None)


def describe_kept(stage: StageStore) -> str:
    with_blobs = stage.with_blobs()
    kept = (stage.version(blobs.number) for blobs in with_blobs[-_MAX_LISTED:])
    choices = ", ".join(f"checkpoint {v.number} (step {v.step:,})" for v in kept if v and v.id in with_blobs)
    return f"It has them for {choices or 'none'}."
