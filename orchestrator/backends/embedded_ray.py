"""A private Ray on this machine: on loopback, behind a token, and silent towards the outside."""

import os
import secrets
import site
import subprocess
import sys
import tempfile
from pathlib import Path

from schemas.errors import RunError, UsageError

_LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
# Ray puts Unix sockets in its folder, and their paths may not be much longer than 100 bytes.
_LONGEST_TEMPORARY_FOLDER = 20

# Ray keeps the first token that a process reads, so every Ray of this process has the same.
_TOKEN = secrets.token_hex(32)

CLIENT_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this is what keeps Ray on loopback
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": _TOKEN,
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",  # some set-ups report once that reports are off
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would copy the working directory
}


class EmbeddedRay:
    """Starts in the background; `address` waits for it."""

    def __init__(self, cpus: int, gpus: int) -> None:
        if os.name != "posix":
            raise UsageError("Embedded Ray needs Linux or macOS. Use --backend sequential, or --address.")
        short = len(tempfile.gettempdir()) <= _LONGEST_TEMPORARY_FOLDER
        self.folder = Path(tempfile.mkdtemp(prefix="cascade-", dir=None if short else "/tmp"))
        # Without this file in its home, Ray asks the clouds' metadata services where it is running.
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")
        self.worker_environment = {"HOME": str(Path.home()), "TMPDIR": tempfile.gettempdir()}

        environment = {key: value for key, value in os.environ.items() if key != "RAY_ADDRESS"}
        environment |= CLIENT_ENVIRONMENT | {
            "HOME": str(self.folder),
            "PYTHONUSERBASE": site.getuserbase(),
            "TMPDIR": str(self.folder),
            "RAY_TMPDIR": str(self.folder),
            "GLOO_SOCKET_IFNAME": _LOOPBACK_INTERFACE,
            "NCCL_SOCKET_IFNAME": _LOOPBACK_INTERFACE,
            "RAY_enable_worker_prestart": "0",  # they would lack the workers' environment, and go unused
            "RAY_prestart_worker_first_driver": "0",
        }
        script = Path(__file__).with_name("ray_host.py")
        with (self.folder / "host.log").open("w") as log:
            self._host = subprocess.Popen(
                [sys.executable, "-P", str(script), str(self.folder), str(cpus), str(gpus)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=self.folder,
                env=environment,
                start_new_session=True,
                text=True,
            )

    def address(self) -> str:
        reply = self._host.stdout.readline().strip() if self._host.stdout else ""
        if not reply or reply.startswith("!"):
            cause = reply.lstrip("! ") or (self.folder / "host.log").read_text()[-2000:]
            raise RunError(f"Ray did not start: {cause}\n--backend sequential trains without it.")
        return reply

    def close(self) -> None:
        self._host.communicate()
