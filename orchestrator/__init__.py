"""Train cascaded diffusion models: `train(config)` trains a run, and `load(run)` opens one."""

import importlib.util
from pathlib import Path


def _refuse_shadowed_packages() -> None:
    for name in ("schemas", "workers"):
        spec = importlib.util.find_spec(name)
        if spec and not (spec.origin and Path(spec.origin).with_name("py.typed").exists()):
            raise ImportError(
                f"{spec.origin or name} hides cascade-trainer's own `{name}` package. Rename it, start Python "
                "with -P, or use the `cascade` command, which is not affected."
            )


_refuse_shadowed_packages()

from orchestrator.run import Run, load  # noqa: E402
from orchestrator.training import train  # noqa: E402
from schemas import CascadeError, Config, RunError, Stopped, UsageError  # noqa: E402

__all__ = ["CascadeError", "Config", "Run", "RunError", "Stopped", "UsageError", "load", "train"]
