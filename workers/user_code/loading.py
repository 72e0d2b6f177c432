"""Imports gathered code from memory, so that editing a file changes no run that is under way."""

import functools
import importlib
import importlib.abc
import importlib.util
import inspect
import pickle
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from schemas.config.code import Code, Plugin, SourceFile
from schemas.errors import UsageError, suggest


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """A module keeps its `__file__`, and so finds the data beside it wherever that folder is mounted."""

    def __init__(self) -> None:
        self.modules: Mapping[str, SourceFile] = {}
        self.folders: list[str] = []

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.modules:
            return None
        file = self.modules[name].path
        inside = [str(Path(file).parent)] if Path(file).name == "__init__.py" else None
        return importlib.util.spec_from_file_location(name, file, loader=self, submodule_search_locations=inside)

    def exec_module(self, module: ModuleType) -> None:
        source = self.modules[module.__name__]
        exec(compile(source.text, source.path, "exec", dont_inherit=True), vars(module))

    def get_source(self, name: str) -> str | None:
        """For tracebacks on a node that lacks the file."""
        return self.modules[name].text if name in self.modules else None


_importer = _Importer()
_switching = threading.RLock()


def is_shipped(name: str) -> bool:
    return getattr(sys.modules.get(name), "__dict__", {}).get("__loader__") is _importer


def _install(code: Code) -> None:
    """In place of another run's, or of the same files before an edit."""
    if _importer not in sys.meta_path:
        sys.meta_path.insert(0, _importer)
    if _importer.modules != code.modules:
        for name in list(filter(is_shipped, _importer.modules)):
            del sys.modules[name]
        sys.path[:] = [folder for folder in sys.path if folder not in _importer.folders]
        _importer.modules, _importer.folders = code.modules, [f for f in code.folders if f not in sys.path]
        sys.path.extend(_importer.folders)


def create(code: Code, key: str, plugin: Plugin, options: Mapping[str, Any] | None = None) -> Any:
    """Calls the target that stands under this config key. `options` replace some of its own."""
    if key not in code.live and key not in code.targets:
        raise UsageError(
            f"{key}: the run names the code {plugin.target}, which is not run without your word. "
            "Open the run by its config file, or add --trust-code (`trust_code=True`) if you trust its author."
        )
    arguments = plugin.options | dict(options or {})
    try:
        with _switching:
            _install(code)
            target = _target(code, key)
        _check_arguments(target, arguments, key)
        return target(**arguments)
    except UsageError:
        raise
    except Exception as error:
        ours = {module.path for module in code.modules.values()}
        lines = [
            f" at {f.filename}:{f.lineno}" for f in traceback.extract_tb(error.__traceback__) if f.filename in ours
        ]
        remedy = "Install it wherever the stage runs" if isinstance(error, ModuleNotFoundError) else "Correct that"
        raise UsageError(
            f"{key}: {plugin.target} raised {type(error).__name__}{''.join(lines[-1:])}: {str(error).rstrip('.')}. "
            f"{remedy}; `cascade train --debug` shows the traceback."
        ) from error


def _target(code: Code, key: str) -> Any:
    if key in code.live:
        if isinstance(code.live[key], bytes):  # from this command's own driver
            code.live[key] = pickle.loads(code.live[key])
        return code.live[key]
    place, name = code.targets[key]
    module = importlib.import_module(place)
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        own = [known for known, value in vars(module).items() if getattr(value, "__module__", None) == place]
        remedy = suggest(name, own) if own else "Define it there."
        raise UsageError(f"{key}.target: {getattr(module, '__file__', place)} has no `{name}`. {remedy}") from None


def _check_arguments(target: Callable[..., Any], arguments: Mapping[str, Any], key: str) -> None:
    try:
        signature = inspect.signature(target)
    except ValueError:
        return
    try:
        signature.bind(**arguments)
    except TypeError as error:
        takes = ", ".join(signature.parameters) or "no options"
        raise UsageError(f"{key}.options: {error}. Its target takes {takes}.") from None
