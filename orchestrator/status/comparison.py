"""Sets the settings and scores of several runs side by side, and tells which scores cannot be compared."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from pydantic import BaseModel

from orchestrator.status.run_status import StageStatus
from orchestrator.status.scores import StageScore, format_score, headlines
from schemas.config.evaluation import TRAINING_LOSS, ScoreKind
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

    def figure(self, value: float | None) -> str:
        return format_score(self.name, value)


def compare_scores(runs: Sequence[ComparedRun]) -> list[ComparedScore]:
    measured = [_measured(run) for run in runs]
    stages = [name for run in runs for name in run.stages]
    keys = sorted(dict.fromkeys(key for own in measured for key in own), key=lambda key: stages.index(key[0]))
    scores = []
    for stage, name, data in keys:
        found = [own.get((stage, name, data)) for own in measured]
        bases = [pair[1] for pair in found if pair]
        usual = bases[Counter(map(bases.index, bases)).most_common(1)[0][0]]
        values = [pair and _value(*pair, usual) for pair in found]
        scores.append(ComparedScore(stage=stage, name=name, data=data, values=values))
    return scores


def _value(score: StageScore, basis: Basis, usual: Basis) -> ComparedValue:
    differing = [key for key in {**usual, **basis} if basis.get(key) != usual.get(key)]
    fields = score.model_dump(include={"value", "step", "best_value", "best_step"})
    why_not = f"it differs from the others in {some(differing)}" if differing else None
    return ComparedValue(**fields, comparable=not differing, why_not=why_not)


def _measured(run: ComparedRun) -> dict[tuple[str, str, str], tuple[StageScore, Basis]]:
    """Returns a run's main scores by stage, name and set."""
    found: dict[tuple[str, str, str], tuple[StageScore, Basis]] = {}
    for name, status in run.stages.items():
        stage = run.store.stage(name)
        if (latest := stage.latest()) is None:
            continue
        shown = {(score.name, score.data): score for score in headlines(status.scores)}
        if status.recent_loss is not None:
            loss = StageScore(
                stage=name, name=TRAINING_LOSS, data="", value=status.recent_loss, count=0, step=status.step
            )
            found[name, TRAINING_LOSS, ""] = loss, _training_basis(run.store.start(latest.start) or run.start, name)
        for evaluation in filter(None, (latest_evaluation(stage, latest, kind) for kind in get_args(ScoreKind))):
            then = (run.store.start(evaluation.start) or run.start).config.stage(name)
            for score in evaluation.scores:
                basis: dict[str, Any] = {_EXAMPLES: score.data_basis or score.basis}
                if score.network:
                    basis["evaluation.network"] = score.network.rpartition("/")[2]
                elif score.name in ("validation_loss", "caption_gap"):
                    basis |= _loss_definition(then)
                if (score.name, score.data) in shown:
                    found[name, score.name, score.data] = shown[score.name, score.data], basis
    return found


def _loss_definition(stage: StageConfig) -> dict[str, Any]:
    model = stage.model
    definition: dict[str, Any] = {
        "autoencoder": stage.autoencoder and stage.autoencoder.latents,
        "crop_size": stage.crop_size,
    }
    if model.backbone:
        definition |= {f"diffusion.{key}": getattr(stage.diffusion, key) for key in _LOSS_KEYS}
    definition["the model's loss function"] = stage.loss.target_name if stage.loss else model.loss_identity
    return definition


def _training_basis(start: Start, name: str) -> Basis:
    stage = start.config.stage(name)
    basis = _loss_definition(stage) | stage.model_dump(include={"image_size", "degradations", "curriculum", "dataset"})
    if stage.model.backbone:
        basis |= {f"diffusion.{key}": value for key, value in stage.diffusion.model_dump().items()}
    if not stage.dataset:
        basis["the data"] = [source.path for source in start.config.sources_of(name).training]
    return basis
