"""Process-wide settings that cannot be undone, and so are made only in the command and in Ray's workers."""

import contextlib
import ctypes
import gc
import os
import platform
import signal
import sys
import threading
import time
from collections.abc import Iterator

# mallopt's parameters. A thread's heaps are of 64 MiB, and only a pad as large keeps an empty one.
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX = -1, -2, -4
_KEEP_FREED_MEMORY = {_M_TRIM_THRESHOLD: -1, _M_TOP_PAD: 64 * 2**20, _M_MMAP_MAX: 0}
_MIN_MODULES_TO_FREEZE = 100  # only a large library imports this many
_is_ours = False


def claim_process() -> None:
    global _is_ours
    _is_ours = True


def keep_freed_memory() -> None:
    """glibc gives large tensors back to the kernel, so that every CPU step pays for its pages again."""
    tuned = any(name.startswith("MALLOC_") for name in os.environ) or "malloc" in os.environ.get("GLIBC_TUNABLES", "")
    if _is_ours and not tuned and platform.libc_ver()[0] == "glibc":
        for parameter, value in _KEEP_FREED_MEMORY.items():
            ctypes.CDLL(None).mallopt(parameter, value)


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """For imports. Later collections skip them too, which would each stop training for a fifth of a second."""
    was_enabled = gc.isenabled()
    modules = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        # In a caller's own program, freezing would also keep its objects from ever being collected.
        if _is_ours and len(sys.modules) - modules >= _MIN_MODULES_TO_FREEZE:
            gc.freeze()
        if was_enabled:
            gc.enable()


def init_child_process(parent: int) -> None:
    """Leaves signals to the parent, and ends with it, however that ends."""
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP"):  # a terminal or Slurm sends them to all
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()


def _exit_with_parent(parent: int) -> None:
    import psutil

    with contextlib.suppress(psutil.Error):
        process = psutil.Process(parent)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    os._exit(1)
