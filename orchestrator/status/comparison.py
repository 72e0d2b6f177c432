"""Sets the settings and scores of several runs side by side, and tells which scores cannot be compared."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

from pydantic import BaseModel

from orchestrator.status.run_status import StageStatus
from orchestrator.status.scores import StageScore, format_score, headlines
from schemas.config.evaluation import HIGHER_IS_BETTER, RANKED, TRAINING_LOSS, TRAINING_SET, ScoreKind
from schemas.config.stage import StageConfig
from schemas.errors import some
from schemas.records.run import Start
from workers.store import RunStore
from workers.store.scores import latest_evaluation

# These keys of `diffusion` change what a loss measures. The others change only how the model is trained.
_LOSS_KEYS = ("objective", "prediction", "schedule", "shift", "density", "residual_scale", "max_noise_level")
_EXAMPLES = "the examples or their number"

Basis = Mapping[str, Any]
"""What a score depends on beside the model, by names that can be shown."""


@dataclass(frozen=True)
class ComparedRun:
    name: str
    store: RunStore
    start: Start
    stages: Mapping[str, StageStatus]


class ComparedValue(BaseModel):
    """One run's latest value of a score, and its best."""

    value: float | None
    step: int
    best_value: float | None = None
    best_step: int | None = None
    comparable: bool = True
    """Whether it was measured as most of the others were."""
    why_not: str | None = None


class ComparedScore(BaseModel):
    """One score of a stage, with a value for each run that has it, in the order of the runs."""

    stage: str
    name: str
    data: str
    values: list[ComparedValue | None]

    @property
    def label(self) -> str:
        if self.name == TRAINING_LOSS:
            return "training loss"
        return self.name if self.data == "validation" else f"{self.name} on {self.data}"

    @property
    def winner(self) -> float | None:
        """The best of the comparable values, if it is known which way is better."""
        values = [own.value for own in self.values if own and own.comparable and own.value is not None]
        if len(set(values)) < 2 or self.name not in RANKED:
            return None
        return max(values) if self.name in HIGHER_IS_BETTER else min(values)

    def figure(self, value: float | None) -> str:
        return format_score(self.name, value)


class _Measured(NamedTuple):
    score: StageScore
    basis: Basis
    examples: tuple[object, ...] = ()
    """Several ways to identify its examples. If the runs agree by one of them, the examples are the same."""


def compare_scores(runs: Sequence[ComparedRun]) -> list[ComparedScore]:
    measured = [_measured(run) for run in runs]
    stages = [name for run in runs for name in run.stages]
    keys = sorted(
        dict.fromkeys(key for own in measured for key in own),
        key=lambda key: (stages.index(key[0]), key[1] != TRAINING_LOSS),
    )
    return [
        ComparedScore(
            stage=stage, name=name, data=data, values=_values([own.get((stage, name, data)) for own in measured])
        )
        for stage, name, data in keys
    ]


def _values(found: Sequence[_Measured | None]) -> list[ComparedValue | None]:
    present = list(filter(None, found))
    ways = list(zip(*(each.examples for each in present), strict=True))
    same_examples = any(None not in way and len(set(way)) == 1 for way in ways)

    def basis_of(each: _Measured) -> Basis:
        examples = None if same_examples else next(filter(None, each.examples), None)
        return {_EXAMPLES: examples, **each.basis}

    bases = list(map(basis_of, present))
    usual = max(bases, key=bases.count)

    def value_of(each: _Measured) -> ComparedValue:
        basis = basis_of(each)
        differing = [key for key in {**usual, **basis} if basis.get(key) != usual.get(key)]
        fields = each.score.model_dump(include={"value", "step", "best_value", "best_step"})
        why_not = f"it differs from the others in {some(differing)}" if differing else None
        return ComparedValue(**fields, comparable=not differing, why_not=why_not)

    return [value_of(each) if each else None for each in found]


def _measured(run: ComparedRun) -> dict[tuple[str, str, str], _Measured]:
    """Returns a run's main scores by stage, name and set."""
    found = {}
    for name, status in run.stages.items():
        stage = run.store.stage(name)
        if (latest := stage.latest()) is None:
            continue
        if (value := status.recent_loss) is not None:
            loss = StageScore(stage=name, name=TRAINING_LOSS, data="", value=value, count=0, step=status.step)
            trained = run.store.start(latest.start) or run.start
            found[name, TRAINING_LOSS, ""] = _Measured(loss, _training_basis(run.store, trained, name))
        shown = {(score.name, score.data): score for score in headlines(status.scores)}
        for evaluation in filter(None, (latest_evaluation(stage, latest, kind) for kind in get_args(ScoreKind))):
            start = run.store.start(evaluation.start) or run.start
            then = start.config.stage(name)
            for score in (score for score in evaluation.scores if (score.name, score.data) in shown):
                basis: Basis = {}
                if score.network:
                    basis = {"evaluation.network": score.network.rpartition("/")[2]}
                elif score.name in ("validation_loss", "caption_gap"):
                    basis = _loss_definition(then)
                prepared = (start.dataset, then.shape, score.count, score.reference_count)
                examples = (score.data_basis or None, score.basis, None if then.dataset else prepared)
                found[name, score.name, score.data] = _Measured(shown[score.name, score.data], basis, examples)
    return found


def _loss_definition(stage: StageConfig) -> dict[str, Any]:
    model = stage.model
    definition: dict[str, Any] = {
        "autoencoder": stage.autoencoder and stage.autoencoder.latents,
        "crop_size": stage.crop_size,
    }
    if model.backbone:
        definition |= {f"diffusion.{key}": getattr(stage.diffusion, key) for key in _LOSS_KEYS}
    definition["the model's loss function"] = (
        [stage.loss.target_name, stage.loss.options] if stage.loss else model.loss_identity
    )
    return definition


def _training_basis(store: RunStore, start: Start, name: str) -> Basis:
    stage = start.config.stage(name)
    basis = _loss_definition(stage) | stage.model_dump(include={"image_size", "degradations", "curriculum"})
    if stage.model.backbone:
        basis |= {f"diffusion.{key}": value for key, value in stage.diffusion.model_dump().items()}
    if stage.dataset:
        named = [stage.dataset.target_name, stage.dataset.options, start.own_examples.get(name)]
        basis["the data"] = start.fingerprints.get(name, {}).get(TRAINING_SET, named)
    elif (dataset := store.prepared.dataset(start.dataset)) and name in dataset.training:
        size = start.config.framing(name).name
        basis["the data"] = [(s.mask.sha256, dataset.parts[s.part].contents.get(size)) for s in dataset.training[name]]
    return basis
