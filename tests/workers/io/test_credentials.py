"""Tests that a refusal is named at once, and that new credentials are picked up."""

import base64
import errno
import json
import os
import time

import botocore.session
import pytest

from schemas.errors import StoreError, UsageError
from schemas.log import log_to
from tests.minio import KEY, SECRET
from tests.proxy import Proxy
from tests.support import train
from tests.workers.data.support import read
from workers.io.open import open_files
from workers.store import RunStore

EXPIRED = b"<Error><Code>ExpiredToken</Code><Message>The provided token has expired.</Message></Error>"


@pytest.fixture
def never_waits(monkeypatch):
    monkeypatch.setattr("tenacity.nap.time", None)


@pytest.fixture
def keys_file(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_") and "METADATA" not in name]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    return tmp_path / "credentials"


@pytest.fixture
def sts(minio, keys_file):
    """Real temporary keys. MinIO's last at least 15 minutes, so a proxy refuses the expired ones as AWS does."""
    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET, "region_name": "us-east-1"}
    client = botocore.session.Session().create_client("sts", endpoint_url=minio.endpoint, **keys)

    with Proxy(minio.port) as proxy:

        def renew():
            found = client.assume_role(RoleArn="arn:aws:iam::000000000000:role/test", RoleSessionName="test")
            key, secret, token = (found["Credentials"][n] for n in ("AccessKeyId", "SecretAccessKey", "SessionToken"))
            lines = [f"aws_access_key_id={key}", f"aws_secret_access_key={secret}", f"aws_session_token={token}"]
            keys_file.write_text("\n".join(["[default]", *lines]))
            return key

        def expire(key):
            head = b"HTTP/1.1 400 Bad Request\r\nConnection: close\r\nContent-Length: %d\r\n\r\n" % len(EXPIRED)
            proxy.answer = lambda data: key.encode() in data and head + (b"" if data[:4] == b"HEAD" else EXPIRED)

        proxy.renew, proxy.expire, proxy.options = renew, expire, {"endpoint_url": proxy.endpoint}
        yield proxy


@pytest.mark.usefixtures("never_waits")
def test_an_expired_token_is_named_for_a_store_and_for_data(minio, sts, config):
    url = minio.new_store()
    sts.expire(sts.renew())
    with pytest.raises(StoreError, match=r"The store .* credentials have expired .* Renew them"):
        train(config | {"store": url, "storage_options": sts.options})
    with pytest.raises(StoreError, match=r"The data source .* credentials have expired .* Renew them"):
        read(f"{url}/images.zip", storage_options={"s3": sts.options})


@pytest.mark.usefixtures("never_waits")
@pytest.mark.filterwarnings("error::UserWarning")
def test_keys_that_were_rotated_are_picked_up_without_a_word(minio, sts, tmp_path):
    old = sts.renew()
    files = open_files(minio.new_store(), sts.options, 60)
    for operation in (lambda: files.write("a", b"1"), lambda: files.fetch("a", tmp_path), lambda: files.names("")):
        files.read("a")
        new = sts.renew()
        sts.expire(old)
        operation()
        old = new
    assert files.read("a") == b"1"


def test_a_run_whose_keys_expire_says_so_and_waits_for_new_ones(minio, sts, monkeypatch):
    old, said = sts.renew(), []
    files = open_files(minio.new_store(), sts.options, 60)
    files.write("a", b"1")
    sts.expire(old)
    monkeypatch.setattr(time, "sleep", lambda _: sts.renew())
    with log_to(lambda record: said.append(record.getMessage())):
        assert files.read("a") == b"1"
    assert "credentials have expired" in said[0]
    assert "Waiting for new ones for up to 60 s" in said[0]


@pytest.mark.usefixtures("never_waits", "keys_file")
def test_absent_credentials_are_named_on_s3(minio):
    with pytest.raises(StoreError, match=r"no credentials were found .* AWS_ACCESS_KEY_ID"):
        RunStore.at(minio.new_store(), {"endpoint_url": minio.endpoint}).exists()


@pytest.mark.usefixtures("never_waits")
def test_absent_credentials_are_named_on_gcs(gcs, capfd):
    with pytest.raises(StoreError, match=r"no credentials were found .*gcloud auth application-default login"):
        RunStore.at(gcs.new_store(private=True), gcs.options).exists()
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.usefixtures("never_waits")
@pytest.mark.parametrize("key", [base64.b64encode(b"wrong").decode(), "malformed"])
def test_a_wrong_key_is_named_on_azure(azurite, key):
    from tests.azurite import KEY

    wrong = azurite.options["connection_string"].replace(KEY, key)
    with pytest.raises(StoreError, match="refused access"):
        RunStore.at(azurite.new_store(), {"connection_string": wrong}).exists()


def store_that_allows(minio, *actions):
    url = minio.new_store()
    bucket = url.split("/")[2]
    allowed = {"Effect": "Allow", "Principal": "*", "Action": [f"s3:{action}" for action in actions]}
    allowed["Resource"] = [f"arn:aws:s3:::{bucket}", f"arn:aws:s3:::{bucket}/*"]
    minio.fs.call_s3(
        "put_bucket_policy", Bucket=bucket, Policy=json.dumps({"Version": "2012-10-17", "Statement": [allowed]})
    )
    return url, {"anon": True, "endpoint_url": minio.endpoint}


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_documented_s3_permissions_are_enough_for_a_run(minio, config):
    url, options = store_that_allows(
        minio, "ListBucket", "GetObject", "PutObject", "DeleteObject", "AbortMultipartUpload"
    )
    assert train(config | {"store": url, "storage_options": options}).verify().ok
    assert RunStore.at(url, options).warnings() == []


@pytest.mark.usefixtures("never_waits")
def test_a_missing_s3_permission_is_named_at_the_start(minio):
    with pytest.raises(StoreError, match="must allow s3:ListBucket"):
        RunStore.at(*store_that_allows(minio, "GetObject", "PutObject")).create()
    store = RunStore.at(*store_that_allows(minio, "ListBucket", "GetObject", "PutObject"))
    store.create()
    assert "s3:DeleteObject" in store.warnings()[0]


@pytest.mark.usefixtures("never_waits")
def test_a_mount_that_cannot_rename_is_refused_at_the_start(config, monkeypatch):
    """These are the answers of mountpoint-s3."""

    def refusal(code):
        def refuse(*_, **__):
            raise OSError(code, os.strerror(code))

        return refuse

    for name, code in {"link": errno.EPERM, "rename": errno.ENOSYS, "replace": errno.ENOSYS}.items():
        monkeypatch.setattr(os, name, refusal(code))
    monkeypatch.setattr("pathlib.Path.unlink", refusal(errno.EPERM))
    with pytest.raises(UsageError, match=r"cannot rename files .* mountpoint-s3, give the bucket's URL"):
        RunStore.at(config["store"]).create()
