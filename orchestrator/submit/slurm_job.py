"""Runs a Slurm batch job: starts Ray over the allocation, trains, and requeues the job if it was cut short.

Its arguments are those of `cascade train`. The job has srun start this module again on every machine, with `--node`,
the head's address, and the batch job's host and process id.
"""

import contextlib
import ipaddress
import os
import re
import select
import signal
import socket
import subprocess
import sys
import time
from typing import Literal

import psutil
import tenacity

from orchestrator.backends.ray.embedded import LOOPBACK_ENVIRONMENT, PRIVATE_ENVIRONMENT, EmbeddedRay, JoinedNode
from orchestrator.console.text import counted
from orchestrator.submit import output_of
from orchestrator.submit.progress import work_saved
from orchestrator.submit.slurm import JOB_ENDS
from schemas.errors import CascadeError, RunError, Stopped, UsageError

_POLL_SECONDS = 0.1
_JOIN_SECONDS = 900
_NODE_POLL_SECONDS = 1
_MAX_NODE_RESTARTS = 5
_REQUEUE_SECONDS = 600
_READY = "Ray node ready"

# An `expiring` job has used most of its time. Slurm is ending an `evicted` job, and a user a `cancelled` one.
JobState = Literal["running", "expiring", "evicted", "cancelled", "requeued"]


def _say(text: str) -> None:
    print(f"{time.strftime('%Y-%m-%d %H:%M:%S')}  {text}", flush=True)


def _may_pass(error: BaseException) -> bool:
    """Tells a controller that does not answer from one that refuses, as on a cluster that allows no requeueing."""
    return isinstance(error, RunError | ValueError) and not re.search("disabled|denied|Invalid job id", str(error))


class _Job:
    def __init__(self) -> None:
        self.id = os.environ["SLURM_JOB_ID"]
        self.restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        self.signals: set[int] = set()
        self._requeued = False
        self._saw_termination = False
        # USR1 warns of the time limit, and USR2 is `cascade stop`. TERM is pre-emption, the limit itself, or scancel.
        for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM):
            signal.signal(number, lambda received, _: self.signals.add(received))

    def state(self) -> JobState:
        try:
            return self._state_in_the_queue()
        except (CascadeError, ValueError):  # a busy controller times out
            if signal.SIGTERM in self.signals:
                raise
            return "running"  # Slurm signals a job that it ends

    def _state_in_the_queue(self) -> JobState:
        fields = "--Format=State:30,Reason:200,RestartCnt:30,PreemptTime:30,StartTime:30,EndTime:30"
        os.environ["SLURM_TIME_FORMAT"] = "%s"
        line = output_of("squeue", "--noheader", f"--jobs={self.id}", fields)
        slurm_state, *reason = line.split()[:-4]
        restarts, preempted, began, ends = (int(text) if text.isdigit() else 0 for text in line.split()[-4:])
        if restarts > self.restarts:
            return "requeued"
        if preempted >= began > 0:
            return "running" if slurm_state == "RUNNING" else "evicted"
        if slurm_state == "RUNNING":
            return "expiring" if ends and time.time() > (began + ends) / 2 else "running"
        return "evicted" if reason == ["TimeLimit"] else "cancelled"

    def requeue(self, *states: JobState) -> None:
        """Requeues the job if it is in one of these states. Slurm itself would even requeue a cancelled job."""
        if self._requeued or signal.SIGUSR2 in self.signals:
            return

        def attempt() -> None:
            # It is asked each time, since a request that timed out may have been carried out.
            if self.state() in states:
                _say(f"Requeueing job {self.id}.")
                output_of("scontrol", "requeue", self.id)
                self._requeued = True

        try:
            tenacity.Retrying(
                retry=tenacity.retry_if_exception(_may_pass),
                wait=tenacity.wait_exponential(max=15),
                stop=tenacity.stop_after_delay(_REQUEUE_SECONDS),
                before_sleep=lambda state: _say(f"{state.outcome and state.outcome.exception()}. Asking again."),
                reraise=True,
            )(attempt)
        except (CascadeError, ValueError) as error:
            _say(f"Could not requeue the job ({error}). Unless Slurm does so itself, submit it again.")

    def requeue_if_evicted(self) -> None:
        """Requeues as soon as an eviction begins, since Slurm may kill this process before the run has saved."""
        if signal.SIGTERM in self.signals and not self._saw_termination:
            self._saw_termination = True
            self.requeue("evicted")


