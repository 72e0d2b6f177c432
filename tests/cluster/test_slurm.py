"""Tests `submit --via slurm` on a real Slurm."""

import shutil
from types import SimpleNamespace

import pytest

from tests.hosts import require_root, two_hosts
from tests.ray_cluster import held_worker
from tests.slurm import Slurm
from tests.support import (
    COMMAND,
    base_only,
    cascade,
    changed,
    checksums,
    difference,
    tensors,
    train,
    versions_of,
    wait_until,
    write_config,
)


@pytest.fixture(scope="module")
def running_slurm():
    require_root("slurmctld", "slurmd", "munged")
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
        if self.slurm.login:
            return SimpleNamespace(stdout=self.slurm.run(COMMAND, name, self.file, *arguments))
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


# Its first call for each purpose times out, as on a busy controller.
BUSY = """\
#!/bin/sh
if [ "$1" != show ] && mkdir "$0.asked" 2> /dev/null; then
    echo "$(basename "$0"): error: Socket timed out on send/recv operation" >&2
    exit 1
fi
exec {program} "$@"
"""


@pytest.mark.essential
def test_a_stage_trains_across_two_nodes_meets_its_time_limit_and_finishes(config, orders, tmp_path):
    require_root("slurmctld", "slurmd", "munged", "ip", "nsenter")
    (busy := tmp_path / "busy").mkdir()
    for name in ("squeue", "scontrol"):
        (busy / name).write_text(BUSY.format(program=shutil.which(name)))
        (busy / name).chmod(0o755)
    with two_hosts(tmp_path) as hosts, Slurm(hosts) as slurm:
        job = Job(slurm, changed(config, defaults__devices=2, defaults__shard_model=True), orders, tmp_path)
        try:
            job.submit("--set=cluster.nodes=2", f"--set=cluster.setup=export PATH={busy}:$PATH")
            job.interrupt(5, lambda: slurm.run("scontrol", "update", f"JobId={job.id}", "TimeLimit=5"))
            job.await_state("PENDING")
            slurm.run("scontrol", "update", f"JobId={job.id}", "TimeLimit=20", "StartTime=now")
            log = job.command("logs", "--follow").stdout
            job.await_state("COMPLETED")
        finally:
            print(job.log())
        assert slurm.field(job.id, "RestartCnt") == "1"
    assert len(list(busy.glob("*.asked"))) == 2
    assert "Done, with base at step 40" in log
    versions = versions_of(job.config["store"], "base")
    assert {version.start for version in versions} == {1, 2}
    assert all({worker.host for worker in version.workers} == {"first", "second"} for version in versions)
    train(changed(job.config, store=tmp_path / "alone"))
    assert difference(tensors(job.config["store"]), tensors(tmp_path / "alone")) < 1e-6
