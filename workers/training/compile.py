"""Compiles a stage's model with `torch.compile`, in a way that keeps resuming exact."""

import contextlib
import getpass
import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from workers.stages.base import Stage

# Dropout splits a UNet's graph, so a block is compiled for each shape. Past its limit, 8 by default, torch runs the
# rest uncompiled, and which those are would depend on the stage that ran first after a restart.
_MAX_VARIANTS = 256


def compile_model(stage: Stage, model: nn.Module) -> None:
    _choose_cache()
    # Left to itself, torch turns dynamic at the second shape, so the kernels would depend on where a job resumed.
    options: dict[str, Any] = {"dynamic": not stage.context.config.has_image_batches, "recompile_limit": _MAX_VARIANTS}
    for module in stage.compiled_modules(model):
        # `Module.compile` would not reach code that calls `forward` directly.
        module.forward = torch.compile(module.forward, **options)


def _choose_cache() -> None:
    """Moves torch's compile cache out of the temporary folder, which a reboot or a new allocation empties.

    The cache is never put in the store, since it holds code.
    """
    with contextlib.suppress(OSError, KeyError, RuntimeError):
        # Importing torch's compiler has already written its default there.
        if Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR", _default())).name == _default():
            folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "cascade", "compiled")
            folder.mkdir(parents=True, exist_ok=True)
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)


def _default() -> str:
    return f"torchinductor_{getpass.getuser()}"
