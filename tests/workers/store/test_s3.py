"""Tests the store on a real MinIO, through a proxy that loses requests and replies."""

import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator import RunError, UsageError, load
from schemas.errors import StoreError
from schemas.log import log_to
from tests.minio import SECRET
from tests.proxy import Proxy
from tests.support import base_only, changed, checksums, draft_after, train, versions_of
from tests.workers.store.support import contents, publish
from workers.io.open import open_files
from workers.io.retry import Retrier
from workers.io.transfers import upload_part_bytes
from workers.store import CommitConflict, RunStore


@pytest.fixture
def proxy(minio, monkeypatch):
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    with Proxy(minio.port) as proxy:
        # Without the libraries' own retries, every fault reaches ours.
        once = {"retries": {"total_max_attempts": 1}}
        proxy.options = minio.options | {"endpoint_url": proxy.endpoint, "config_kwargs": once}
        yield proxy


def is_commit(request):
    return request.startswith(b"PUT") and b"/versions/" in request.partition(b"\r\n")[0]


def test_a_large_blob_goes_in_small_parts_and_never_in_too_many(minio, tmp_path):
    url, data = minio.new_store(), os.urandom(20 * 2**20)
    files = open_files(url, minio.options, 1)
    _, digest = files.put("blob", lambda: [data])
    assert minio.fs.info(f"{url}/blob")["ETag"].strip('"').endswith("-3")
    assert files.fetch("blob", tmp_path)[1] == digest
    assert all(upload_part_bytes(size) * 10_000 >= size for size in (10**11 + 1, 10**12))


def test_every_race_has_one_winner(minio):
    url, parent = minio.new_store(), None

    def race(nonce):
        try:
            return publish(RunStore.at(url, minio.options).stage("base"), parent, nonce)
        except CommitConflict:
            return None

    stage = RunStore.at(url, minio.options).stage("base")
    with ThreadPoolExecutor(4) as pool:
        for _ in range(10):
            (parent,) = filter(None, pool.map(race, ["aa", "bb", "cc", "dd"]))
            assert (stage.latest(), contents(stage, parent)) == (parent, parent.nonce)
    assert len(stage.with_blobs()) == 10


def test_a_file_that_needs_several_parts_comes_back_whole(minio):
    stage, data = RunStore.at(minio.new_store(), minio.options).stage("base"), os.urandom(2**20) * 110
    version = stage.publish(draft_after(None, "aa"), {"weights": lambda: [data]})
    with stage.blob(version, "weights") as path:
        assert path.read_bytes() == data


def test_a_commit_whose_reply_is_lost_counts_once(minio, proxy):
    stage = RunStore.at(minio.new_store(), proxy.options).stage("base")
    proxy.drops_reply = is_commit
    version = publish(stage, None)
    assert proxy.dropped >= 1
    assert (stage.numbers(), stage.latest(), contents(stage, version)) == ([1], version, "aa")


def test_a_run_trains_through_a_flaky_network_to_the_same_weights_and_stores_no_secret(
    minio, proxy, config, trained, capsys
):
    requests = itertools.count(1)
    proxy.drops_request = lambda data: data[:3] in (b"PUT", b"GET", b"HEA", b"DEL") and next(requests) % 40 < 4
    url = minio.new_store()
    run = train(changed(config, store=url, storage_options=proxy.options, defaults__steps_per_job=5))
    assert proxy.dropped > 10
    assert checksums(url, minio.options) == checksums(trained["store"])
    assert run.verify().ok
    assert len(RunStore.at(url, minio.options).stage("sr").with_blobs()) == 3
    assert not any(SECRET.encode() in minio.fs.cat_file(path) for path in minio.fs.find(url))
    assert "Retrying" in capsys.readouterr().err


def test_a_lasting_outage_stops_the_run_with_earlier_checkpoints_intact(minio, proxy, config, trained):
    url, commits = minio.new_store(), []

    def down_from_the_second_commit(request):
        if is_commit(request):
            commits.append(request)
        return len(commits) > 1

    proxy.drops_request = down_from_the_second_commit
    config = base_only(config, store=url, defaults__steps_per_job=5)
    with pytest.raises(
        RunError, match=r"saved at step 5: The store .* did not answer .*Earlier checkpoints are intact"
    ):
        train(changed(config, storage_options=proxy.options, retry_for=1))
    assert load(url, storage_options=minio.options).verify().ok
    train(changed(config, storage_options=minio.options))
    assert [version.step for version in versions_of(url, "base", minio.options)] == [20, 15, 10, 5]
    assert checksums(url, minio.options)["base"] == checksums(trained["store"])["base"]


def test_a_failed_read_is_not_damage(minio, proxy):
    stage = RunStore.at(minio.new_store(), proxy.options, retry_for=0.2).stage("base")
    publish(stage, publish(stage, None))
    proxy.drops_request = lambda request: b"/blobs/00000002" in request
    with pytest.raises(StoreError, match="did not answer"):
        stage.load(stage.check)


def test_wrong_keys_and_a_missing_bucket_are_explained(minio, config):
    with pytest.raises(RunError, match=r"refused access .*credentials"):
        train(changed(config, store=minio.new_store(), storage_options=minio.options | {"secret": "wrong-secret"}))
    with pytest.raises(UsageError, match=r"the bucket of s3://absent/run does not exist"):
        train(changed(config, store="s3://absent/run", storage_options=minio.options))
    assert not minio.fs.exists("absent")


def test_retries_back_off_and_never_show_a_secret(monkeypatch):
    pauses, said = [], []
    monkeypatch.setattr(time, "sleep", pauses.append)

    def fail():
        raise ConnectionError("with hunter22") if len(pauses) < 4 else PermissionError("for hunter22")

    with log_to(lambda record: said.append(record.getMessage())), pytest.raises(StoreError) as caught:
        Retrier("s3://b/run", 60, ["hunter22"])(fail)
    assert pauses == [0.1, 0.2, 0.4, 0.8]
    assert ["***" in text and "hunter22" not in text for text in (*said, str(caught.value))] == [True, True]
