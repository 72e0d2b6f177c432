"""Tests what `submit` would send. The tests in tests/cluster really send it."""

import importlib.util
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import jsonschema
import pytest
import yaml
from typer.testing import CliRunner

import orchestrator
from orchestrator.cli.commands import app
from orchestrator.submit import slurm, slurm_job
from orchestrator.submit.targets import Target, job_name
from schemas.config.loading import load_config
from schemas.errors import RunError, UsageError
from tests.support import REPOSITORY, changed, tiny_config, write_config

pytestmark = pytest.mark.ray

# The `v1` schema of KubeRay's RayJob, which is not part of this repository.
SCHEMA = REPOSITORY.parent / "shared/rayjob-v1.schema.json"
AWKWARD = 'it\'s "a" $(b) `c` 100% \\ é'
CLUSTER = {
    "nodes": 4,
    "gpus_per_node": 8,
    "memory_per_node": "512GB",
    "partition": "gpu",
    "account": 1234,
    "time": "1-12:00:00",
    "image": "me/cascade:1",
    "namespace": "ml",
    "volumes": {"/data": "images"},
    "secrets": ["STORE_KEYS"],
    "env": {"NOTE": AWKWARD, "LEVEL": 3},
    "raw": {
        "slurm": ["--qos=high"],
        "pod": {"imagePullSecrets": [{"name": "registry"}]},
        "head_pod": {"containers": [{"name": "ray", "resources": {"limits": {"memory": "64Gi"}}}]},
        "worker_pod": {"nodeSelector": {"gpu": "h100"}, "tolerations": [{"key": "gpu", "operator": "Exists"}]},
        "ray": {"pip": ["s3fs"]},
    },
}
CONFIG = changed(tiny_config(f"s3://bucket/{AWKWARD}", f"/data/{AWKWARD}", "t5"), device="cuda", cluster=CLUSTER)


@pytest.fixture
def dry_run(tmp_path, monkeypatch):
    monkeypatch.setenv("STORE_KEYS", "hunter2")

    def render(via, *options, config=CONFIG):
        (folder := tmp_path / AWKWARD).mkdir(exist_ok=True)
        file = write_config(folder / "cascade.yaml", config)
        arguments = ["submit", str(file), "--via", via, "--dry-run", *options]
        return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout

    return render


