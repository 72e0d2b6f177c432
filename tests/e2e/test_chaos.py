"""The short form of benchmarks/chaos.py. Its Ray half is in tests/cluster."""

import random

import pytest

from benchmarks.chaos import ALLOWED_LOSS, ChaosRun
from tests.support import changed


@pytest.mark.parametrize(
    ("store", "plan"),
    [
        ("folder", [("driver", "start-up"), ("driver", "publish"), ("driver", "training")]),
        ("s3", [("driver", "publish"), ("driver", "publish")]),
    ],
    ids=["folder", "s3"],
)
def test_killed_runs_end_as_undisturbed_ones(config, tmp_path, request, store, plan):
    if store == "s3":
        minio = request.getfixturevalue("minio")
        config = changed(config, store=minio.new_store(), storage_options=minio.options)
    outcome = ChaosRun(tmp_path, config, "sequential", random.Random(0)).play(plan)
    assert outcome.identical
    assert outcome.verified
    assert max(kill.lost_steps for kill in outcome.kills) <= ALLOWED_LOSS
