"""Tests S3 servers without conditional writes: a real MinIO, behind a proxy that hides or rejects the condition."""

import contextlib
import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator import RunError, load
from tests.proxy import Proxy
from tests.support import STEP_HOOKS, base_only, checksums, make_start, train, versions_of, wait_until, write_config
from tests.workers.store.support import contents, publish
from workers.store import CommitConflict, RunStore, locks
from workers.store.locks import Locked

CONDITION = re.compile(rb"\r\nIf-None-Match:", re.IGNORECASE)
BODY = b"<Error><Code>NotImplemented</Code><Message>A header you provided implies functionality</Message></Error>"
REJECTION = b"HTTP/1.1 501 Not Implemented\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s" % (len(BODY), BODY)


@pytest.fixture(params=["ignores", "rejects"])
def server(request, minio):
    """Yields a store's URL and options. The requests are unsigned, so that the proxy may change them."""
    url = minio.new_store()
    bucket = url.split("/")[2]
    everything = {"Effect": "Allow", "Principal": "*", "Action": "s3:*"}
    everything["Resource"] = [f"arn:aws:s3:::{bucket}", f"arn:aws:s3:::{bucket}/*"]
    policy = json.dumps({"Version": "2012-10-17", "Statement": [everything]})
    minio.fs.call_s3("put_bucket_policy", Bucket=bucket, Policy=policy)
    with Proxy(minio.port) as proxy:
        if request.param == "ignores":
            proxy.rewrite = lambda data: CONDITION.sub(b"\r\nX-Ignored:", data)
        else:
            proxy.answer = lambda data: CONDITION.search(data) and REJECTION
        yield url, {"anon": True, "endpoint_url": proxy.endpoint}


def test_a_server_that_keeps_the_condition_needs_no_lock(minio):
    run = RunStore.at(minio.new_store(), minio.options)
    run_id = run.create()
    with run.writing(["base"]) as first, run.writing(["base"]) as second:
        assert (first, second, run.run_id()) == (None, None, run_id)


def test_a_second_command_is_refused_and_a_killed_one_is_followed_immediately(
    server, config, trained, tmp_path, launch
):
    url, options = server
    config = base_only(config, store=url, storage_options=options, defaults__steps_per_job=5)
    orders = tmp_path / "orders"
    orders.mkdir()
    (orders / "base.11.0").touch()  # it waits before that step
    env = {"PYTHONPATH": STEP_HOOKS, "STEP_ORDERS": str(orders)}
    first = launch("train", write_config(tmp_path / "cascade.yaml", config), env=env)
    wait_until(lambda: len(versions_of(url, "base", options)) == 2, first)

    for attempt in (lambda: train(config), lambda: load(config).rollback()):
        with pytest.raises(RunError, match=rf"Another command \(process {first.pid} .* no conditional writes"):
            attempt()
    first.kill()
    first.wait()

    assert train(config).verify().ok
    assert checksums(url, options)["base"] == checksums(trained["store"])["base"]


def test_a_record_is_never_overwritten(server):
    stage = RunStore.at(*server).stage("base")
    first = publish(stage, None)
    with pytest.raises(CommitConflict):
        publish(stage, None, "bb")
    assert (stage.latest(), contents(stage, first)) == (first, "aa")


def test_of_commands_that_start_together_one_gets_the_stage_and_each_its_own_start(server, config):
    RunStore.at(*server).create()
    together = threading.Barrier(3, timeout=120)

    def command(_):
        run = RunStore.at(*server)
        together.wait()
        number = run.add_start(make_start(config)).number
        together.wait()
        with contextlib.ExitStack() as stack:
            try:
                writer = stack.enter_context(run.writing(["base"]))
            except Locked:
                writer = None
            together.wait()
        return number, writer

    with ThreadPoolExecutor(3) as pool:
        numbers, writers = zip(*pool.map(command, range(3)), strict=True)
    assert (sorted(numbers), len(list(filter(None, writers)))) == ([1, 2, 3], 1)


def test_a_command_on_another_machine_is_respected_while_its_heartbeat_lasts_and_fenced_off_after(server, monkeypatch):
    run = RunStore.at(*server)
    run.create()
    monkeypatch.setattr(locks, "_HEARTBEAT_SECONDS", 0.1)
    with run.writing(["base"]) as first:
        monkeypatch.setattr(locks.socket, "gethostname", lambda: "elsewhere")
        with pytest.raises(Locked), run.writing(["base"]):
            pass

        monkeypatch.setattr(locks, "_HEARTBEAT_SECONDS", 600)  # as if its machine were suspended
        monkeypatch.setattr(locks, "_STALE_SECONDS", 1)
        time.sleep(1)
        with run.writing(["base"]) as second:
            with pytest.raises(Locked):
                publish(run.stage("base", first), None)
            assert publish(run.stage("base", second), None, "bb") == run.stage("base").latest()
