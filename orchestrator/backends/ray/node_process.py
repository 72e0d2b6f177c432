"""Hosts a Ray node for as long as standard input stays open.

The driver holds the other end of that pipe, so Ray ends however the driver does, even by SIGKILL. The script has its
own session, so signals to the driver's process group miss the workers, which then have time to save. It imports nothing
of this package, which may not be on its path and would slow its start.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

import psutil

_OBJECT_STORE_BYTES = 128 * 2**20  # only jobs and events pass through it
_RAY_COMMAND = Path(__file__).with_name("private_api.py")


def _start_head(options: dict[str, Any], replies: int) -> None:
    import ray

    context = ray.init(
        address="local",
        object_store_memory=_OBJECT_STORE_BYTES,
        # Ray Train frees the devices of a failed group through the dashboard's API.
        include_dashboard=True,
        dashboard_host="127.0.0.1",
        dashboard_port=0,
        log_to_driver=False,
        **options,
    )
    os.write(replies, f"{context.address_info['gcs_address']}\n".encode())


def _ray_start(options: list[str], folder: Path, replies: int) -> None:
    # Any free ports will do, and others may be running Ray on this machine.
    ports = ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
    own = [f"--object-store-memory={_OBJECT_STORE_BYTES}", f"--temp-dir={folder}", *ports]
    command = [sys.executable, "-P", str(_RAY_COMMAND), "start", "--block", *own, *options]
    os.write(replies, f"! {subprocess.run(command, stdin=subprocess.DEVNULL).returncode}\n".encode())


def _end_session(folder: Path) -> None:
    """Kills every other process of its POSIX session, which is exactly what this script started, and exits."""

    def others() -> list[psutil.Process]:
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                ours = process.pid != os.getpid() and os.getsid(process.pid) == os.getpid()
                if ours and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    while processes := others():
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.kill()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def main(folder: Path, task: dict[str, Any]) -> None:
    # Slurm and systemd signal every process of a job. Ray's processes inherit this mask, and live to save.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2])
    replies = os.dup(1)
    os.dup2(2, 1)

    def watch() -> None:
        sys.stdin.read()
        _end_session(folder)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        if "head" in task:
            _start_head(task["head"], replies)
        else:
            _ray_start(task["start"], folder, replies)
    except Exception as error:
        os.write(replies, f"! {error!r}\n".encode())
    watcher.join()


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(sys.argv[2]))
