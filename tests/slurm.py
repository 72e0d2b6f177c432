"""Starts a real Slurm: one node on loopback, or one on each of several hosts."""

import contextlib
import getpass
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

from tests.hosts import PATH
from tests.minio import free_port
from tests.support import wait_until

_CONFIG = """\
ClusterName=test
SlurmctldHost={host}({address})
SlurmctldPort={controller_port}
SlurmdPort={node_port}
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={folder}/munge.sock
CommunicationParameters={listening}
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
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
NodeName={names} NodeAddr={addresses} CPUs=4 RealMemory=8000 Gres=gpu:2 State=UNKNOWN
PartitionName=main Nodes=ALL Default=YES MaxTime=INFINITE State=UP PriorityTier=1
PartitionName=requeued Nodes=ALL MaxTime=INFINITE State=UP PriorityTier=1 PreemptMode=REQUEUE
PartitionName=graceful Nodes=ALL MaxTime=INFINITE State=UP PriorityTier=1 GraceTime=120
PartitionName=urgent Nodes=ALL MaxTime=INFINITE State=UP PriorityTier=2
"""


class Slurm(contextlib.ExitStack):
    """Each node has two fake GPUs, and one partition pre-empts the others. The first host is also the login node."""

    def __init__(self, hosts=()):
        super().__init__()
        self._is_on_loopback = not hosts
        here = SimpleNamespace(name=socket.gethostname().partition(".")[0], address="127.0.0.1", prefix=[])
        self._hosts = list(hosts) or [here]
        self.login = self._hosts[0].prefix

    def __enter__(self):
        self.folder = folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp")))
        folder.chmod(0o755)  # munge insists
        self.environment = {"SLURM_CONF": str(folder / "slurm.conf")}
        settings = {
            "host": self._hosts[0].name,
            "address": self._hosts[0].address,
            "names": ",".join(host.name for host in self._hosts),
            "addresses": ",".join(host.address for host in self._hosts),
            "listening": "NoCtldInAddrAny,NoInAddrAny" if self._is_on_loopback else "NoAddrCache",
            "user": getpass.getuser(),
            "folder": folder,
        }
        ports = {"controller_port": free_port(), "node_port": free_port()}
        (folder / "slurm.conf").write_text(_CONFIG.format(**settings, **ports))
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
        for number, device in enumerate(["/dev/null", "/dev/zero"]):
            (folder / f"gpu{number}").symlink_to(device)
        (folder / "key").write_bytes(os.urandom(128))
        (folder / "key").chmod(0o600)

        files = {"socket": "munge.sock", "key-file": "key", "pid-file": "munge.pid", "seed-file": "seed"}
        self._start([], "munged", "-F", *(f"--{option}={folder / name}" for option, name in files.items()))
        wait_until((folder / "munge.sock").exists, seconds=30)
        self._start(self.login, "slurmctld", "-D", "-c")
        for host in self._hosts:
            self._start(host.prefix, "slurmd", "-D")
        wait_until(lambda: set(self.run("sinfo", "-h", "-o", "%t", check=False).split()) == {"idle"}, seconds=60)
        self.callback(self.cancel_all)
        return self

    def _start(self, prefix, program, *arguments):
        with (self.folder / f"{program}.log").open("a") as log:
            process = subprocess.Popen(
                [*prefix, shutil.which(program, path=PATH), *arguments],
                env=os.environ | self.environment,
                stdout=log,
                stderr=log,
            )
        self.callback(process.wait)
        self.callback(process.kill)

    def run(self, *command, check=True):
        done = subprocess.run(
            [*self.login, *map(str, command)], env=os.environ | self.environment, capture_output=True, text=True
        )
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    def field(self, job, name):
        return self.run("squeue", "-h", "--states=all", "-j", job, "-O", f"{name}:200")

    def cancel_all(self):
        if jobs := self.run("squeue", "-h", "-o", "%i").split():
            self.run("scancel", *jobs, check=False)
        wait_until(lambda: not self.run("squeue", "-h"), seconds=120)
