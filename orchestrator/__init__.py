"""Train cascaded diffusion models: `train(config)` trains a run, and `load(run)` opens one."""

import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, Any


def _refuse_shadowed_packages() -> None:
    for name in ("schemas", "workers"):
        spec = importlib.util.find_spec(name)
        if spec and not (spec.origin and Path(spec.origin).with_name("py.typed").exists()):
            raise ImportError(
                f"{spec.origin or name} hides cascade-trainer's own `{name}` package. Rename it, start Python "
                "with -P, or use the `cascade` command, which is not affected."
            )


_refuse_shadowed_packages()

from orchestrator.api.run import Export, Run, load  # noqa: E402
from schemas import CascadeError, Config, RunError, Stopped, UsageError  # noqa: E402

if TYPE_CHECKING:
    from orchestrator.api.compare import Comparison, compare
    from orchestrator.api.debug import debug
    from orchestrator.api.doctor import doctor
    from orchestrator.api.import_checkpoint import import_checkpoint
    from orchestrator.api.plan import plan
    from orchestrator.api.prepare import prepare
    from orchestrator.api.train import train
    from workers.data.batches import Batch
    from workers.stages.base import Callback, SampleInputs, Stage, StepInfo, Update
    from workers.stages.diffusion import DiffusionStage

__all__ = ["Config", "Export", "Run", "debug", "doctor", "import_checkpoint", "load", "plan", "prepare", "train"]
__all__ += ["Comparison", "compare"]
__all__ += ["CascadeError", "RunError", "Stopped", "UsageError"]
__all__ += ["Batch", "Callback", "DiffusionStage", "SampleInputs", "Stage", "StepInfo", "Update"]  # for custom stages

_IMPORTED_ON_USE = {
    **dict.fromkeys(["Comparison", "compare"], "orchestrator.api.compare"),
    "debug": "orchestrator.api.debug",
    "doctor": "orchestrator.api.doctor",
    "import_checkpoint": "orchestrator.api.import_checkpoint",
    "plan": "orchestrator.api.plan",
    "prepare": "orchestrator.api.prepare",
    "train": "orchestrator.api.train",
    "Batch": "workers.data.batches",
    "DiffusionStage": "workers.stages.diffusion",
    **dict.fromkeys(["Callback", "SampleInputs", "Stage", "StepInfo", "Update"], "workers.stages.base"),
}


def __getattr__(name: str) -> Any:
    """Imports a name on first use, since it needs torch, Arrow or Pillow, which `status` should not wait for."""
    if name not in _IMPORTED_ON_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_IMPORTED_ON_USE[name]), name)