def _own_address() -> str:
    with contextlib.suppress(OSError):
        if not ipaddress.ip_address(ip := socket.gethostbyname(socket.gethostname())).is_loopback:
            return ip
    # Debian gives a machine's own name a loopback address. The route to another node tells the real one.
    last = output_of("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]).split()[-1]
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((last, 9))  # sends nothing
        return str(probe.getsockname()[0])


def _start_nodes(job: _Job, nodes: int, address: str, environment: dict[str, str]) -> None:
    size = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1"]
    if cpus := os.environ.get("SLURM_CPUS_PER_TASK"):
        size.append(f"--cpus-per-task={cpus}")
    node = [sys.executable, "-P", "-m", "orchestrator.submit.slurm_job", "--node", address, socket.gethostname()]
    command = ["srun", *size, "--export=ALL", "--kill-on-bad-exit=1", *node, str(os.getpid())]
    deadline = time.monotonic() + _JOIN_SECONDS
    heard = b""
    with subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as srun:
        try:
            while srun.stdout and (ready := heard.count(_READY.encode())) < nodes and not job.signals:
                if srun.poll() is not None or time.monotonic() > deadline:
                    remedy = f"Check that they can reach {address}."
                    raise RunError(f"Ray started on only {ready} of {nodes} nodes. {remedy}")
                if select.select([srun.stdout], [], [], _POLL_SECONDS)[0]:
                    heard += os.read(srun.stdout.fileno(), 4096)
        finally:
            if srun.poll() is None:
                _detach_tasks(srun.pid)


def _detach_tasks(srun: int) -> None:
    """Kills srun, which would kill its tasks on Slurm's SIGTERM. Without srun, they run until the head ends."""
    with contextlib.suppress(psutil.NoSuchProcess):
        # srun's child goes first, since it would end the tasks on seeing srun die.
        for process in [*psutil.Process(srun).children(), psutil.Process(srun)]:
            process.kill()


def _train(job: _Job, arguments: list[str]) -> int:
    nodes = int(os.environ["SLURM_JOB_NUM_NODES"])
    _say(f"Slurm job {job.id}, start {job.restarts + 1}: starting Ray on {counted(nodes, 'node')}.")
    environment = os.environ | (PRIVATE_ENVIRONMENT if nodes > 1 else LOOPBACK_ENVIRONMENT) | {"PYTHONUNBUFFERED": "1"}
    with contextlib.closing(EmbeddedRay(cpus=0, gpus=0, ip=_own_address() if nodes > 1 else None)) as head:
        address = head.address()
        _start_nodes(job, nodes, address, environment)
        if job.signals:
            return Stopped.exit_status
        command = [sys.executable, "-P", "-m", "orchestrator", "train", *arguments, f"--address={address}"]
        with subprocess.Popen(command, env=environment) as driver:
            told = False
            while driver.poll() is None:
                if job.signals and not told:
                    told = True
                    driver.terminate()
                job.requeue_if_evicted()
                time.sleep(_POLL_SECONDS)
    # A driver that is still starting has no handler of its own yet, and nothing to save.
    return Stopped.exit_status if job.signals and abs(driver.returncode) == signal.SIGTERM else driver.returncode


def main() -> None:
    job = _Job()
    arguments = sys.argv[1:]
    before = work_saved(arguments) if job.restarts else None  # a first start may only download
    try:
        status = _train(job, arguments)
        was_warned = status == Stopped.exit_status and signal.SIGUSR1 in job.signals
        if was_warned and before is not None and job.state() == "expiring" and work_saved(arguments) == before:
            raise RunError("The time ran out before a step was saved, and would again. Raise `cluster.time`.")
    except (CascadeError, OSError) as error:
        _say(f"Error: {error}")
        status = RunError.exit_status
    # A failure during an eviction was probably caused by it.
    if status == Stopped.exit_status or (signal.SIGTERM in job.signals and status not in (0, UsageError.exit_status)):
        job.requeue("running", "expiring", "evicted")
    _say(f"{JOB_ENDS} {status}.")
    sys.exit(status)


def _head_has_ended(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host, int(port)), timeout=10).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False


def _run_node(address: str, batch_host: str, batch_pid: int) -> None:
    """Runs a Ray node on this machine for as long as the head at `address` lives."""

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
    for restarts in range(_MAX_NODE_RESTARTS + 1):
        with contextlib.closing(JoinedNode(address, options, {})) as node:
            node.wait_until_joined()
            if restarts == 0:  # later on, nobody is listening
                print(_READY, flush=True)
            while not node.has_ended() and not _head_has_ended(address):
                time.sleep(_NODE_POLL_SECONDS)
        if _head_has_ended(address):
            return


if __name__ == "__main__":
    if sys.argv[1] == "--node":
        _run_node(sys.argv[2], sys.argv[3], int(sys.argv[4]))
    else:
        main()
