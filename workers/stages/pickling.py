"""Lets two kinds of torch's objects be copied and pickled, which users' modules hold and torch itself refuses."""

import copyreg
import pkgutil
from typing import Any

import torch
from torch.nn.attention import SDPBackend


def register_reducers() -> None:
    """Each is pickled by its name, as a function of Python is."""
    copyreg.pickle(torch.jit.ScriptFunction, _script_function)  # such as the noise schedules of an `Imagen`
    copyreg.pickle(SDPBackend, _attention_backend)


def _script_function(function: Any) -> tuple[Any, ...]:
    module, _, name = function.qualified_name.removeprefix("__torch__.").rpartition(".")
    return pkgutil.resolve_name, (f"{module or '__main__'}:{name}",)


def _attention_backend(backend: Any) -> tuple[Any, ...]:
    return pkgutil.resolve_name, (f"torch.nn.attention:SDPBackend.{backend.name}",)
