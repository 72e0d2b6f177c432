"""Imports another library, and calls its constructors with a config's arguments."""

import importlib
import inspect
import traceback
from collections.abc import Mapping
from typing import Any

from schemas.config.models import AdapterModel
from schemas.errors import UsageError, suggest


def import_library(package: str) -> Any:
    try:
        return importlib.import_module(package.replace("-", "_"))
    except (ImportError, RuntimeError) as error:  # a torchvision for another torch raises the second
        raise UsageError(
            f"model.kind: cannot import {package} ({str(error).splitlines()[0]}). "
            f"Run `pip install {package}` wherever the stage runs."
        ) from None


def accepted_arguments(kind: type) -> set[str]:
    """Returns the names of a class's arguments, with those that it passes on to its base classes."""
    names = set[str]()
    for base in kind.__mro__[:-1]:
        parameters = list(inspect.signature(base.__init__).parameters.values())[1:]  # type: ignore[misc]
        names |= {p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        if all(p.kind != p.VAR_KEYWORD for p in parameters):
            break
    return names


def check_arguments(library: Any, model: AdapterModel, key: str) -> None:
    """Refuses an argument that the library's classes do not take. `key` is the model's key in the config."""
    for section, name, given in (("unet", model.unet_class, model.unet), ("options", model.variant, model.options)):
        known = accepted_arguments(getattr(library, name))
        if unknown := min(given.keys() - known, default=None):
            remedy = suggest(unknown, sorted(known))
            raise UsageError(f"{key}.{section}.{unknown}: {name} has no such argument. {remedy}")


def construct(kind: type, key: str, given: Mapping[str, Any], *first: Any, **defaults: Any) -> Any:
    """Calls the class with the arguments `given` under the config's `key`, and the `defaults` that it accepts."""
    known = accepted_arguments(kind)
    # The libraries tell one value from a value for each level by its being a tuple.
    arguments = {name: tuple(value) if isinstance(value, list) else value for name, value in given.items()}
    try:
        return kind(*first, **{name: value for name, value in defaults.items() if name in known} | arguments)
    except (AssertionError, TypeError, ValueError, NotImplementedError) as error:
        cause = str(error).strip() or f"it failed `{traceback.extract_tb(error.__traceback__)[-1].line}`"
        raise UsageError(f"{key}: {kind.__name__} refuses its arguments: {cause}. Correct them.") from error
