"""The short form of benchmarks/chaos.py."""

import random

import pytest

from benchmarks.chaos import ALLOWED_LOSS, ChaosRun
from tests.support import changed


@pytest.mark.parametrize(
    ("backend", "store", "plan"),
    [
        ("sequential", "folder", [("driver", "start-up"), ("driver", "publish"), ("driver", "training")]),
        ("sequential", "s3", [("driver", "publish"), ("driver", "publish")]),
        ("ray", "s3", [("worker", "publish"), ("driver", "publish")]),
    ],
    ids=["sequential-folder", "sequential-s3", "ray-s3"],
)
def test_killed_runs_end_as_undisturbed_ones(config, tmp_path, request, backend, store, plan):
    if store == "s3":
        minio = request.getfixturevalue("minio")
        config = changed(config, store=minio.new_store(), storage_options=minio.options)
    outcome = ChaosRun(tmp_path, config, backend, random.Random(0)).play(plan)
    assert outcome.identical
    assert outcome.verified
    assert max(kill.lost_steps for kill in outcome.kills) <= ALLOWED_LOSS
