from types import SimpleNamespace

from schemas.records.checkpoints import StepMetrics
from tests.support import draft_after
from workers.store import RunStore

METRICS = [StepMetrics(step=step, loss=0.5, grad_norm=1, lr=0.1) for step in range(10)]

# Each names the fixture of its server, and the settings of a new bucket there.
BUCKETS = {
    "versioned MinIO": ("minio", {"versioned": True}),
    "old MinIO": ("old_minio", {}),
    "Azurite": ("azurite", {}),
    "GCS": ("gcs", {"softDeletePolicy": {"retentionDurationSeconds": "604800"}}),
}


def new_bucket(request, name):
    fixture, settings = BUCKETS[name]
    server = request.getfixturevalue(fixture)
    return SimpleNamespace(name=name, server=server, url=server.new_store(**settings), options=server.options)


def new_stage(request, tmp_path):
    """Returns a stage's store in the place that `request.param` names: a folder, memory or one of `BUCKETS`."""
    if request.param in BUCKETS:
        bucket = new_bucket(request, request.param)
        return RunStore.at(bucket.url, bucket.options).stage("base")
    return RunStore.at(str(tmp_path) if request.param == "folder" else f"memory:/{tmp_path}").stage("base")


def publish(stage, parent, nonce="aa", **fields):
    return stage.publish(draft_after(parent, nonce, **fields), {"weights": lambda: [nonce.encode()]}, METRICS)


def publish_many(stage, count):
    versions = [None]
    for number in range(1, count + 1):
        versions.append(publish(stage, versions[-1], round=number))
    return versions[1:]


def contents(stage, version):
    with stage.blob(version, "weights") as path:
        return path.read_text()
