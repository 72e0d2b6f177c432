"""Loads the frozen stages that another one needs."""

import contextlib
from collections.abc import Callable, Iterator, Mapping

import torch

from schemas.errors import RunError, UsageError
from schemas.log import logger
from schemas.records.run import Needed, Start
from workers.checkpoint.snapshot import Tensors
from workers.stages.base import FrozenStage
from workers.stages.create import make_stage
from workers.stages.model import build_model
from workers.store import DamagedVersion, RunStore
from workers.store.pins import versions_from
from workers.store.selection import CheckpointChoice
from workers.weights.load import initial_weights


def read_needed(store: RunStore, start: Start, dependent: str, name: str, step: int) -> tuple[Needed, Tensors | None]:
    """Without any tensors, the stage's first weights follow from the seed."""
    stage, choice = store.stage(name), CheckpointChoice(raw=start.config.stage(dependent).needed[name] == "raw")
    versions = versions_from(stage, step)
    if step == 0 and not versions:
        return Needed(version=None, step=0), initial_weights(store, start, name)
    for version in versions:
        with contextlib.suppress(DamagedVersion), stage.blob(version, choice.blob(version)) as path:
            weights = Tensors.load(path)
            if version.step != step and version.kind != "import":
                logger.warning(
                    f"'{dependent}' needs '{name}' at step {step:,}, whose weights are no longer there, "
                    f"and gets those of step {version.step:,}."
                )
            return Needed(version=version.id, step=version.step), weights
    raise RunError(
        f"it needs '{name}' at step {step:,}, which has no whole version from there on. Train '{name}' again."
    )


def frozen(start: Start, name: str, weights: Tensors | None, step: int, device: torch.device) -> FrozenStage:
    stage = make_stage(start, name)

    def refuse(other: str) -> FrozenStage:
        raise UsageError(f"'{name}' is frozen here, and so lacks its own need '{other}'. Call its model directly.")

    stage.context.step, stage.context.needs = step, NeededOnUse(start, name, refuse)
    return FrozenStage(stage, build_model(stage, weights, device).eval().requires_grad_(False), step)


class NeededOnUse(Mapping[str, FrozenStage]):
    """For sampling and validation, which often use none of them."""

    def __init__(self, start: Start, dependent: str, load: Callable[[str], FrozenStage]) -> None:
        self._names, self._load = list(start.config.stage(dependent).needed), load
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
