"""A real one-node Slurm on loopback, with two make-believe GPUs and a partition that pre-empts the other."""

import contextlib
import getpass
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.minio import free_port
from tests.support import wait_until

_PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin"])
_CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={controller_port}
SlurmdPort={node_port}
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={folder}/munge.sock
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=30
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs=4 RealMemory=8000 Gres=gpu:2 State=UNKNOWN
PartitionName=main Nodes={host} Default=YES MaxTime=INFINITE State=UP PriorityTier=1
PartitionName=requeued Nodes={host} MaxTime=INFINITE State=UP PriorityTier=1 PreemptMode=REQUEUE
PartitionName=graceful Nodes={host} MaxTime=INFINITE State=UP PriorityTier=1 GraceTime=120
PartitionName=urgent Nodes={host} MaxTime=INFINITE State=UP PriorityTier=2
"""


def missing_for_slurm():
    """Returns why Slurm cannot be started here, or None if it can."""
    if not all(shutil.which(program, path=_PATH) for program in ("slurmctld", "slurmd", "munged")):
        return "needs Debian's slurm-wlm and munge"
    return "needs root, to start Slurm" if os.geteuid() else None


class Slurm(contextlib.ExitStack):
    """A real one-node Slurm on loopback, with two fake GPUs and a partition that pre-empts the others."""

    def __enter__(self):
        self.folder = folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp")))
        folder.chmod(0o755)  # munge insists
        self.environment = {"SLURM_CONF": str(folder / "slurm.conf")}
        settings = {"host": socket.gethostname().partition(".")[0], "user": getpass.getuser(), "folder": folder}
        ports = {"controller_port": free_port(), "node_port": free_port()}
        (folder / "slurm.conf").write_text(_CONFIG.format(**settings, **ports))
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
        for number, device in enumerate(["/dev/null", "/dev/zero"]):
            (folder / f"gpu{number}").symlink_to(device)
        (folder / "key").write_bytes(os.urandom(128))
        (folder / "key").chmod(0o600)

        files = {"socket": "munge.sock", "key-file": "key", "pid-file": "munge.pid", "seed-file": "seed"}
        self._start("munged", "-F", *(f"--{option}={folder / name}" for option, name in files.items()))
        wait_until((folder / "munge.sock").exists, seconds=30)
        self._start("slurmctld", "-D", "-c")
        self._start("slurmd", "-D")
        wait_until(lambda: "idle" in self.run("sinfo", "-h", "-o", "%t", check=False).split(), seconds=60)
        self.callback(self.cancel_all)
        return self

    def _start(self, program, *arguments):
        with (self.folder / f"{program}.log").open("w") as log:
            process = subprocess.Popen(
                [shutil.which(program, path=_PATH), *arguments],
                env=os.environ | self.environment,
                stdout=log,
                stderr=log,
            )
        self.callback(process.wait)
        self.callback(process.kill)

    def run(self, *command, check=True):
        done = subprocess.run(
            list(map(str, command)), env=os.environ | self.environment, capture_output=True, text=True
        )
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    def field(self, job, name):
        return self.run("squeue", "-h", "--states=all", "-j", job, "-O", f"{name}:200")

    def cancel_all(self):
        if jobs := self.run("squeue", "-h", "-o", "%i").split():
            self.run("scancel", *jobs, check=False)
        wait_until(lambda: not self.run("squeue", "-h"), seconds=120)
