"""What every helper process does first."""

import contextlib
import os
import signal
import threading
import time


def serve_only(parent: int) -> None:
    """Leaves signals to the parent, and ends with it, however that ends."""
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP"):  # a terminal or Slurm sends them to all
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()


def _end_with(parent: int) -> None:
    import psutil

    with contextlib.suppress(psutil.Error):
        process = psutil.Process(parent)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    os._exit(1)
