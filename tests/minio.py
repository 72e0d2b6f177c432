"""A real S3 server on loopback, with dummy keys."""

import contextlib
import os
import shutil
import socket
import subprocess
import urllib.request
import uuid

import fsspec

from tests.support import REPOSITORY, wait_until

KEY, SECRET = "dummykey", "dummysecret123"


def find_minio():
    return shutil.which("minio", path=os.pathsep.join([str(REPOSITORY / ".tools/bin"), os.environ["PATH"]]))


def find_old_minio():
    """This release ignores `If-None-Match`."""
    return shutil.which("minio", path=REPOSITORY / ".tools/old-minio/bin")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Server:
    """A server's process, which ends with the `with` block."""

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()


class Minio(Server):
    def __init__(self, folder, program=None):
        self._program = program or find_minio()
        self.folder, self.port = folder, free_port()
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.options = self.options_at(self.endpoint)
        self.environment = {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.fs = fsspec.filesystem("s3", use_listings_cache=False, **self.options)

    def options_at(self, endpoint):
        return {"key": KEY, "secret": SECRET, "endpoint_url": endpoint}

    def __enter__(self):
        settings = {
            "MINIO_ROOT_USER": KEY,
            "MINIO_ROOT_PASSWORD": SECRET,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
        }
        self._process = subprocess.Popen(
            [self._program, "server", self.folder / "disk", "--address", f"127.0.0.1:{self.port}", "--quiet"],
            env=os.environ | settings | {"HOME": str(self.folder)},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        wait_until(self._is_ready, self._process, seconds=60)
        return self

    def _is_ready(self):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with contextlib.suppress(OSError), direct.open(f"{self.endpoint}/minio/health/cluster", timeout=5):
            return True

    def new_store(self, versioned=False):
        bucket = uuid.uuid4().hex
        self.fs.mkdir(bucket)
        if versioned:
            self.fs.make_bucket_versioned(bucket)
        return f"s3://{bucket}/runs/run [1]"
