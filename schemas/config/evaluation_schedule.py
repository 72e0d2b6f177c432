"""Decides in which rounds a stage is evaluated.

Scores steer early stopping and `keep.best`, so `every: auto` counts work and never measures time. The unit of work is
one pixel in one forward pass. A schedule does not depend on `steps` either, so extending a run does not change it.
"""

import math
from dataclasses import dataclass
from fractions import Fraction

from schemas.config.evaluation import EvaluationConfig, ScoreKind
from schemas.config.run import Cascade
from schemas.config.stage import StageConfig

# Each kind may cost this share of the training between two evaluations. Previews get another 2%.
_SHARES: dict[ScoreKind, Fraction] = {"validation": Fraction(2, 100), "quality": Fraction(1, 100)}
_PASSES_PER_TRAINING_EXAMPLE = 3  # the backward pass costs twice the forward pass
# A larger batch is taken to be spread over more GPUs than an evaluation can keep busy.
_MAX_COUNTED_BATCH_SIZE = 128
_PASSES_PER_LOAD = Fraction(1, 4)
_FEATURE_NETWORK_WORK = 100 * 100
# A small stage's first rounds are all evaluated, up to these limits, since leaving them out would save only seconds.
_FREE_ROUNDS, _FREE_TRAINING_EXAMPLES, _FREE_WORK = 8, 2000, 32_000_000


@dataclass(frozen=True)
class Schedule:
    """The rounds that have one kind of evaluation. A stage's last round has it too."""

    every: int
    first: int = 0
    """Each round up to this one is also evaluated."""
    begin: int = 1
    """The intervals count only from this round on."""

    def next_after(self, round_: int) -> int:
        if round_ < self.first:
            return round_ + 1
        return math.ceil(max(round_ + 1, self.begin) / self.every) * self.every

    def is_due(self, round_: int) -> bool:
        return round_ <= self.first or (round_ >= self.begin and round_ % self.every == 0)


def evaluation_schedules(config: Cascade, name: str, steps_per_job: Fraction) -> dict[ScoreKind, Schedule]:
    """Returns the stage's schedule for each kind of evaluation that the config asks for."""
    if (settings := config.evaluation) is None:
        return {}
    stage = config.stage(name)
    examples = steps_per_job * min(stage.batch_size, _MAX_COUNTED_BATCH_SIZE)
    training = _PASSES_PER_TRAINING_EXAMPLE * examples * _pixels(stage.crop_size or stage.side)
    free_rounds = min(_FREE_ROUNDS, _FREE_TRAINING_EXAMPLES // (steps_per_job * stage.batch_size))
    schedules = {}
    for kind, every in settings.intervals().items():
        if every == "auto":
            work = (_validation_work if kind == "validation" else _quality_work)(config, stage, settings)
            rounds = work / (_SHARES[kind] * training)
            # The training before the first interval ends must also pay for the evaluation of the last round.
            schedules[kind] = Schedule(math.ceil(rounds), min(free_rounds, _FREE_WORK // work), math.ceil(2 * rounds))
        else:
            schedules[kind] = Schedule(every)
    return schedules


def preview_in_examples(config: Cascade, name: str) -> float:
    """Returns how many of the stage's training examples cost as much as its part of a preview."""
    stage, preview = config.stage(name), config.preview
    images = preview.count + (preview.real_images if stage.is_upsampler else 0) if preview else 0
    work = images * _sampling_passes(config, stage) * _pixels(stage.side)
    return work / (_PASSES_PER_TRAINING_EXAMPLE * _pixels(stage.crop_size or stage.side))


def _pixels(size: int) -> int:
    return max(size, 1) ** 2  # a stage without images has the size 0


def _sampling_passes(config: Cascade, stage: StageConfig) -> int:
    """Counts guidance as if it applied in every step."""
    is_guided = config.text_of(stage.name) is not None and stage.sampling.guidance != 1
    return stage.sampling.steps * (1 + is_guided + (stage.sampling.autoguidance != 1))


def _validation_work(config: Cascade, stage: StageConfig, settings: EvaluationConfig) -> Fraction:
    """Counts the loss on crops, with the right and a wrong caption, and an upsampler's two samples of whole images."""
    whole = _pixels(stage.side)
    loss = (2 if config.text_of(stage.name) else 1) * _pixels(stage.crop_size or stage.side)
    work = settings.validation_examples * (loss + _PASSES_PER_LOAD * whole)
    if stage.is_upsampler:
        work += settings.psnr_images * 2 * _sampling_passes(config, stage) * whole
    sets = stage.dataset.validation if stage.dataset else config.sources_of(stage.name).validation
    return max(len(sets), 1) * work


def _quality_work(config: Cascade, stage: StageConfig, settings: EvaluationConfig) -> Fraction:
    """Counts the samples of the stage and of its cascade. An earlier stage is smaller but wider, so it counts alike."""
    chains = [[stage], config.chain(stage.name)] if config.ends_cascade(stage.name) else [[stage]]
    passes = sum(_PASSES_PER_LOAD + sum(_sampling_passes(config, each) for each in chain) for chain in chains)
    return settings.samples * Fraction(passes * _pixels(stage.side) + len(chains) * _FEATURE_NETWORK_WORK)
