"""Microsoft's emulator of Azure's blob storage on loopback, with a dummy key."""

import base64
import contextlib
import os
import shutil
import socket
import subprocess
import uuid

import fsspec

from tests.minio import Server, free_port
from tests.support import REPOSITORY, wait_until

KEY = base64.b64encode(b"dummysecret123").decode()


def find_azurite():
    return shutil.which("azurite-blob", path=REPOSITORY / ".tools/azurite/node_modules/.bin")


class Azurite(Server):
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.options = self.options_at(f"http://127.0.0.1:{self.port}")

    def options_at(self, endpoint):
        parts = f"DefaultEndpointsProtocol=http;AccountName=acct;AccountKey={KEY};BlobEndpoint={endpoint}/acct;"
        return {"connection_string": parts}

    def __enter__(self):
        where = ["--blobHost", "127.0.0.1", "--blobPort", str(self.port), "--inMemoryPersistence"]
        self._process = subprocess.Popen(
            [find_azurite(), *where, "--skipApiVersionCheck", "--disableTelemetry", "--silent"],
            env=os.environ | {"AZURITE_ACCOUNTS": f"acct:{KEY}"},
            cwd=self.folder,
            stdout=subprocess.DEVNULL,
        )
        wait_until(self._is_ready, self._process, seconds=60)
        return self

    def _is_ready(self):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port), timeout=5):
            return True

    def new_store(self):
        container = uuid.uuid4().hex
        fsspec.filesystem("az", **self.options).mkdir(container)
        return f"az://{container}/runs/run [1]"
