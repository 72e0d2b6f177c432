"""Preparation on a Ray of several nodes."""

import re

import pytest

from tests.ray_cluster import RayCluster
from tests.support import changed, wait_until, write_config
from tests.workers.data.support import png, prepared, tar_of


@pytest.mark.essential
def test_the_nodes_share_the_work_and_one_may_die(config, minio, tmp_path, launch):
    url = minio.new_store().replace(" [1]", "")
    for shard in range(16):
        numbers = range(300 * shard, 300 * shard + 300)
        files = {f"{n}.{end}": c for n in numbers for end, c in (("png", png(n)), ("txt", f"a red dot {n}"))}
        minio.fs.pipe_file(f"{url}/source/{shard:02d}.tar", tar_of(files))
    config = changed(config, data__path=f"{url}/source", data__prepared=f"{url}/shared", stages__sr__image_size=256)
    file = write_config(tmp_path / "cascade.yaml", config)

    with RayCluster() as cluster:
        first, second = cluster.add("first", 0), cluster.add("second", 0)
        process = launch("prepare", file, "--set", "device=cuda", env=cluster.client | minio.environment)

        def nodes_at_work():
            tasks = cluster.api("/api/v0/tasks?limit=1000")["data"]["result"]["result"]
            return {task["node_id"] for task in tasks if task["name"] == "_run" and task["state"] == "RUNNING"}

        wait_until(lambda: nodes_at_work() == {first.id, second.id}, process, pause=0.3)
        second.close()
        assert process.wait(600) == 0
    assert re.search(r"decoded 4,800 images", process.log.read_text())

    config = changed(config, storage_options=minio.options, data__cache=tmp_path / "cache")
    there, here = prepared(config), prepared(changed(config, data__prepared=None))
    assert (there.decoded, here.decoded) == (0, 4800)
    assert there.dataset == here.dataset
