"""Tests `submit --via slurm` on a real Slurm of one node."""

import contextlib
import getpass
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.minio import free_port
from tests.ray_cluster import held_worker
from tests.support import base_only, cascade, changed, checksums, train, versions_of, wait_until, write_config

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


@pytest.fixture(scope="module")
def running_slurm():
    if reason := missing_for_slurm():
        (pytest.fail if os.environ.get("CASCADE_REQUIRE_SLURM") else pytest.skip)(reason)
    with Slurm() as started:
        yield started


class Job:
    """A run in a folder whose name needs every kind of quoting."""

    def __init__(self, slurm, config, orders, tmp_path):
        (folder := tmp_path / 'it\'s "my" $HOME `run` 100%j #1').mkdir()
        cluster = {"via": "slurm", "gpus_per_node": 1, "time": "20m", "env": {"NOTE": "a 'b' $c", **orders.environment}}
        cluster["setup"] = ['echo "note: $NOTE"']
        self.config = base_only(config, store=folder / "run", text=None, cluster=cluster, defaults__steps=40)
        self.slurm, self.orders, self.file = slurm, orders, write_config(folder / "cascade.yaml", self.config)

    def command(self, name, *arguments, **options):
        return cascade(name, self.file, *arguments, env=self.slurm.environment, **options)

    def submit(self, *arguments):
        self.id = self.command("submit", *arguments).stdout.split()[3].rstrip(".")

    def log(self):
        return "".join(path.read_text() for path in self.file.parent.glob("*.log"))

    def await_state(self, *states):
        def reached():
            state = self.slurm.field(self.id, "State")
            assert state in (*states, "PENDING", "RUNNING", "COMPLETING"), self.log()
            return state in states

        wait_until(reached, pause=0.5)

    def interrupt(self, step, how):
        """Calls `how` while the job is in that step, and checks that the step was saved."""
        hold, stops = self.orders.hold("base", step), self.log().count("Stopping for")
        if self.slurm.field(self.id, "State") == "PENDING":  # a requeued job would wait for two minutes
            self.slurm.run("scontrol", "update", f"JobId={self.id}", "StartTime=now", check=False)
        worker = held_worker(hold)
        how()
        wait_until(lambda: self.log().count("Stopping for") > stops)
        hold.unlink()
        wait_until(lambda: [v for v in versions_of(self.config["store"], "base") if v.step >= step], seconds=60)
        return worker

    def preempt(self):
        self.slurm.run("sbatch", "--partition=urgent", "--exclusive", "--output=/dev/null", "--wrap=true")


@pytest.fixture
def job(running_slurm, config, orders, tmp_path):
    job = Job(running_slurm, config, orders, tmp_path)
    yield job
    print(job.log())
    running_slurm.cancel_all()


def test_the_time_limit_and_preemption_each_save_and_requeue(job, tmp_path):
    slurm = job.slurm
    job.submit()
    assert "already queued or running" in job.command("submit", expect=2).stderr

    # With five minutes left, Slurm sends the warning that the script asked for.
    worker = job.interrupt(5, lambda: slurm.run("scontrol", "update", f"JobId={job.id}", "TimeLimit=5"))
    assert worker["gpu_ids"] in (["0"], ["1"])
    job.await_state("PENDING")
    slurm.run("scontrol", "update", f"JobId={job.id}", "TimeLimit=20")

    job.interrupt(15, job.preempt)  # SIGTERM to every process, and 30 s
    job.await_state("PENDING")
    slurm.run("scontrol", "update", f"JobId={job.id}", "Partition=graceful")

    job.interrupt(25, job.preempt)  # SIGTERM to the steps alone
    job.await_state("PENDING")
    slurm.run("scontrol", "update", f"JobId={job.id}", "StartTime=now")
    log = job.command("logs", "--follow").stdout
    job.await_state("COMPLETED")
    assert slurm.field(job.id, "RestartCnt") == "3"
    assert (log.count("note: a 'b' $c"), log.count("Done, with base at step 40"), log.count("Warning")) == (4, 1, 0)
    train(changed(job.config, store=tmp_path / "undisturbed"))
    assert checksums(job.config["store"]) == checksums(tmp_path / "undisturbed")


@pytest.mark.essential
def test_a_job_that_slurm_requeues_itself_saves_and_leaves_it_at_that(job):
    job.submit("--set", "cluster.partition=requeued")
    job.interrupt(5, job.preempt)
    job.await_state("PENDING")
    assert (job.slurm.field(job.id, "RestartCnt"), "Requeueing" in job.log()) == ("1", False)


def test_a_stop_a_cancellation_and_a_failure_are_not_requeued(job, launch):
    job.submit()
    stopping = []
    job.interrupt(5, lambda: stopping.append(launch("stop", job.file, env=job.slurm.environment)))
    assert stopping[0].wait(120) == 0
    job.await_state("FAILED")
    assert "ExitCode=75:0" in job.slurm.run("scontrol", "show", "job", job.id)

    job.submit()
    job.interrupt(15, lambda: job.slurm.run("scancel", job.id))
    job.await_state("CANCELLED")

    job.submit("--set", "stages.base.image_size=16")
    job.await_state("FAILED")
    assert "its saved state cannot take the change" in job.log()
    assert "Requeueing" not in job.log()

    job.submit("--set", "cluster.raw.slurm=[--begin=now+1hour]")
    job.command("stop")
    job.await_state("CANCELLED")
