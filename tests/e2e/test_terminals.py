"""Tests what happens to a run when its terminal or its log goes away."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from orchestrator import load
from tests import warm
from tests.support import COMMAND, base_only, versions_of, wait_until, write_config

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and a pseudo-terminal")


def config_file(config, tmp_path, steps):
    config = base_only(config, text=None, defaults__steps=steps, defaults__steps_per_job=5)
    return write_config(tmp_path / "cascade.yaml", config)


def test_a_full_disk_under_the_output_ends_nothing(config, tmp_path):
    with Path("/dev/full").open("w") as full:
        assert warm.start([COMMAND, "train", config_file(config, tmp_path, 10)], full, full).wait(300) == 0
        assert warm.start([COMMAND, "history", config["store"]], full, full).wait(300) != 0
    assert load(config["store"]).status()[0].state == "done"


@pytest.mark.parametrize(("prefix", "steps", "status"), [([], 100_000, 75), (["nohup"], 60, 0)])
def test_a_closed_terminal_stops_a_run_with_its_work_saved_unless_it_is_under_nohup(
    config, tmp_path, prefix, steps, status
):
    window, terminal = os.openpty()
    command = [*prefix, COMMAND, "train", config_file(config, tmp_path, steps)]
    with subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal, cwd=tmp_path) as process:
        try:
            os.close(terminal)
            wait_until(lambda: versions_of(config["store"], "base"), process)
            os.close(window)
            process.send_signal(signal.SIGHUP)  # as the shell would
            assert process.wait(300) == status
        finally:
            process.kill()
    assert load(config["store"]).status()[0].state == ("stopped" if status else "done")
