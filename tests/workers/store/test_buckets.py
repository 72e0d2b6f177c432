"""Tests the store on each kind of bucket, through a proxy that counts and loses requests."""

import itertools
import os
import re

import pytest

from orchestrator import UsageError
from schemas.config.stage import KeepConfig
from schemas.errors import StoreError
from tests.proxy import Proxy
from tests.support import base_only, checksums, train
from tests.workers.store.support import publish, publish_many
from workers.io import cloud, transfers
from workers.io.open import open_files
from workers.store import RunStore
from workers.store.retention import prune

PART = 5 * 2**20  # the least that S3 takes


@pytest.fixture
def proxy(bucket, monkeypatch):
    with Proxy(bucket.server.port) as proxy:
        proxy.options = bucket.server.options_at(proxy.endpoint)
        yield proxy


@pytest.fixture
def small_parts(monkeypatch):
    for module, name in ((transfers, "PART_BYTES"), (cloud, "PART_BYTES"), (cloud, "_GCS_PART_BYTES")):
        monkeypatch.setattr(module, name, PART)


@pytest.fixture
def no_retries_of_the_libraries(bucket, monkeypatch):
    """Every fault then reaches our own retries."""
    if bucket.url.startswith("s3"):
        monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    elif bucket.url.startswith("gs"):
        monkeypatch.setattr("gcsfs.retry.is_retriable", lambda _: False)
    else:
        monkeypatch.setattr("azure.storage.blob._shared.policies.StorageRetryPolicy.increment", lambda *_, **__: False)


@pytest.mark.filterwarnings("ignore:The bucket has")
def test_a_run_trains_and_its_deleted_checkpoints_are_gone_for_gc_and_rollback(bucket, config, trained):
    run = train(base_only(config, store=bucket.url, storage_options=bucket.options, defaults__steps_per_job=4))
    assert checksums(bucket.url, bucket.options)["base"] == checksums(trained["store"])["base"]
    stage = RunStore.at(bucket.url, bucket.options).stage("base")
    kept = [blobs.number for blobs in stage.with_blobs()]
    best = stage.latest().best.version.number
    assert kept == sorted({best, 3, 4, 5})
    assert run.gc().versions == {"base": []}
    with pytest.raises(UsageError, match="has no weights for checkpoint") as refusal:
        run.rollback(version=min({1, 2} - {best}))
    assert re.findall(r"checkpoint (\d) \(step", str(refusal.value)) == list(map(str, kept))
    assert run.rollback(version=3)[0].step == 12
    assert run.verify().ok


@pytest.mark.parametrize("keep", [KeepConfig(every=5), KeepConfig(last="all")], ids=["milestones", "all"])
def test_a_commit_makes_no_more_requests_later_in_a_run(bucket, proxy, keep):
    requests, counts, version = [], [], None
    proxy.answer = lambda data: requests.extend(re.findall(rb"^(?:GET|PUT|POST|HEAD|DELETE) /", data))
    for number in range(1, 21):
        stage = RunStore.at(bucket.url, proxy.options).stage("base")  # nothing is remembered, as after a restart
        version = publish(stage, version, round=number)
        prune(stage, version, keep)
        counts.append(len(requests))
    assert counts[19] - counts[14] == counts[9] - counts[4] > 20


def test_a_killed_writers_upload_is_deleted_by_the_next_commit(bucket):
    stage = RunStore.at(bucket.url, bucket.options).stage("base")
    first, second = publish_many(stage, 2)
    prune(stage, second, KeepConfig(last="all"))
    stage.upload(second.id.model_copy(update={"number": 3, "nonce": "dead"}), "weights", lambda: [b"half"])
    third = publish(stage, second)
    prune(stage, third, KeepConfig(last="all"))
    assert stage.with_blobs() == [first.id, second.id, third.id]


@pytest.mark.usefixtures("small_parts", "no_retries_of_the_libraries")
@pytest.mark.filterwarnings("ignore:.*did not answer")
def test_a_transfer_that_could_never_be_made_in_one_go_arrives_whole(bucket, proxy, tmp_path):
    files, data, requests = open_files(bucket.url, proxy.options, 30), os.urandom(4 * PART + 1), itertools.count(1)
    proxy.drops_reply = lambda request: re.match(rb"(GET|PUT|POST) /", request) and next(requests) % 4 == 0
    _, digest = files.put("blob", lambda: [data])
    dropped = proxy.dropped
    local, fetched = files.fetch("blob", tmp_path)
    assert (fetched, local.stat().st_size) == (digest, len(data))
    assert proxy.dropped > dropped > 0


@pytest.mark.usefixtures("small_parts", "no_retries_of_the_libraries")
@pytest.mark.filterwarnings("ignore:.*did not answer")
def test_an_upload_that_an_outage_ends_leaves_no_file(bucket, proxy):
    files, requests = open_files(bucket.url, proxy.options, 0.3), itertools.count(1)
    proxy.drops_request = lambda request: re.match(rb"(PUT|POST) /", request) and next(requests) > 2
    with pytest.raises(StoreError, match="did not answer"):
        files.put("blob", lambda: [bytes(4 * PART)])
    assert open_files(bucket.url, bucket.options, 1).read("blob") is None


def test_a_missing_bucket_is_named_at_once(bucket, monkeypatch):
    monkeypatch.setattr("tenacity.nap.time", None)
    url = f"{bucket.url.partition('://')[0]}://absent/run"
    with pytest.raises(UsageError, match=f"the bucket of {url} does not exist"):
        RunStore.at(url, bucket.options).create()


def test_a_bucket_that_keeps_deleted_files_is_warned_of(bucket):
    store = RunStore.at(bucket.url, bucket.options)
    store.create()
    expected = {"versioned MinIO": ["versioning"], "GCS": ["soft delete for 7 days"]}.get(bucket.name, [])
    assert [re.match("The bucket has (.*?), so", text)[1] for text in store.warnings()] == expected
    assert store.can_fence() == (bucket.name != "old MinIO")


def test_versions_that_a_rule_expires_are_not_warned_of(minio):
    url = minio.new_store(versioned=True)
    rule = {"Status": "Enabled", "Filter": {"Prefix": "runs/"}, "NoncurrentVersionExpiration": {"NoncurrentDays": 1}}
    minio.fs.call_s3(
        "put_bucket_lifecycle_configuration", Bucket=url.split("/")[2], LifecycleConfiguration={"Rules": [rule]}
    )
    store = RunStore.at(url, minio.options)
    store.create()
    assert store.warnings() == []


def test_azures_soft_delete_is_warned_of(azurite):
    from azure.storage.blob import BlobServiceClient, RetentionPolicy

    store = RunStore.at(azurite.new_store(), azurite.options)
    store.create()
    service = BlobServiceClient.from_connection_string(azurite.options["connection_string"])
    service.set_service_properties(delete_retention_policy=RetentionPolicy(enabled=True, days=3))
    try:
        assert "soft delete for 3 days" in store.warnings()[0]
    finally:
        service.set_service_properties(delete_retention_policy=RetentionPolicy(enabled=False))
