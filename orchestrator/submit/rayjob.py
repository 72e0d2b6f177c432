"""Writes a run as the manifest of a RayJob. `kuberay_pod.py` has the commands that its pods run."""

import functools
import importlib.metadata
import json
import math
import shlex
from pathlib import PurePosixPath
from typing import Any

import yaml

from orchestrator.submit.targets import Submission
from schemas.errors import UsageError
from schemas.urls import secrets_in_urls
from workers.io.credentials import credentials_among, first_secret_key

CONTAINER = "ray"
_CONFIG_FILE = PurePosixPath("/etc/cascade/cascade.json")
_CONFIG_ANNOTATION = "cascade-config"
_MAX_ANNOTATION_BYTES = 255_000
_MAX_RESTARTS = 20
_POD_SCRIPT = ["python", "-m", "orchestrator.submit.kuberay_pod"]
_LOST_NODE_SECONDS = 60  # Kubernetes would wait 300 s before it evicts a lost node's pods
_KEEP_ON_ITS_NODE = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}
# The image asks for all GPUs, which a pod that has requested none would then get.
_NO_GPUS = {"NVIDIA_VISIBLE_DEVICES": "void"}
_ASK_THE_HEAD = (
    "import os, urllib.request as r; head = os.environ['RAY_DASHBOARD_ADDRESS']; "
    "r.build_opener(r.ProxyHandler({})).open(f'http://{head}/api/gcs_healthz', timeout=8)"
)

Manifest = dict[str, Any]


def rayjob(submission: Submission, name: str) -> Manifest:
    cluster = submission.config.cluster
    _check(submission)
    manifest: Manifest = {
        "apiVersion": "ray.io/v1",
        "kind": "RayJob",
        "metadata": {"name": name} | ({"namespace": cluster.namespace} if cluster.namespace else {}),
        "spec": {
            "entrypoint": shlex.join([*_POD_SCRIPT, "train", str(_CONFIG_FILE), *submission.stage_options()]),
            "runtimeEnvYAML": yaml.safe_dump({"env_vars": submission.stop_variables()}),
            # Each retry gets a new cluster, and resumes from the store.
            "backoffLimit": _MAX_RESTARTS,
            "submitterConfig": {"backoffLimit": 0},  # a second pod would only wait for the same lost head
            "submitterPodTemplate": _submitter(submission),
            "shutdownAfterJobFinishes": True,
            "rayClusterSpec": {
                "rayVersion": importlib.metadata.version("ray"),
                "authOptions": {"mode": "token"},
                "headGroupSpec": _head(submission),
                "workerGroupSpecs": [_workers(submission)],
            },
        },
    }
    patched: Manifest = _merged(manifest, cluster.raw.kuberay)
    _check_store_lasts(submission.config.store, patched)
    return patched


def _merged(ours: Any, theirs: Any) -> Any:
    """Merges much as `kubectl patch` does: lists of named items by name, while any other list is replaced."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours | {key: _merged(ours.get(key), value) for key, value in theirs.items()}
    if isinstance(ours, list) and isinstance(theirs, list) and all(map(_name_of, ours + theirs)):
        by_name = _merged({_name_of(item): item for item in ours}, {_name_of(item): item for item in theirs})
        return list(by_name.values())
    return theirs


def _name_of(item: Any) -> str:
    if not isinstance(item, dict):
        return ""
    return str(item.get("mountPath") or item.get("name") or item.get("groupName") or "")


def _check(submission: Submission) -> None:
    config = submission.config
    if config.cluster.image is None:
        remedy = "Name an image that has this package; deploy/Dockerfile builds one."
        raise UsageError(f"cluster.image: is missing. {remedy}")
    options = {"storage_options": config.storage_options, "data.storage_options": config.data.storage_options}
    keys = [first_secret_key(options), *(f"cluster.env.{name}" for name in credentials_among(config.cluster.env))]
    if key := "store" if secrets_in_urls(config.store) else next(filter(None, keys), None):
        raise UsageError(
            f"{key}: holds a secret, or is not known to be harmless, and anyone who can read the RayJob would see it. "
            "Put it in a Kubernetes secret, as AWS_SECRET_ACCESS_KEY or FSSPEC_<PROTOCOL>_<OPTION>, and name that in "
            "`cluster.secrets`."
        )
    if len(json.dumps(submission.portable_config())) > _MAX_ANNOTATION_BYTES:
        raise UsageError(
            "The config and the code of its targets exceed the 256 kB that Kubernetes allows an annotation. "
            "Install the code in `cluster.image`, and name it as package.module:Class."
        )
    if not config.cluster.raw.kuberay:  # a raw patch may add groups of workers
        submission.check_stages_fit()


def _check_store_lasts(store: str, manifest: Manifest) -> None:
    try:
        container = manifest["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["containers"][0]
        mounts = [PurePosixPath(mount["mountPath"]) for mount in container["volumeMounts"]]
    except (LookupError, TypeError):
        raise UsageError(
            "cluster.raw: leaves the head pod without its container, or with a mount that has no `mountPath`. "
            "Give only what is to be added or changed."
        ) from None
    if "://" not in store and not any(PurePosixPath(store).is_relative_to(mount) for mount in mounts):
        remedy = "Use an object store, or a path under one of `cluster.volumes`."
        raise UsageError(f"store: {store} would be on a pod's own disk, and vanish with it. {remedy}")


def _submitter(submission: Submission) -> Manifest:
    """Returns the pod that submits the job and follows its log. It also notices when the head is lost.

    KubeRay gives up on a job whose head has not answered for 300 s, and does not retry it. It does retry a job whose
    submitter has failed, so a probe fails that after two minutes.
    """
    cluster = submission.config.cluster
    probe = {"periodSeconds": 10, "timeoutSeconds": 10, "failureThreshold": 12}
    container = {
        "name": CONTAINER,
        "image": cluster.image,
        "resources": {"requests": {"cpu": "500m", "memory": "1Gi"}, "limits": {"cpu": "1", "memory": "1Gi"}},
        "env": [{"name": name, "value": value} for name, value in _NO_GPUS.items()],
        "livenessProbe": {"exec": {"command": ["python", "-c", _ASK_THE_HEAD]}, **probe},
    }
    heads = {"labelSelector": {"matchLabels": {"ray.io/node-type": "head"}}, "topologyKey": "kubernetes.io/hostname"}
    apart = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": heads}]}
    pod = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 5,
        "affinity": {"podAntiAffinity": apart},
        "containers": [container],
    }
    return {"metadata": {"annotations": dict(_KEEP_ON_ITS_NODE)}, "spec": _patched(pod, cluster.raw.pod)}


def _patched(pod: Manifest, *patches: Manifest) -> Manifest:
    """Merges in the user's additions, and has the pod evicted soon if its node is lost."""
    pod = functools.reduce(_merged, patches, pod)
    given = pod.get("tolerations") or []
    lost = ({"key": f"node.kubernetes.io/{taint}", "operator": "Exists"} for taint in ("unreachable", "not-ready"))
    ours = [each | {"effect": "NoExecute", "tolerationSeconds": _LOST_NODE_SECONDS} for each in lost]
    keys = [each.get("key") for each in given if isinstance(each, dict)]
    return pod | {"tolerations": [*given, *(each for each in ours if each["key"] not in keys)]}


