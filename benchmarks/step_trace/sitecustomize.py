"""On PYTHONPATH, makes every process log each training step to $STEP_TRACE, so that a kill's cost can be counted."""

import importlib.abc
import importlib.machinery
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

_MODULE = "workers.training.trainer"


class _Tracing(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        step = module.Trainer.step

        def traced(trainer: Any, *arguments: Any, **options: Any) -> Any:
            result = step(trainer, *arguments, **options)
            with Path(os.environ["STEP_TRACE"]).open("a") as trace:
                trace.write(f"{trainer._config.name} {trainer.position.step} {os.getpid()}\n")
            return result

        module.Trainer.step = traced


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == _MODULE else None
        if spec and spec.origin:
            spec.loader = _Tracing(name, spec.origin)
        return spec


sys.meta_path.insert(0, _Finder())
