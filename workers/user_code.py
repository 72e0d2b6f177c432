"""Gathers the code that a config names, and loads it wherever a job runs. This needs no torch.

Gathering reads the targets' files, and the nearby files that they import, without running any. Workers import them from
memory, so editing a file does not affect a run that is under way.
"""

import ast
import contextlib
import functools
import importlib
import importlib.abc
import importlib.util
import inspect
import itertools
import pickle
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from schemas.config.code import Code, LiveTarget, Plugin, SourceFile, is_instance
from schemas.config.run import Config
from schemas.errors import UsageError, suggest
from schemas.records.run import digest

_OUR_PACKAGES = ("orchestrator", "workers", "schemas")
_PACKAGE_FILE = "__init__.py"


def code_of(config: Config) -> Code:
    if config.shipped_code:
        return Code.unpacked(config.shipped_code)
    return gather(config.plugins())


def gather(plugins: Mapping[str, Plugin]) -> Code:
    code = Code()
    for key, plugin in plugins.items():
        location, _, name = plugin.target.rpartition(":")
        is_live = isinstance(plugin.target, LiveTarget)
        if is_instance(plugin.target) and not is_live:
            continue  # its class alone would give another object
        files = _SourceCollector(code, key)
        if location.endswith(".py"):
            location = files.add_file(Path(location))
        elif location != "__main__":
            files.add_importable(location)
        if is_live and (location == "__main__" or is_instance(plugin.target)):  # an instance may hold any other
            files.add_modules_beside_main()
        if isinstance(plugin.target, LiveTarget):
            code.live[key] = plugin.target.value
        else:
            code.targets[key] = (location, name)
    return code


def _is_installed(path: Path) -> bool:
    in_stdlib = path.is_relative_to(sysconfig.get_path("stdlib"))
    return in_stdlib or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


class _SourceCollector:
    """Adds the modules that one target needs to a `Code`."""

    def __init__(self, code: Code, key: str) -> None:
        self._code, self._key = code, f"{key}.target"

    def add_file(self, file: Path) -> str:
        """Adds a file, and returns its module name."""
        if not file.is_file():
            raise UsageError(f"{self._key}: there is no file {file}. Relative paths start at the config file.")
        root = next((folder for folder in file.parents if not (folder / _PACKAGE_FILE).is_file()), file.parent)
        name = ".".join((file.parent if file.name == _PACKAGE_FILE else file.with_suffix("")).relative_to(root).parts)
        if root == file.parent and not self._is_name_available(name, file):
            name = f"_target_{digest(str(file))[:12]}"
            self._add(name, file, root)
        else:
            self._add_from(root, name)
        return name

    def _is_name_available(self, name: str, file: Path) -> bool:
        if name in self._code.modules:
            return self._code.modules[name].path == str(file)
        is_imported = name in sys.modules and not _is_shipped(name)
        if not name.isidentifier() or name in sys.stdlib_module_names or is_imported:
            return False
        found = PathFinder.find_spec(name)
        return not (found and found.origin and _is_installed(Path(found.origin)))

    def add_importable(self, name: str) -> None:
        """Adds a module by name, unless it is installed. Installed modules are expected on every node."""
        loaded = getattr(sys.modules.get(name), "__file__", None)
        top = name.partition(".")[0]
        if loaded:
            depth = name.count(".") + (Path(loaded).name == _PACKAGE_FILE)
            roots = list(Path(loaded).absolute().parents)[depth : depth + 1]
        elif spec := importlib.util.find_spec(top) if top not in sys.modules else sys.modules[top].__spec__:
            roots = [Path(path).parent for path in spec.submodule_search_locations or filter(None, [spec.origin])]
        else:
            roots = []
        for root in itertools.filterfalse(_is_installed, roots):
            self._add_from(root, name)

    def add_modules_beside_main(self) -> None:
        """Adds the modules that a script or notebook has imported, since its pickled classes only name them."""
        root = Path(getattr(sys.modules["__main__"], "__file__", "notebook")).absolute().parent
        for name, module in list(sys.modules.items()):
            file = getattr(module, "__dict__", {}).get("__file__")
            if isinstance(file, str) and Path(file).is_relative_to(root) and not _is_installed(Path(file)):
                self._add_from(root, name)

    def _add_from(self, root: Path, name: str) -> None:
        """Adds the module with its packages, if it lies in `root`."""
        parts = name.split(".")
        files = (root.joinpath(*parts, _PACKAGE_FILE), root.joinpath(*parts[:-1], f"{parts[-1]}.py"))
        if parts[0] in _OUR_PACKAGES or not (file := next(filter(Path.is_file, files), None)):
            return
        for length in range(1, len(parts)):
            self._add(".".join(parts[:length]), root.joinpath(*parts[:length], _PACKAGE_FILE), root)
        self._add(name, file, root)

    def _add(self, name: str, file: Path, root: Path) -> None:
        if known := self._code.modules.get(name):
            if known.path != str(file):
                raise UsageError(f"{self._key}: {file} and {known.path} are both the module `{name}`. Rename one.")
            return
        try:
            text = importlib.util.decode_source(file.read_bytes()) if file.exists() else ""
            tree = ast.parse(text, file)
        except (OSError, SyntaxError, ValueError) as error:
            raise UsageError(f"{self._key}: cannot read {file}: {error}. Correct the file.") from None
        self._code.modules[name] = SourceFile(path=str(file), text=text)
        if str(root) not in self._code.folders:
            self._code.folders.append(str(root))
        for imported in _imports(tree, name if file.name == _PACKAGE_FILE else name.rpartition(".")[0]):
            self._add_from(root, imported)