def _head(submission: Submission) -> Manifest:
    pod = _pod(submission, {"requests": {"cpu": "2", "memory": "8Gi"}, "limits": {"memory": "8Gi"}})
    # The config is an annotation, which the pod mounts as a file, so the RayJob is the only object to create.
    source = {"path": _CONFIG_FILE.name, "fieldRef": {"fieldPath": f"metadata.annotations['{_CONFIG_ANNOTATION}']"}}
    pod["volumes"].append({"name": "config", "downwardAPI": {"items": [source]}})
    pod["containers"][0]["volumeMounts"].append({"name": "config", "mountPath": str(_CONFIG_FILE.parent)})
    raw = submission.config.cluster.raw
    annotations = {
        **_KEEP_ON_ITS_NODE,
        _CONFIG_ANNOTATION: json.dumps(submission.portable_config()),
    }
    return {
        "rayStartParams": {"num-cpus": "0", "num-gpus": "0"},
        "template": {"metadata": {"annotations": annotations}, "spec": _patched(pod, raw.pod, raw.head_pod)},
    }


def _workers(submission: Submission) -> Manifest:
    cluster = submission.config.cluster
    gpus = submission.config.gpus_per_node
    memory = f"{cluster.memory_per_node or f'{max(32 * gpus, 8)}G'}i"
    amounts = {"cpu": str(submission.config.cpus_per_node), "memory": memory}
    if gpus:
        amounts["nvidia.com/gpu"] = str(gpus)
    pod = _pod(submission, {"requests": amounts, "limits": dict(amounts)})
    return {
        "groupName": "workers",
        "replicas": cluster.nodes,
        "minReplicas": cluster.nodes,
        "maxReplicas": cluster.nodes,
        "rayStartParams": {},
        "template": {"spec": _patched(pod, cluster.raw.pod, cluster.raw.worker_pod)},
    }


def _pod(submission: Submission, resources: Manifest) -> Manifest:
    cluster = submission.config.cluster
    seconds = math.ceil(cluster.time_to_save)
    no_gpus = {} if "nvidia.com/gpu" in resources["limits"] else _NO_GPUS
    claims = {claim: f"volume-{number}" for number, claim in enumerate(dict.fromkeys(cluster.volumes.values()))}
    container = {
        "name": CONTAINER,
        "image": cluster.image,
        "resources": resources,
        # Kubernetes would expand $(NAME).
        "env": [{"name": key, "value": value.replace("$", "$$")} for key, value in (no_gpus | cluster.env).items()],
        "envFrom": [{"secretRef": {"name": secret}} for secret in cluster.secrets],
        "volumeMounts": [{"name": claims[claim], "mountPath": path} for path, claim in cluster.volumes.items()],
        "lifecycle": {"preStop": {"exec": {"command": [*_POD_SCRIPT, "drain", str(seconds)]}}},
    }
    volumes = [{"name": volume, "persistentVolumeClaim": {"claimName": claim}} for claim, volume in claims.items()]
    return {"terminationGracePeriodSeconds": seconds, "containers": [container], "volumes": volumes}
