"""Starts Ray nodes that need a token, report nothing to the outside, and listen only on loopback if they can."""

import json
import os
import secrets
import select
import site
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from orchestrator.backends.ray import private_api
from schemas.errors import RunError, UsageError

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
# Ray puts Unix sockets in its folder, and their paths may not be much longer than 100 bytes.
_MAX_TEMPORARY_FOLDER = 20

# Ray keeps the first token that a process reads, so every Ray of this process has the same.
_TOKEN = secrets.token_hex(32)

PRIVATE_ENVIRONMENT = {
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": _TOKEN,
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",  # some set-ups report once that reports are off
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would copy the working directory
}
# On Linux too, this is what keeps Ray on loopback.
CLIENT_ENVIRONMENT = PRIVATE_ENVIRONMENT | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
LOOPBACK_ENVIRONMENT = CLIENT_ENVIRONMENT | {"GLOO_SOCKET_IFNAME": _LOOPBACK, "NCCL_SOCKET_IFNAME": _LOOPBACK}
# Nobody reads an embedded Ray's dashboard, and collecting its metrics takes cores from the workers.
_NO_METRICS = {
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "60000",
    "EVENT_AGENT_REPORT_INTERVAL_SECONDS": "5",
}


class HostedRay:
    """A Ray node that starts in the background, and ends with `close` or with this process, however that ends."""

    def __init__(self) -> None:
        if os.name != "posix":
            raise UsageError("Embedded Ray needs Linux or macOS. Use --backend sequential, or --address.")
        short = len(tempfile.gettempdir()) <= _MAX_TEMPORARY_FOLDER
        self.folder = Path(tempfile.mkdtemp(prefix="cascade-", dir=None if short else "/tmp"))

    def _private_home(self) -> dict[str, str]:
        # Without this file in its home, a head asks the clouds' metadata services where it is running.
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")
        return {"HOME": str(self.folder), "PYTHONUSERBASE": site.getuserbase(), "TMPDIR": str(self.folder)}

    def _launch(self, task: Mapping[str, Any], settings: Mapping[str, str], prefix: Sequence[str] = ()) -> None:
        environment = {key: value for key, value in os.environ.items() if key != "RAY_ADDRESS"}
        environment |= {
            "RAY_TMPDIR": str(self.folder),
            "RAY_enable_worker_prestart": "0",  # they would lack the workers' environment, and go unused
            "RAY_prestart_worker_first_driver": "0",
            **settings,
        }
        script = Path(__file__).with_name("node_process.py")
        with (self.folder / "host.log").open("w") as log:
            self._host = subprocess.Popen(
                [*prefix, sys.executable, "-P", str(script), str(self.folder), json.dumps(task)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=self.folder,
                env=environment,
                start_new_session=True,
                text=True,
            )

    def _log(self) -> str:
        return (self.folder / "host.log").read_text()[-2000:]

    def close(self) -> None:
        if self._host.returncode is None:
            self._host.communicate()


class EmbeddedRay(HostedRay):
    """A head node. If `ip` is given, other machines can join it at that address."""

    def __init__(self, cpus: int, gpus: int, ip: str | None = None) -> None:
        super().__init__()
        self.worker_environment = {"HOME": str(Path.home()), "TMPDIR": tempfile.gettempdir()}
        options = {"num_cpus": cpus, "num_gpus": gpus} | (private_api.listen_on(ip) if ip else {})
        settings = PRIVATE_ENVIRONMENT if ip else LOOPBACK_ENVIRONMENT | _NO_METRICS
        self._launch({"head": options}, settings | self._private_home())

    def address(self) -> str:
        """Waits for Ray to start, and returns its address."""
        reply = self._host.stdout.readline().strip() if self._host.stdout else ""
        if not reply or reply.startswith("!"):
            cause = reply.lstrip("! ") or self._log()
            raise RunError(f"Ray did not start: {cause}\n--backend sequential needs no Ray.")
        return reply


class JoinedNode(HostedRay):
    """A node that joins another head. `options` go to `ray start`, and `prefix` is a command to run it under."""

    def __init__(
        self, address: str, options: Sequence[str], environment: Mapping[str, str], prefix: Sequence[str] = ()
    ) -> None:
        super().__init__()
        self._launch({"start": [f"--address={address}", *options]}, environment, prefix)

    def has_ended(self) -> bool:
        return self._host.stdout is None or bool(select.select([self._host.stdout], [], [], 0)[0])

    def wait_until_joined(self) -> None:
        while not (self.folder / "ray_current_cluster").exists():  # the last thing that `ray start` does
            if self.has_ended():
                raise RunError(f"Ray did not start on this node: {self._log()}")
            time.sleep(0.1)
