"""Reads the checkpoints of imagen-pytorch's `ImagenTrainer` and of denoising-diffusion-pytorch's `Trainer`."""

import re
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from schemas.errors import UsageError
from schemas.jobs import StageSpec
from schemas.records.checkpoints import Position
from workers.checkpoint.snapshot import Snapshot, Tensors
from workers.stages.build import BuiltStage, WeightsDoNotFit

_IMAGEN, _DENOISING = "imagen-pytorch", "denoising-diffusion-pytorch"
_ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class SavedModel:
    """The training state of one model in another trainer's checkpoint."""

    step: int
    weights: dict[str, Tensor]
    ema: dict[str, Tensor]
    optimizer: Mapping[str, Any] | None
    scaler: dict[str, float | int] | None


class ForeignCheckpoint:
    """Another trainer's checkpoint file, which is loaded without running any code in it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.is_file():
            raise UsageError(f"There is no file {path}. Give a checkpoint on this machine.")
        try:
            self._contents = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except Exception as error:  # torch's errors for a damaged file have no common base class
            blocked = re.search(r"GLOBAL ([\w.]+)", str(error))
            what = f"holds an object that would run code ({blocked[1]})" if blocked else "is damaged, or no torch file"
            remedy = "Give a file that the trainer's `save` has written, with nothing added"
            raise UsageError(f"{path} {what}. {remedy}.") from None
        keys = self._contents.keys() if isinstance(self._contents, dict) else set()
        steps, step, model = (self._contents[key] if key in keys else None for key in ("steps", "step", "model"))
        counts = (isinstance(steps, Tensor) and steps.ndim == 1) if "steps" in keys else isinstance(step, int)
        if not (counts and isinstance(model, Mapping)):
            raise UsageError(f"{path} is not a checkpoint of {_IMAGEN} or {_DENOISING}. Give one that `save` wrote.")
        self.library = _IMAGEN if "steps" in keys else _DENOISING

    @property
    def models(self) -> int:
        return len(self._contents["steps"]) if self.library == _IMAGEN else 1

    def saved(self, index: int) -> SavedModel:
        contents = self._contents
        if self.library == _IMAGEN:
            step, weights = contents["steps"][index], _subtree(contents["model"], f"unets.{index}.")
            ema = _subtree(contents.get("ema"), f"{index}.ema_model.")
            optimizer, scaler = contents.get(f"optim{index}"), contents.get(f"scaler{index}")
        else:
            step, weights = contents["step"], dict(contents["model"])
            ema = _subtree(contents.get("ema"), "ema_model.")
            optimizer, scaler = contents.get("opt"), contents.get("scaler")
        return SavedModel(int(step), weights, ema, optimizer, scaler or None)


def _subtree(state: Mapping[str, Tensor] | None, prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): value for name, value in (state or {}).items() if name.startswith(prefix)}


def to_training_state(saved: SavedModel, spec: StageSpec) -> tuple[Position, Snapshot]:
    """Converts the saved state to a stage's. Raises `UsageError` unless its tensors match the model's exactly."""
    name, config = spec.name, spec.config
    snapshot = Snapshot()
    blobs = {"weights": saved.weights}
    if saved.ema and config.ema:
        blobs["ema"] = saved.ema
    try:
        for blob, tensors in blobs.items():
            model = BuiltStage(spec, Tensors(tensors)).model
            snapshot[blob] = Tensors.copy_of(model.state_dict(keep_vars=True))
        snapshot["optimizer"] = Tensors.copy_of(_named_moments(saved.optimizer, model) if saved.optimizer else {})
    except WeightsDoNotFit as error:
        raise UsageError(f"stages.{name}.model: {error} Give it the arguments that it was trained with.") from None
    if saved.optimizer and config.optimizer.kind != "adamw":
        raise UsageError(f"stages.{name}.optimizer.kind: the checkpoint has Adam's state. Set it to adamw.")
    for blob, tensors_of_blob in snapshot.items():
        if nonfinite := tensors_of_blob.first_nonfinite():
            raise UsageError(f"The checkpoint has diverged: {nonfinite} ({blob}) is not finite. Import an earlier one.")
    ema_updates = max(saved.step // config.ema.every, 1) if config.ema and "ema" in snapshot else 0
    cursor = saved.step * config.batch_size
    return Position(step=saved.step, cursor=cursor, ema_updates=ema_updates, scaler=saved.scaler), snapshot


def _named_moments(optimizer: Mapping[str, Any], model: nn.Module) -> dict[str, Tensor]:
    """Returns Adam's state by parameter name. Both trainers number the parameters in the order of the module."""
    parameters = list(model.named_parameters())
    groups = optimizer["param_groups"]
    if len(groups) != 1 or len(groups[0]["params"]) != len(parameters):
        raise WeightsDoNotFit(f"The checkpoint's optimizer is not one group of the model's {len(parameters)} tensors.")
    moments: dict[str, Tensor] = {}
    for number, (name, parameter) in zip(groups[0]["params"], parameters, strict=True):
        if state := optimizer["state"].get(number):  # one that never had a gradient has none
            if state.keys() != set(_ADAM_STATE) or state["exp_avg"].shape != parameter.shape:
                raise WeightsDoNotFit(f"The checkpoint's optimizer state for {name} is not plain Adam's for its shape.")
            moments |= {f"main/{name}/{key}": torch.as_tensor(state[key], dtype=torch.float32) for key in _ADAM_STATE}
    return moments
