"""Reads the weights of a chosen checkpoint, those that a stage starts from, and those of the stages that it needs."""

from dataclasses import replace

import torch
from safetensors import SafetensorError
from torch import Tensor

from schemas.config.stage import StageConfig
from schemas.errors import RunError, UsageError
from schemas.jobs import StageSpec
from schemas.log import logger
from schemas.records.run import Version
from workers.checkpoint.snapshot import Tensors, read_tensors
from workers.stages.build import BuiltStage, WeightsDoNotFit
from workers.store import DamagedVersion, RunStore, StageStore
from workers.store.selection import CheckpointChoice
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
    except DamagedVersion as damage:
        raise RunError(f"Cannot read the chosen weights of '{stage.name}': {damage}. Choose others.") from None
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
        with weights.file() as path:
            tensors = Tensors.load(path)
        if weights.from_pipeline:
            from workers.models.unet import without_variance

            tensors = replace(tensors, tensors=without_variance(tensors.tensors))
        # Any tensor may be a mask with infinities, so only NaN is refused. Publishing checks the parameters fully.
        if nonfinite := replace(tensors, buffers=frozenset(tensors.tensors)).first_nonfinite():
            raise WeightsDoNotFit(f"{nonfinite} is not finite.")
        BuiltStage(spec, tensors)
    except (SafetensorError, WeightsDoNotFit) as error:
        raise UsageError(
            f"{weights.key}: cannot start from {weights.location}: {error} Give weights of the same `model`."
        ) from None
    return tensors