def _imports(tree: ast.AST, package: str) -> Iterator[str]:
    """Yields every imported name that may be a module."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= len(package.split(".") if package else ()):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from [base, *(f"{base}.{alias.name}" for alias in node.names if alias.name != "*")]


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports modules from memory. Each keeps its `__file__`, so it finds its data wherever that folder is mounted."""

    def __init__(self) -> None:
        self.modules: Mapping[str, SourceFile] = {}
        self.folders: list[str] = []

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.modules:
            return None
        file = self.modules[name].path
        inside = [str(Path(file).parent)] if Path(file).name == _PACKAGE_FILE else None
        return importlib.util.spec_from_file_location(name, file, loader=self, submodule_search_locations=inside)

    def exec_module(self, module: ModuleType) -> None:
        source = self.modules[module.__name__]
        exec(compile(source.text, source.path, "exec", dont_inherit=True), vars(module))

    def get_source(self, name: str) -> str | None:
        """Returns the source, for tracebacks on a node that lacks the file."""
        return self.modules[name].text if name in self.modules else None


_importer = _Importer()
_install_lock = threading.RLock()


def _is_shipped(name: str) -> bool:
    return getattr(sys.modules.get(name), "__dict__", {}).get("__loader__") is _importer


def _install(code: Code) -> None:
    """Makes the code importable, replacing another run's modules or older copies of the same files."""
    if _importer not in sys.meta_path:
        sys.meta_path.insert(0, _importer)
    if _importer.modules != code.modules:
        for name in list(filter(_is_shipped, _importer.modules)):
            del sys.modules[name]
        sys.path[:] = [folder for folder in sys.path if folder not in _importer.folders]
        _importer.modules = code.modules
        _importer.folders = [folder for folder in code.folders if folder not in sys.path]
        sys.path.extend(_importer.folders)


def untrusted_code_error(key: str, plugin: Plugin) -> UsageError:
    if is_instance(plugin.target):
        return UsageError(
            f"{key}: the run was given a {plugin.target_name} object in Python, which its store does not hold. "
            "Pass `orchestrator.load` or `orchestrator.train` the config with that object."
        )
    return UsageError(
        f"{key}: the run names the code {plugin.target}, which only runs if you trust it. "
        "Open the run by its config file, or add --trust-code if you trust its author."
    )


def create(code: Code, key: str, plugin: Plugin, options: Mapping[str, Any] | None = None) -> Any:
    """Calls the target under this config key, unless it is an instance. `options` override those of the plugin."""
    arguments = plugin.options | dict(options or {})
    target = resolve(code, key, plugin)
    if is_instance(plugin.target):
        if arguments:
            raise UsageError(f"{key}.validation: an instance takes no options. Give a dataset for each set.")
        return target
    with _as_usage_error(code, key, plugin):
        _check_arguments(target, arguments, key)
        return target(**arguments)


def resolve(code: Code, key: str, plugin: Plugin) -> Any:
    """Returns the target under this config key as it is."""
    if key not in code.live and key not in code.targets:
        raise untrusted_code_error(key, plugin)
    with _as_usage_error(code, key, plugin), _install_lock:
        _install(code)
        return _target(code, key)


@contextlib.contextmanager
def _as_usage_error(code: Code, key: str, plugin: Plugin) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        paths = {module.path for module in code.modules.values()}
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in paths]
        where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        remedy = "Install it wherever the stage runs" if isinstance(error, ModuleNotFoundError) else "Correct that"
        raise UsageError(
            f"{key}: {plugin.target} raised {type(error).__name__}{where}: {str(error).rstrip('.')}. "
            f"{remedy}; `cascade train --debug` shows the traceback."
        ) from error


def _target(code: Code, key: str) -> Any:
    if key in code.live:
        if isinstance(pickled := code.live[key], bytes):  # from this command's own driver
            value = pickle.loads(pickled)
            code.live |= {other: value for other, item in code.live.items() if item is pickled}
        return code.live[key]
    location, name = code.targets[key]
    module = importlib.import_module(location)
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        defined = [known for known, value in vars(module).items() if getattr(value, "__module__", None) == location]
        remedy = suggest(name, defined) if defined else "Define it there."
        raise UsageError(f"{key}.target: {getattr(module, '__file__', location)} has no `{name}`. {remedy}") from None


def _check_arguments(target: Callable[..., Any], arguments: Mapping[str, Any], key: str) -> None:
    try:
        signature = inspect.signature(target)
    except ValueError:
        return
    try:
        signature.bind(**arguments)
    except TypeError as error:
        takes = ", ".join(signature.parameters) or "no options"
        what = (
            ""
            if isinstance(target, type)
            else " A function is called once, to create the stage, dataset or `Callback`."
        )
        raise UsageError(f"{key}.options: {error}. Its target takes {takes}.{what}") from None
