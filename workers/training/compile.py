"""Compiles a stage's model with `torch.compile`, in a way that keeps resuming exact."""

import contextlib
import functools
import getpass
import os
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from schemas.config.stage import StageConfig
from schemas.log import logger
from workers.distributed.process_group import ProcessGroup
from workers.runtime.failures import compile_error_cause, is_out_of_memory
from workers.stages.base import Stage

# All blocks of a class share one `forward`, which is compiled for each shape in each stage. Past its limit, 8 by
# default, torch runs the rest uncompiled, and which those are would depend on the stage that ran first after a restart.
_MAX_VARIANTS = 1024


def should_compile(config: StageConfig, group: ProcessGroup) -> bool:
    """Resolves the stage's `compile`. Every rank must call it, and `auto` is true only if all of them can compile."""
    if config.compile != "auto":
        return config.compile
    problem = next(filter(None, group.all_gather_object(compile_problem(group.device))), None)
    if problem:
        _note_once(f"{config.name}: trains uncompiled, as torch cannot compile where it runs ({problem}).")
    return problem is None


@functools.cache
def _note_once(text: str) -> None:
    """A stage's model may be built again at each of its turns."""
    logger.warning(text)


@functools.cache
def compile_problem(device: torch.device) -> str | None:
    """Compiles and runs a small forward and backward pass on the device. Returns why that failed, or None."""

    def block(hidden: Tensor) -> Tensor:
        return functional.silu(functional.group_norm(hidden, 2)).sum()

    if device.type == "mps":  # this pass may work where a model's does not
        return "its compiler for MPS is a prototype"
    _choose_cache()
    try:
        torch.compile(block, dynamic=False)(torch.ones(2, 8, 4, 4, device=device, requires_grad=True)).backward()
    except Exception as error:  # a missing tool surfaces as almost any kind of error
        if is_out_of_memory(error):
            raise
        return compile_error_cause(error)
    return None


def compile_model(stage: Stage, model: nn.Module) -> None:
    """Compiles the `forward` of each of the stage's `compiled_modules`, on its first call. Hooks stay outside it."""
    _choose_cache()
    # Left to itself, torch turns dynamic at the second shape, so the kernels would depend on where a job resumed.
    dynamic = not stage.context.config.has_image_batches or stage.context.cascade.data.fit == "buckets"
    for module in stage.compiled_modules(model):
        # The limits are set around each call, as they belong to a thread, and checkpointing calls from autograd's.
        limits = torch._dynamo.config.patch(recompile_limit=_MAX_VARIANTS, accumulated_recompile_limit=_MAX_VARIANTS)
        # `Module.compile` would not reach code that calls `forward` directly.
        module.forward = limits(torch.compile(module.forward, dynamic=dynamic))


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
