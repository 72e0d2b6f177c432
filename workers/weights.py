"""Reads the chosen weights of a stage."""

from dataclasses import replace

from schemas.errors import RunError
from schemas.records import Version
from schemas.stage import StageConfig
from workers.store import DamagedVersion, StageStore
from workers.store.choice import WeightChoice
from workers.training.snapshot import Tensors


def read_weights(stage: StageStore, settings: StageConfig, choice: WeightChoice) -> tuple[Version, Tensors]:
    """With the newest version that went into them."""

    def read(version: Version) -> Tensors:
        with stage.blob(version, choice.blob(version)) as path:
            return Tensors.load(path)

    if not (versions := choice.versions(stage, settings)):
        if (loaded := stage.load(read)[1]) is None:
            raise RunError(f"Stage '{stage.name}' has no whole version. Train it again.")
        return loaded.version, loaded.value
    try:
        weights = read(versions[0])
        for count, version in enumerate(versions[1:], start=2):
            other = read(version).tensors
            means = {
                name: mean.lerp_(other[name], 1 / count) if mean.is_floating_point() else mean
                for name, mean in weights.tensors.items()
            }
            weights = replace(weights, tensors=means)
    except DamagedVersion as damage:
        raise RunError(f"Cannot read the chosen weights of '{stage.name}': {damage}. Choose others.") from None
    return versions[0], weights
