"""Says why a job failed, as briefly as its cause allows."""

import errno
import traceback

import torch

from schemas.errors import CascadeError


def describe_failure(error: BaseException) -> str:
    if isinstance(error, CascadeError):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        return (
            "it ran out of memory. Lower `micro_batch_size`, which leaves the batch as it is, "
            "or set `gradient_checkpointing: true`."
        )
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error):
        return f"the disk is full ({error}). Earlier versions are intact. Free some space, or lower `keep.last`."
    return "".join(traceback.format_exception(error)).rstrip()
