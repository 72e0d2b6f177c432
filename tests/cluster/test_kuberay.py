"""Runs the commands of a RayJob's manifest on a real Ray, as KubeRay's operator and the kubelet would."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from orchestrator.backends.ray.embedded import PRIVATE_ENVIRONMENT
from tests.hosts import require_root, two_hosts
from tests.ray_cluster import RayCluster, held_worker
from tests.support import base_only, cascade, changed, versions_of, wait_until, write_config

WITH_OUR_PYTHON = {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
# These are KubeRay 1.7's own: when it gives up on a silent head, and the statuses of a job that it retries.
STATUS_CHECK_SECONDS = 300
RETRIED = {"FAILED"}


class RayJob:
    def __init__(self, config, folder):
        cluster = {"image": "any", "volumes": {str(folder): "claim"}, "time_to_save": 3600}
        file = write_config(folder / "cascade.yaml", config | {"cluster": cluster})
        self.spec = yaml.safe_load(cascade("submit", file, "--via", "kuberay", "--dry-run").stdout)["spec"]
        head = self.spec["rayClusterSpec"]["headGroupSpec"]["template"]
        (mounted := folder / "cascade.json").write_text(head["metadata"]["annotations"]["cascade-config"])
        self.hook = head["spec"]["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
        self.probe = self.spec["submitterPodTemplate"]["spec"]["containers"][0]["livenessProbe"]
        environment = json.dumps(yaml.safe_load(self.spec["runtimeEnvYAML"]))
        entrypoint = self.spec["entrypoint"].replace("/etc/cascade/cascade.json", str(mounted))
        self.arguments = ["--runtime-env-json", environment, "--", *entrypoint.split()]


def test_only_a_job_that_may_yet_succeed_is_retried(config, orders, tmp_path):
    config = base_only(config, text=None, defaults__steps_per_job=5)

    def outcome(config):
        command = ["ray", "job", "submit", f"--address={cluster.head.dashboard}", *RayJob(config, tmp_path).arguments]
        environment = os.environ | cluster.client | WITH_OUR_PYTHON | {"RAY_ADDRESS": cluster.head.dashboard}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
        return max(cluster.api("/api/jobs/"), key=lambda job: (bool(job["submission_id"]), job["start_time"]))[
            "status"
        ], done.stdout

    with RayCluster(["--num-cpus=1"], orders.environment) as cluster:
        status, log = outcome(changed(config, data__path=tmp_path / "missing"))
        assert (status, "missing does not exist" in log) == ("STOPPED", True)
        bug = orders.give("raise", "base", 8)
        assert outcome(config)[0] in RETRIED  # it has saved step 5
        status, log = outcome(config)
        assert (status, "a bug in the model" in log) == ("STOPPED", True)
        bug.unlink()
        assert outcome(config)[0] == "SUCCEEDED"


class Pod:
    def __init__(self, host, folder, head, environment):
        (home := folder / host.name).mkdir()
        (home / "ray_bootstrap_config.yaml").write_text("{}")  # or a head would ask the clouds' metadata services
        self.host, self.log = host, (folder / f"{host.name}.log").open("w")
        addresses = {"RAY_ADDRESS": f"{head.address}:6379", "RAY_DASHBOARD_ADDRESS": f"{head.address}:8265"}
        self._environment = os.environ | PRIVATE_ENVIRONMENT | WITH_OUR_PYTHON | environment | addresses
        self._environment |= {"HOME": str(home), "RAY_API_SERVER_ADDRESS": f"http://{head.address}:8265"}
        assert self.start("mount", "-t", "tmpfs", "none", self._ray_folder()).wait() == 0

    @staticmethod
    def _ray_folder():
        (folder := Path("/tmp/ray")).mkdir(exist_ok=True)
        return folder

    def start(self, *command):
        return subprocess.Popen([*self.host.prefix, *command], env=self._environment, stdout=self.log, stderr=self.log)

    def start_ray(self, *options):
        return self.start("ray", "start", "--block", "--object-store-memory=134217728", "--num-gpus=0", *options)


@pytest.mark.essential
def test_pods_save_when_evicted_end_once_idle_and_notice_a_lost_head(config, orders, tmp_path):
    require_root("ip", "nsenter")
    config = base_only(config, text=None)
    job, hold = RayJob(config, tmp_path), orders.hold("base", 4)
    with two_hosts(tmp_path) as hosts:
        head, worker = (Pod(host, tmp_path, hosts[0], orders.environment) for host in hosts)
        try:
            ray = head.start_ray("--head", "--num-cpus=0", "--dashboard-host=0.0.0.0")
            wait_until(lambda: worker.start(*job.probe["exec"]["command"]).wait() == 0, ray, pause=1)
            node = worker.start_ray(f"--address={hosts[0].address}:6379", "--num-cpus=1")
            wait_until(lambda: "Ray runtime started" in Path(worker.log.name).read_text(), node)
            submitter = worker.start("ray", "job", "submit", "--submission-id=run", *job.arguments)
            assert held_worker(hold, submitter)["host"] == "second"

            hook = worker.start(*job.hook)
            wait_until(lambda: "drain" in Path(worker.log.name).read_text().partition("Stage 'base'")[2], hook)
            hold.unlink()
            assert hook.wait(120) == 0  # it has an hour
            assert 4 <= versions_of(config["store"], "base")[0].step < 20
            assert node.poll() is None, "`ray start` has ended by itself, so the hook could simply sleep"

            hosts[0].ip("link", "set", "cable", "down")
            assert worker.start(*job.probe["exec"]["command"]).wait(60) != 0
            hosts[0].ip("link", "set", "cable", "up")

            # The pod is replaced, and then the head is evicted.
            hold = orders.hold("base", 12)
            worker.start_ray(f"--address={hosts[0].address}:6379", "--num-cpus=1", "--dashboard-agent-listen-port=0")
            held_worker(hold, submitter)
            hook = head.start(*job.hook)
            wait_until(lambda: "draining of the driver's node" in Path(worker.log.name).read_text(), hook)
            with pytest.raises(subprocess.TimeoutExpired):
                hook.wait(3)
            hold.unlink()
            assert hook.wait(120) == 0
            assert 12 <= versions_of(config["store"], "base")[0].step < 20
            assert submitter.wait(120) == 1  # the job has failed, so it is retried
        finally:
            print(Path(head.log.name).read_text(), Path(worker.log.name).read_text())

    probe = job.probe
    noticed = probe["failureThreshold"] * max(probe["periodSeconds"], probe["timeoutSeconds"])
    grace = job.spec["submitterPodTemplate"]["spec"]["terminationGracePeriodSeconds"]
    assert (job.spec["submitterConfig"]["backoffLimit"] + 1) * (noticed + grace) < STATUS_CHECK_SECONDS / 2
