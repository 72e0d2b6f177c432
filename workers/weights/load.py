"""Reads the weights of a chosen checkpoint, those that a stage starts from, and those of the stages that it needs."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from schemas.config.evaluation import TRAINING_LOSS
from schemas.config.stage import StageConfig
from schemas.errors import RunError, UsageError
from schemas.jobs import StageSpec
from schemas.log import logger
from schemas.records.checkpoints import NeededWeights, Version
from workers.checkpoint.snapshot import Tensors, read_tensors
from workers.runtime.global_rng import HOST
from workers.stages.base import FrozenStage
from workers.stages.build import BuiltStage, WeightsDoNotFit
from workers.store import DamagedCheckpoint, RunStore, StageStore
from workers.store.retention import checkpoints_from_step
from workers.store.scores import deciding_metric
from workers.store.selection import CheckpointChoice, guide_for
from workers.weights.init_from import InitialWeights


def read_weights(stage: StageStore, settings: StageConfig, choice: CheckpointChoice) -> tuple[Version, Tensors]:
    """Returns the chosen checkpoint and its weights, which are averaged with earlier ones if the choice says so."""

    def read(version: Version) -> Tensors:
        return read_tensors(stage, version, choice.blob(version))

    if not (versions := choice.versions(stage, settings)):
        if (loaded := stage.load(read)[1]) is None:
            raise RunError(f"Stage '{stage.name}' has no undamaged checkpoint. Train it again.")
        _warn_if_blown_up(stage, loaded.version)
        return loaded.version, loaded.value
    try:
        weights = read(versions[0])
        for count, version in enumerate(versions[1:], start=2):
            other = read(version).tensors
            means = {name: _lerp(mean, other[name], 1 / count) for name, mean in weights.tensors.items()}
            weights = replace(weights, tensors=means)
    except DamagedCheckpoint as damage:
        raise RunError(f"Cannot read the chosen weights of '{stage.name}': {damage}. Choose others.") from None
    asks_for_best = choice.best == "" and not settings.keep.best
    if asks_for_best and deciding_metric(stage, stage.latest() or versions[0], settings.keep) == TRAINING_LOSS:
        logger.warning(f"'{stage.name}' has no validation scores, so its best checkpoint is chosen by training loss.")
    if choice.version is None:  # an evaluation names its checkpoint, and needs no warning
        _warn_if_blown_up(stage, versions[0])
    return versions[0], weights


def _warn_if_blown_up(stage: StageStore, version: Version) -> None:
    if blow_up := version.blow_up:
        has_healthy = version.trend and version.trend.last_healthy
        remedy = "`--at best` takes its best ones" if has_healthy else "It has no others"
        logger.warning(
            f"These weights of '{stage.name}' are from after its loss blew up, near step {blow_up.step:,}. {remedy}."
        )


def _lerp(mean: Tensor, other: Tensor, weight: float) -> Tensor:
    if not mean.is_floating_point():
        return mean
    dtype = torch.promote_types(mean.dtype, torch.float32)
    return mean.to(dtype).lerp_(other.to(dtype), weight)


def initial_weights(run: RunStore, spec: StageSpec) -> Tensors | None:
    """Returns the weights that the stage's `init_from` names, if it has one."""
    if spec.config.init_from is None:
        return None
    weights = InitialWeights(spec.name, spec.config.init_from, run)
    try:
        tensors = Tensors.load(weights.file) if weights.file else _latest_of(weights)
        if weights.from_if_pipeline:
            from workers.models.unet import without_variance

            tensors = replace(tensors, tensors=without_variance(tensors.tensors))
        # Any tensor may be a mask with infinities, so only NaN is refused. Publishing checks the parameters fully.
        if nonfinite := replace(tensors, buffers=frozenset(tensors.tensors)).first_nonfinite():
            raise WeightsDoNotFit(f"{nonfinite} is not finite.")
        built = BuiltStage(spec, tensors)
        if spec.config.lora:  # it has renamed layers, and added its own
            tensors = Tensors.of(item for item in built.model.state_dict().items() if item[0] not in built.pretrained)
    except (SafetensorError, WeightsDoNotFit) as error:
        raise UsageError(
            f"{weights.key}: cannot start from {weights.location}: {error} Give weights of the same `model`."
        ) from None
    return tensors


def _latest_of(source: InitialWeights) -> Tensors:
    """Reads the EMA of another run or stage, as an export would."""
    stage = source.stage_store
    loaded = stage.load(lambda version: read_tensors(stage, version, version.blob_to_sample(version.files)))[1]
    if loaded is None:
        raise UsageError(f"{source.key}: a worker finds no weights in {source.location}. Every node must see it.")
    return loaded.value


def read_needed(store: RunStore, dependent: StageSpec, name: str, step: int) -> tuple[NeededWeights, Tensors | None]:
    """Reads the weights of `name` at this step. None stands for initial weights, which follow from the seed."""
    stage = store.stage(name)
    raw = dependent.config.needed[name] == "raw"
    versions = checkpoints_from_step(stage, step)
    if step == 0 and not versions:
        return NeededWeights(version=None, step=0), initial_weights(store, dependent.sibling(name))
    for version in versions:
        with contextlib.suppress(DamagedCheckpoint):
            weights = read_tensors(stage, version, version.blob_to_sample(version.files, raw=raw))
            if version.step != step and version.kind != "import":
                logger.warning(
                    f"'{dependent.name}' needs '{name}' at step {step:,}, whose weights are no longer there, "
                    f"and gets those of step {version.step:,}."
                )
            return NeededWeights(version=version.id, step=version.step), weights
    raise RunError(
        f"it needs '{name}' at step {step:,}, but no checkpoint from there on is undamaged. Train '{name}' again."
    )


def load_guide(store: RunStore, spec: StageSpec, step: int) -> Any:
    """Returns the model that autoguides the checkpoint at `step`, in host memory, or None if there is none."""
    stage = store.stage(spec.name)
    if (version := guide_for(stage, step)) is None:
        return None
    _, weights = read_weights(stage, spec.config, CheckpointChoice(version=version))
    return frozen_stage(spec, weights, version.step, HOST).model


def frozen_stage(spec: StageSpec, weights: Tensors | None, step: int, device: torch.device) -> FrozenStage:
    def refuse(other: str) -> FrozenStage:
        raise UsageError(f"'{spec.name}' is frozen here, so it cannot use '{other}'. Call its model directly.")

    built = BuiltStage(spec, weights, device, step=step, needs=LazyNeeds(spec, refuse))
    built.model.eval().requires_grad_(False)
    return built


class LazyNeeds(Mapping[str, FrozenStage]):
    """A stage's `needs`, each loaded on first use, since sampling and validation often use none."""

    def __init__(self, dependent: StageSpec, load: Callable[[str], FrozenStage]) -> None:
        self._names = list(dependent.config.needed)
        self._load = load
        self.loaded: dict[str, FrozenStage] = {}

    def __getitem__(self, name: str) -> FrozenStage:
        if name not in self._names:
            raise KeyError(name)
        if name not in self.loaded:
            self.loaded[name] = self._load(name)
        return self.loaded[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
