"""Loads the frozen stages that a stage needs."""

import contextlib
from collections.abc import Callable, Iterator, Mapping

import torch

from schemas.errors import RunError, UsageError
from schemas.jobs import StageSpec
from schemas.log import logger
from schemas.records.run import NeededWeights
from workers.checkpoint.snapshot import Tensors, read_tensors
from workers.stages.base import FrozenStage
from workers.stages.build import BuiltStage
from workers.store import DamagedVersion, RunStore
from workers.store.pins import versions_from
from workers.weights.load import initial_weights


def read_needed(store: RunStore, dependent: StageSpec, name: str, step: int) -> tuple[NeededWeights, Tensors | None]:
    """Reads the weights of `name` at this step. None stands for initial weights, which follow from the seed."""
    stage = store.stage(name)
    raw = dependent.config.needed[name] == "raw"
    versions = versions_from(stage, step)
    if step == 0 and not versions:
        return NeededWeights(version=None, step=0), initial_weights(store, dependent.sibling(name))
    for version in versions:
        with contextlib.suppress(DamagedVersion):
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
