"""Two hosts on this machine, joined by a cable. Each has its own network, name and processes. They share the disk."""

import contextlib
import os
import shutil
import subprocess

import psutil
import pytest

PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin"])
ADDRESSES = {"first": "10.77.0.1", "second": "10.77.0.2"}
_NAMESPACES = ["--net", "--uts", "--mount", "--pid"]
_BOOT = 'hostname "$0" && mount --bind "$1" /etc/hosts && ip link set lo up && echo up && { cat <&0 & wait; }'


def require_root(*programs):
    """Skips the test, or in CI fails it, unless this user can start these programs as root."""
    missing = [program for program in programs if not shutil.which(program, path=PATH)]
    if missing or os.geteuid():
        (pytest.fail if os.environ.get("CASCADE_REQUIRE_ROOT") else pytest.skip)(
            f"needs {', '.join(missing) or 'root'}"
        )


class Host:
    """Everything that was started on it ends with `close`. It has no route to any other network."""

    def __init__(self, name, folder):
        self.name, self.address = name, ADDRESSES[name]
        # As on Debian, a host's own name leads to its loopback.
        lines = [f"{'127.0.1.1' if other == name else address} {other}" for other, address in ADDRESSES.items()]
        (hosts := folder / f"{name}.hosts").write_text("\n".join(["127.0.0.1 localhost", *lines, ""]))
        command = ["unshare", *_NAMESPACES, "--fork", "--mount-proc", "bash", "-c", _BOOT, name, hosts]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(command, env=os.environ | {"PATH": PATH}, **pipes)
        assert self._process.stdout.readline() == b"up\n"
        (init,) = psutil.Process(self._process.pid).children()
        self.pid = init.pid
        self.prefix = ["nsenter", f"--target={self.pid}", *_NAMESPACES]

    def ip(self, *arguments):
        subprocess.run([*self.prefix, shutil.which("ip", path=PATH), *arguments], check=True)

    def close(self):
        self._process.communicate()


@contextlib.contextmanager
def two_hosts(folder):
    with contextlib.closing(Host("first", folder)) as first, contextlib.closing(Host("second", folder)) as second:
        ends = [["name", "cable", "netns", str(host.pid)] for host in (first, second)]
        subprocess.run(
            [shutil.which("ip", path=PATH), "link", "add", *ends[0], "type", "veth", "peer", *ends[1]], check=True
        )
        for host in (first, second):
            host.ip("address", "add", f"{host.address}/24", "dev", "cable")
            host.ip("link", "set", "cable", "up")
            host.ip("route", "add", "default", "dev", "cable")  # Ray takes its address from this route
        yield first, second
