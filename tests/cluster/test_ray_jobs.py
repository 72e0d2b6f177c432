"""Tests `submit --via ray` on a real head whose Python has the dependencies but not this package."""

import subprocess

import pytest

from tests.minio import SECRET
from tests.ray_cluster import RayCluster, held_worker
from tests.support import borrowing_environment, cascade, changed, checksums, versions_of, wait_until, write_config


@pytest.mark.essential
def test_a_job_is_stopped_with_time_to_save_and_resumed(config, trained, orders, minio, launch, tmp_path):
    python = borrowing_environment(tmp_path / "environment") / "python"
    assert subprocess.run([python, "-c", "import orchestrator"], cwd="/", capture_output=True).returncode == 1
    (project := tmp_path / 'it\'s "my" $project').mkdir()
    (project / "checkpoint.bin").write_text("stays here")
    secrets = {"MY_TOKEN": "a secret of my own", **minio.environment}
    config = changed(config, store=minio.new_store(), cluster={"secrets": list(secrets), "time_to_save": 120})
    file, hold = write_config(project / "cascade.yaml", config), orders.hold("base", 7)

    with RayCluster(["--num-cpus=1"], orders.environment, python=python) as cluster:
        token = {"RAY_AUTH_TOKEN": cluster.client["RAY_AUTH_TOKEN"], "RAY_ADDRESS": "http://127.0.0.1:9"}
        user = {"env": secrets | token}
        submit = ["submit", file, "--via", "ray", "--address", cluster.head.dashboard]
        refused = cascade(*submit, env=secrets | {"RAY_AUTH_TOKEN": "0" * 64}, expect=2)
        assert "Set RAY_AUTH_TOKEN" in refused.stderr

        cascade(*submit, **user)
        assert "already queued or running" in cascade(*submit, **user, expect=2).stderr
        following = launch("logs", file, "--follow", **user)
        held_worker(hold, following)
        stopping = launch("stop", config["store"], **user)
        wait_until(lambda: "Stopping for SIGTERM" in following.log.read_text(), following)
        try:
            stopping.wait(5)  # by itself, Ray would have killed the job after 3 s
        except subprocess.TimeoutExpired:
            hold.unlink()
        assert (stopping.wait(120), following.wait(120), hold.exists()) == (0, 0, False)
        assert 7 <= versions_of(config["store"], "base", minio.options)[0].step < 20
        assert "no job that is queued or running" in cascade("stop", file, **user).stdout

        assert "Done, with base at step 20, sr at step 20" in cascade("submit", file, "--follow", **user).stdout
        assert "Resuming" in cascade("logs", file, **user).stdout
        failed = cascade("submit", file, "--follow", "--set", "data.path=missing", "--set", "seed=1", **user, expect=1)
        assert "missing does not exist" in failed.stdout

        jobs = cluster.api("/api/jobs/")
        statuses = [job["status"] for job in sorted(jobs, key=lambda job: job["start_time"])]
        assert statuses == ["STOPPED", "SUCCEEDED", "FAILED"]
        files = [path for path in cluster.head.folder.rglob("*") if path.is_file()]
        assert not any(path.name == "checkpoint.bin" for path in files)
        logs = [path.read_bytes() for path in files if "logs" in path.parts] + [str(jobs).encode()]
        assert not any(secret.encode() in text for text in logs for secret in (SECRET, secrets["MY_TOKEN"]))
    assert checksums(config["store"], minio.options) == checksums(trained["store"])
