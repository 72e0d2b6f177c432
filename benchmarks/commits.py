"""Counts the requests of ten commits, early and late in a run, on a MinIO bucket with versioning.

python -m benchmarks.commits
"""

import argparse
import os
import re
import tempfile
from pathlib import Path

from schemas.config.stage import KeepConfig
from tests.minio import Minio
from tests.proxy import Proxy
from tests.workers.store.support import publish
from workers.store import RunStore
from workers.store.retention import prune

_COMMITS = 10
_POLICIES = {"last: 3": KeepConfig(), "every: 10": KeepConfig(every=10), "last: all": KeepConfig(last="all")}


def count_requests(minio: Minio, keep: KeepConfig, points: list[int]) -> list[int]:
    """Returns the requests of the ten commits that follow each of these checkpoints."""
    url = minio.new_store(versioned=True)
    requests: list[bytes] = []
    totals = {}
    version = None
    with Proxy(minio.port) as proxy:
        proxy.answer = lambda data: requests.extend(re.findall(rb"^(?:GET|PUT|POST|HEAD|DELETE) /", data))
        for number in range(1, max(points) + _COMMITS + 1):
            is_counted = any(point < number <= point + _COMMITS for point in points)
            options = minio.options_at(proxy.endpoint) if is_counted else minio.options
            stage = RunStore.at(url, options).stage("base")
            version = publish(stage, version, round=number)
            prune(stage, version, keep)
            totals[number] = len(requests)
    return [totals[point + _COMMITS] - totals[point] for point in points]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--late", type=int, default=1000)
    points = [10, parser.parse_args().late]
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    print(f"| `keep` | After checkpoint {points[0]} | After checkpoint {points[1]:,} |")
    with tempfile.TemporaryDirectory() as name, Minio(Path(name)) as minio:
        for label, keep in _POLICIES.items():
            early, late = count_requests(minio, keep, points)
            print(f"| `{label}` | {early} | {late} |", flush=True)


if __name__ == "__main__":
    main()
