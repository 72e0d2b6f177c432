"""What srun starts on each machine of a Slurm job: a Ray node, which lasts as long as the head does.

Its arguments are the head's address, and the host and process id of the batch job.
"""

import contextlib
import os
import signal
import socket
import sys
import time

from orchestrator.backends.ray.embedded import JoinedNode

READY = "Ray node ready"
_POLL_SECONDS = 1
_MAX_RESTARTS = 5


def _head_has_ended(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host, int(port)), timeout=10).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False


def main(address: str, batch_host: str, batch_pid: int) -> None:
    def warn_the_batch_job(*_: object) -> None:
        # With a grace time, pre-emption signals a job's steps and not its batch script.
        if socket.gethostname() == batch_host:
            with contextlib.suppress(ProcessLookupError):
                os.kill(batch_pid, signal.SIGUSR1)

    signal.signal(signal.SIGTERM, warn_the_batch_job)
    for number in (signal.SIGUSR1, signal.SIGUSR2):  # `scancel --full` sends them here too
        signal.signal(number, lambda *_: None)
    cpus = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ["SLURM_CPUS_ON_NODE"]
    options = [f"--num-cpus={cpus}", f"--num-gpus={os.environ.get('SLURM_GPUS_ON_NODE', 0)}"]
    for restarts in range(_MAX_RESTARTS + 1):
        with contextlib.closing(JoinedNode(address, options, {})) as node:
            node.wait_until_joined()
            if restarts == 0:  # later on, nobody is listening
                print(READY, flush=True)
            while not node.has_ended() and not _head_has_ended(address):
                time.sleep(_POLL_SECONDS)
        if _head_has_ended(address):
            return


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
