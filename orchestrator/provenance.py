"""What a start records of its own circumstances."""

import contextlib
import importlib.metadata
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

from schemas.config import Config
from schemas.config_file import ConfigSource
from workers.store.credentials import hidden, secrets_in

_PACKAGES = ("cascade-trainer", "torch", "diffusers", "transformers", "accelerate", "ray", "fsspec", "pillow")
_SECRET = r"[\w.-]*(?:storage_options|key|secret|token(?!s)|password|credential)[\w.-]*"
_GIT_SECONDS = 5


def secrets_of(config: Config) -> list[str]:
    named = [os.environ[name] for name in config.cluster.secrets if os.environ.get(name)]
    return [*named, *secrets_in(config.store, {"store": config.storage_options, "data": config.data.storage_options})]


def command(config: Config) -> list[str]:
    """It may be the user's own script, whose options can hold secrets too."""
    arguments, secrets = [], secrets_of(config)
    for before, argument in zip(["", *sys.argv], sys.argv, strict=False):
        shown = re.sub(rf"(?is)({_SECRET}\s*[=:]).*", r"\1***", hidden(argument, secrets_in(argument, {}) + secrets))
        shown = "***" if re.fullmatch(rf"(?i)-{_SECRET}", before) else shown
        arguments.append(shown.encode(errors="replace").decode())
    return arguments


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # a submitted job is shipped, not installed
            found[package] = importlib.metadata.version(package)
    return found


def git_commit(config: ConfigSource) -> str | None:
    """It ends in `-dirty` if tracked files have changed."""
    folder = Path(config).parent if isinstance(config, str | os.PathLike) else Path()
    describe = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--abbrev=64", "--exclude=*"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        done = subprocess.run(describe, cwd=folder, capture_output=True, text=True, timeout=_GIT_SECONDS, check=True)
        return done.stdout.strip()
    return None