def strict(schema):
    """Returns the schema as Kubernetes applies it, where a field that it does not name is an error."""
    if isinstance(schema, list):
        return [strict(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    closed = {key: strict(value) for key, value in schema.items()}
    names_fields = schema.get("type") == "object" and "properties" in schema
    return {"additionalProperties": False} | closed if names_fields else closed


@pytest.mark.skipif(not SCHEMA.exists(), reason="needs KubeRay's RayJob schema, as JSON, beside the checkout")
def test_the_rayjob_passes_strict_validation(dry_run):
    validator = jsonschema.Draft4Validator(strict(json.loads(SCHEMA.read_text())))
    manifest = yaml.safe_load(dry_run("kuberay"))
    validator.validate(manifest)
    example = load_config(REPOSITORY / "deploy/kuberay.yaml").model_dump(mode="json")
    validator.validate(yaml.safe_load(dry_run("kuberay", config=example)))
    misspelt = dry_run("kuberay", "--set", "cluster.raw.pod={nodeSelecter: {}}")
    assert not validator.is_valid(yaml.safe_load(misspelt))


def test_the_rayjob_carries_the_config_and_is_retried(dry_run):
    manifest = yaml.safe_load(dry_run("kuberay", "--stage", "sr", "--set", "seed=7"))
    cluster = manifest["spec"]["rayClusterSpec"]
    (workers,), head = cluster["workerGroupSpecs"], cluster["headGroupSpec"]["template"]
    (container,) = workers["template"]["spec"]["containers"]
    sent = load_config(json.loads(head["metadata"]["annotations"]["cascade-config"]))
    assert (sent.cascade(), sent.store) == (load_config(CONFIG, {"seed": 7}).cascade(), CONFIG["store"])
    assert (
        manifest["spec"]["entrypoint"]
        == "python -m orchestrator.submit.kuberay_pod train /etc/cascade/cascade.json --stage=sr"
    )
    assert manifest["spec"]["backoffLimit"] > 0
    assert (manifest["metadata"]["namespace"], workers["replicas"]) == ("ml", 4)
    assert container["resources"]["limits"] == {"cpu": "32", "memory": "512Gi", "nvidia.com/gpu": "8"}
    assert container["envFrom"] == [{"secretRef": {"name": "STORE_KEYS"}}]
    assert {"name": "NOTE", "value": AWKWARD.replace("$", "$$")} in container["env"]
    assert workers["template"]["spec"]["nodeSelector"] == {"gpu": "h100"}
    pods = [template["spec"] for template in (head, workers["template"], manifest["spec"]["submitterPodTemplate"])]
    assert all(0 < each["tolerationSeconds"] < 300 for pod in pods for each in pod["tolerations"][-2:])
    assert pods[1]["tolerations"][0] == {"key": "gpu", "operator": "Exists"}
    hidden_gpus = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}
    assert [hidden_gpus in pod["containers"][0]["env"] for pod in pods] == [True, False, True]
    assert [pod["imagePullSecrets"] for pod in pods] == [[{"name": "registry"}]] * 3
    assert [(c["image"], c["resources"]["limits"]) for c in pods[0]["containers"]] == [
        ("me/cascade:1", {"memory": "64Gi"})
    ]


def test_the_batch_script_keeps_text_as_text(dry_run, tmp_path):
    script = dry_run("slurm", "--set", f"data.path={AWKWARD}")
    directives = [shlex.split(line)[1] for line in script.splitlines() if line.startswith("#SBATCH")]
    assert set(directives) >= {"--nodes=4", "--gres=gpu:8", "--time=2160", "--account=1234", "--mem=512G", "--qos=high"}
    assert {"--requeue", "--signal=B:USR1@300", f"--chdir={tmp_path / AWKWARD}"} <= set(directives)
    shown = script.replace("\nexec ", "\nprintf '%s\\n' \"$NOTE\" ")
    note, *_, file, setting = subprocess.check_output(["bash", "-c", shown], text=True).splitlines()
    assert (note, file, setting) == (AWKWARD, str(tmp_path / AWKWARD / "cascade.yaml"), f"--set=data.path={AWKWARD}")


def test_no_secret_is_printed(dry_run):
    config = changed(CONFIG, storage_options={"secret": "hunter2"}, data__storage_options={"hf": {"token": "hunter2"}})
    request = dry_run("ray", config=config)
    assert json.loads(request)["runtime_env"]["pip"] == ["s3fs"]
    assert "hunter2" not in request + dry_run("slurm", config=config) + dry_run("kuberay")
    assert "hunter2" not in dry_run("ray", "--set", "store=sftp://me:hunter2@host/run")
    assert "google_default" in dry_run("kuberay", "--set", "storage_options.token=google_default")


@pytest.mark.parametrize(
    ("via", "setting", "message"),
    [
        ("kuberay", "storage_options.secret=hunter2", "storage_options.secret: holds a secret"),
        ("kuberay", "storage_options.client_kwargs.endpoint_url=http://me:hunter2@host", "holds a secret"),
        ("kuberay", "data.storage_options.hf.token=hunter2", "holds a secret"),
        ("slurm", "data={path: a, storage_options: {token: hunter2}}", "a secret would stand in the batch script"),
        ("kuberay", "data.storage_options.headers.Authorization=hunter2", "headers.Authorization: holds a secret"),
        ("kuberay", "storage_options.client_kwargs.auth=[me, hunter2]", "client_kwargs.auth: holds a secret"),
        ("kuberay", "storage_options.passphrase=hunter2", "passphrase: holds a secret"),
        ("kuberay", "storage_options.never_heard_of=hunter2", "is not known to be harmless"),
        ("kuberay", "cluster.env.HF_TOKEN=hunter2", "cluster.env.HF_TOKEN: holds a secret"),
        ("slurm", "storage_options.passphrase=hunter2", "a secret would stand in the batch script"),
        ("kuberay", "storage_options.secret=987654321", "holds a secret"),
        ("kuberay", "store=az://box/run?sv=1&sig=hunter2", "holds a secret"),
        ("kuberay", "cluster.raw.kuberay={spec: null}", "cluster.raw: leaves the head pod"),
        ("kuberay", "store=runs/birds", "would be on a pod's own disk"),
        ("kuberay", "cluster.image=null", "cluster.image: is missing"),
        ("slurm", "storage_options={secret: hunter2}", "a secret would stand in the batch script"),
        ("slurm", "storage_options.secret=hunter2", "a secret would stand in the batch script"),
        ("slurm", "defaults={devices: 33, batch_size: 64, steps: 1}", "33 were asked for, but `cluster` gives 4 x 8"),
        ("slurm", "cluster.gpus_per_node=0", "cluster.gpus_per_node: is 0, but `device` is cuda"),
        ("ray", "cluster.secrets=[ABSENT]", "the environment variable ABSENT is not set"),
        ("ray", "cluster.address=head:6379", "not the address of a Ray dashboard"),
    ],
)
def test_what_could_not_work_or_would_leak_is_refused(dry_run, via, setting, message):
    with pytest.raises(UsageError) as refusal:
        dry_run(via, "--set", setting)
    assert message in str(refusal.value)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("minutes_used", "saved", "status"), [(55, None, 1), (55, "data", 75), (55, "version", 75), (5, None, 75)]
)
def test_a_slurm_job_whose_whole_time_saves_nothing_is_not_requeued(
    trained, tmp_path, monkeypatch, minutes_used, saved, status
):
    now, calls = time.time(), []
    began = int(now) - 60 * minutes_used

    run = changed(trained, store=shutil.copytree(trained["store"], tmp_path / "run"))

    def stopped_by_the_warning(job, _):
        if saved == "data":
            (tmp_path / "run/data/results/00.json").write_text("{}")
        elif saved == "version":
            orchestrator.load(run).rollback("base")
        job.signals.add(signal.SIGUSR1)
        return 75

    monkeypatch.setattr(os, "environ", os.environ | {"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": "1"})
    monkeypatch.setattr(sys, "argv", ["job", str(write_config(tmp_path / "cascade.yaml", run))])
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(slurm_job, "_train", stopped_by_the_warning)
    monkeypatch.setattr(
        slurm_job, "output_of", lambda *call: calls.append(call) or f"RUNNING None 1 N/A {began} {began + 3600}"
    )
    with pytest.raises(SystemExit) as end:
        slurm_job.main()
    assert (end.value.code, ("scontrol", "requeue", "7") in calls) == (status, status == 75)


