"""Process-wide settings that cannot be undone, and so are made only in the command and in Ray's workers."""

import ctypes
import os
import platform

# mallopt's parameters. A thread's heaps are of 64 MiB, and only a pad as large keeps an empty one.
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX = -1, -2, -4
_KEEP_FREED_MEMORY = {_M_TRIM_THRESHOLD: -1, _M_TOP_PAD: 64 * 2**20, _M_MMAP_MAX: 0}
_is_ours = False


def claim_process() -> None:
    global _is_ours
    _is_ours = True


def process_is_ours() -> bool:
    return _is_ours


def keep_freed_memory() -> None:
    """glibc gives large tensors back to the kernel, so that every CPU step pays for its pages again."""
    tuned = any(name.startswith("MALLOC_") for name in os.environ) or "malloc" in os.environ.get("GLIBC_TUNABLES", "")
    if _is_ours and not tuned and platform.libc_ver()[0] == "glibc":
        for parameter, value in _KEEP_FREED_MEMORY.items():
            ctypes.CDLL(None).mallopt(parameter, value)
