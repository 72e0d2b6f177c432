"""Classifies a job's exceptions, and turns them into short messages for the user."""

import traceback

import torch

from schemas.errors import CascadeError, Diverged, StoreError, UsageError
from schemas.events import Failure
from schemas.jobs import EvaluateJob, Job, PreviewJob
from schemas.records.run import FailureKind

_KINDS: dict[type, FailureKind] = {StoreError: "store", UsageError: "input", Diverged: "diverged"}


class CollectiveError(Exception):
    """A collective failed, which usually means that another worker has died."""


def machine_fault(error: BaseException) -> str | None:
    """Returns what went wrong if restarting the workers may help, and otherwise None."""
    detail = str(error).strip().partition("\n")[0][:300]
    if isinstance(error, CollectiveError):
        return f"a worker process died, or the others lost contact with it ({detail})"
    from_cuda = isinstance(error, torch.AcceleratorError) or detail.startswith("CUDA error")
    if from_cuda and not is_out_of_memory(error) and "device-side assert" not in detail:
        return f"a GPU failed ({detail})"
    return None


def is_out_of_memory(error: BaseException) -> bool:
    # Only CUDA's allocator has an exception of its own.
    phrases = ("can't allocate memory", "backend out of memory", "bad_alloc", "CUDA error: out of memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(p in str(error) for p in phrases)


def _is_compile_error(error: BaseException) -> bool:
    # The names are compared, as torch keeps these classes private.
    return any(kind.__name__ in ("BackendCompilerFailed", "TritonMissing") for kind in type(error).__mro__)


def describe_failure(error: BaseException, job: Job | None = None) -> Failure:
    if isinstance(error, CascadeError):
        kind = next((kind for error_type, kind in _KINDS.items() if isinstance(error, error_type)), "other")
        return Failure(message=str(error), kind=kind)
    if is_out_of_memory(error) and isinstance(job, PreviewJob):
        return Failure(message="it ran out of memory. Lower `preview.count`, or set `preview: null`.")
    if is_out_of_memory(error) and isinstance(job, EvaluateJob):
        return Failure(message="it ran out of memory. Use a smaller `evaluation.network`, or set `evaluation: null`.")
    if is_out_of_memory(error):
        return Failure(
            message="it ran out of memory. Set `micro_batch_size` to `auto` or lower it, which leaves the batch "
            "as it is, or set `gradient_checkpointing: true`."
        )
    if _is_compile_error(error):
        cause = str(error).strip().partition("\n\n")[0][:500]
        return Failure(
            message=f"torch could not compile its model ({cause}). That takes a C++ compiler on a CPU, and Triton "
            "and a C compiler on a GPU. Install them wherever the stage runs, or set `compile: false`."
        )
    return Failure(message="".join(traceback.format_exception(error)).rstrip())