@pytest.mark.parametrize(
    ("received", "outage", "requeues"),
    [(signal.SIGUSR1, ["squeue"] * 99, 1), (signal.SIGUSR1, ["scontrol"] * 2, 1), (signal.SIGTERM, ["squeue"] * 2, 0)],
    ids=["squeue is down", "scontrol times out", "a cancelled job"],
)
def test_a_busy_slurm_controller_does_not_change_whether_a_job_is_requeued(monkeypatch, received, outage, requeues):
    outage, done = list(outage), []

    def slurm(program, *arguments):
        if program in outage:
            outage.remove(program)
            raise RunError(f"{program} failed: Socket timed out on send/recv operation")
        done.append(program)
        return f"{'RUNNING' if received == signal.SIGUSR1 else 'COMPLETING'} None 1 N/A 1 2"

    monkeypatch.setattr(os, "environ", os.environ | {"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": "1"})
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(time, "sleep", lambda _: None)
    monkeypatch.setattr(slurm_job, "work_saved", lambda _: None)
    monkeypatch.setattr(slurm_job, "_train", lambda job, _: job.signals.add(received) or 75)
    monkeypatch.setattr(slurm_job, "output_of", slurm)
    with pytest.raises(SystemExit) as end:
        slurm_job.main()
    assert (end.value.code, done.count("scontrol")) == (75, requeues)


def test_following_a_slurm_job_asks_squeue_once_a_minute_and_sees_its_end_soon(tmp_path, monkeypatch):
    now, asked = [0], []
    target = Target(via="slurm", name="job", folder=tmp_path, time_to_save=300)
    (log := tmp_path / "job.log").write_text("training\n")

    def sleep(seconds):
        now[0] += seconds
        if now[0] == 3600:
            log.write_text(f"training\n{slurm.JOB_ENDS} 0.\n")

    def squeue(*_):
        asked.append(now[0])
        if len(asked) == 3:
            raise RunError("squeue failed: Socket timed out on send/recv operation")
        return "7 RUNNING" if now[0] <= 3600 else ""

    monkeypatch.setattr(time, "sleep", sleep)
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(slurm, "output_of", squeue)
    assert ("".join(slurm.Slurm(target).logs(follow=False)), asked) == ("training\n", [])
    assert "".join(slurm.Slurm(target).logs(follow=True)) == log.read_text()
    assert len(asked) < 70
    assert 3600 < now[0] < 3610


def test_a_jobs_name_suits_kubernetes_and_tells_runs_apart():
    assert job_name("s3://a/My Birds/", None)[:-8] == "cascade-my-birds-"
    assert job_name("s3://a/birds", None) != job_name("s3://b/birds", None)
    assert (job_name("/鳥", None).count("-"), len(job_name("run", "x" * 99))) == (1, 47)


@pytest.mark.parametrize("via", ["ray", "kuberay", "slurm"])
def test_the_examples_can_be_submitted(dry_run, via):
    example = yaml.safe_load((REPOSITORY / f"deploy/{via}.yaml").read_text())
    assert example["cluster"]["via"] == via
    assert "cascade-birds-" in dry_run(via, config=example)


def test_the_launchers_example_fits_rays_schema():
    schema = Path(importlib.util.find_spec("ray").origin).with_name("autoscaler") / "ray-schema.json"
    example = yaml.safe_load((REPOSITORY / "deploy/ray-cluster.yaml").read_text())
    assert list(jsonschema.Draft7Validator(json.loads(schema.read_text())).iter_errors(example)) == []
    # Without one, Ray takes an image of Ubuntu 18.04.
    assert all(node["node_config"].get("ImageId") for node in example["available_node_types"].values())


def test_the_image_is_built_on_the_ray_that_it_installs():
    (base,) = re.findall(
        r"^FROM rayproject/ray:([\d.]+)-", (REPOSITORY / "deploy/Dockerfile").read_text(), re.MULTILINE
    )
    assert f"ray=={base}" in (REPOSITORY / "constraints.txt").read_text().split()
