"""Starts a real Ray cluster of several nodes, all on this machine's loopback, with logical GPUs."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

from orchestrator.backends.ray.embedded import LOOPBACK_ENVIRONMENT, HostedRay, JoinedNode
from tests.minio import free_port
from tests.support import STEP_HOOKS, wait_until


class Head(HostedRay):
    """A head node that is started by `ray start`, as a user's would be."""

    def __init__(self, options, environment, python, port):
        super().__init__()
        self.port, dashboard_port = port or free_port(), free_port()
        self.address, self.dashboard = f"127.0.0.1:{self.port}", f"http://127.0.0.1:{dashboard_port}"
        ports = [f"--port={self.port}", f"--dashboard-port={dashboard_port}", f"--ray-client-server-port={free_port()}"]
        where = ["--head", "--node-ip-address=127.0.0.1", "--dashboard-host=127.0.0.1", *ports]
        prefix = ["sh", "-c", 'shift && exec "$0" "$@"', str(python)]  # in place of this Python
        path = {"PATH": os.pathsep.join([str(Path(python).parent), os.environ["PATH"]])}
        self._launch({"start": [*where, *options]}, environment | path | self._private_home(), prefix)


class Orders:
    """Tells workers what to do before a given step. tests/step_hooks carries the orders out."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        self.environment = {"PYTHONPATH": STEP_HOOKS, "STEP_ORDERS": str(folder)}

    def give(self, order, stage, step, rank=0):
        path = self.folder / f"{stage}.{step}.{rank}"
        path.write_text(order)
        return path

    def hold(self, stage, step, rank=0):
        """Makes the worker wait before that step, until the returned file is deleted."""
        return self.give("hold", stage, step, rank)


def held_worker(order, process=None):
    wait_until(lambda: order.read_text().endswith("}"), process)
    return json.loads(order.read_text())


class RayCluster(contextlib.ExitStack):
    def __init__(self, head_options=("--num-cpus=0",), environment=None, python=sys.executable, port=None):
        super().__init__()
        self._environment = LOOPBACK_ENVIRONMENT | (environment or {})
        self._head = head_options, self._environment, python, port

    def __enter__(self):
        self.head = self.enter_context(contextlib.closing(Head(*self._head)))
        self.client = LOOPBACK_ENVIRONMENT | {"RAY_ADDRESS": self.head.address}
        try:
            wait_until(self.nodes, seconds=120, pause=0.5)
        except BaseException:
            print(self.head._log())
            self.close()
            raise
        return self

    def api(self, path):
        headers = {"Authorization": f"Bearer {LOOPBACK_ENVIRONMENT['RAY_AUTH_TOKEN']}"}
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(urllib.request.Request(self.head.dashboard + path, headers=headers), timeout=30) as reply:
            return json.load(reply)

    def nodes(self):
        """Returns the ids of the living nodes, by name."""
        with contextlib.suppress(OSError):
            socket.create_connection(("127.0.0.1", self.head.port), timeout=5).close()
            found = self.api("/api/v0/nodes")["data"]["result"]["result"]
            return {node["node_name"]: node["node_id"] for node in found if node["state"] == "ALIVE"}
        return {}

    def add(self, name, gpus, gpu_type=None, resources=None, prefix=()):
        """Adds a node and returns it. Closing the node kills all of its processes."""
        resources = (resources or {}) | ({f"accelerator_type:{gpu_type}": 1} if gpu_type else {})
        options = [f"--node-name={name}", "--num-cpus=2", f"--num-gpus={gpus}", f"--resources={json.dumps(resources)}"]
        node = JoinedNode(self.head.address, options, self._environment, prefix)
        self.callback(node.close)
        node.wait_until_joined()
        node.id = wait_until(lambda: self.nodes().get(name), seconds=120, pause=0.5)
        return node

    def drain(self, node_id):
        reason = ["--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=test", "--deadline-remaining-seconds=300"]
        command = [sys.executable, "-m", "ray.scripts.scripts", "drain-node", f"--node-id={node_id}", *reason]
        subprocess.run([*command, f"--address={self.head.address}"], env=os.environ | self.client, check=True)
