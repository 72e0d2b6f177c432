import itertools
import os
import shutil
import uuid

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from schemas.config.stage import KeepConfig
from schemas.records.checkpoints import Best, RetentionState
from tests.support import blob_file, damage, numbers_with_weights
from tests.workers.store.support import BUCKETS, contents, new_stage, publish, publish_many
from workers.io.object_store import _sweep, scratch_folder
from workers.store import RunStore
from workers.store.checkpoints import roll_back
from workers.store.retention import collect_garbage, judge, prune


@pytest.fixture
def stage(tmp_path):
    return RunStore.at(str(tmp_path)).stage("base")


@pytest.fixture(params=["folder", *BUCKETS])
def any_stage(request, tmp_path):
    return new_stage(request, tmp_path)


def kept_in(stage):
    return [blobs.number for blobs in stage.with_blobs()]


@pytest.mark.parametrize(
    ("keep", "kept"),
    [
        ({"last": 1}, [2, 7, 8]),
        ({"last": 3}, [2, 6, 7, 8]),
        ({"last": "all"}, list(range(1, 9))),
        ({"last": 2, "every": 3}, [2, 3, 6, 7, 8]),
        ({"last": 2, "best": "loss"}, [2, 7, 8]),
    ],
)
def test_retention_spares_what_it_is_told_to_and_all_records_and_metrics(any_stage, keep, kept):
    stage = any_stage
    versions = publish_many(stage, 7)
    newest = publish(stage, versions[-1], best=Best(version=versions[1].id, loss=0.1))
    prune(stage, newest, KeepConfig(**keep))
    assert kept_in(stage) == kept
    assert [len(stage.metrics(version)) for version in stage.lineage()] == [10] * 8


def test_a_dead_writers_blobs_go_but_not_those_in_flight(stage, tmp_path):
    version, blobs = publish(stage, None), tmp_path / "stages/base/blobs"
    for name in ("00000001-dead", "00000002-feed"):
        shutil.copytree(blobs / "00000001-aa", blobs / name)
    prune(stage, version, KeepConfig(last="all"))
    assert sorted(path.name for path in blobs.iterdir()) == ["00000001-aa", "00000002-feed"]


def test_what_a_rollback_left_stays_while_the_rollback_is_recent(any_stage):
    stage = any_stage
    version = roll_back(stage, publish_many(stage, 4)[1])
    assert [ancestor.number for ancestor in stage.lineage()] == [5, 2, 1]
    for kept in ([2, 3, 4, 5], [2, 3, 4, 5, 6], [6, 7]):
        prune(stage, version, KeepConfig(last=2))
        assert kept_in(stage) == kept
        version = publish(stage, version)


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from(["commit"] * 6 + ["best", "killed", "rollback", "holder", "forget", "keep"]), max_size=40)
)
def test_pruning_at_each_commit_leaves_what_gc_would(events):
    """`prune` looks only at what is new, while `gc` looks at everything."""
    stage = RunStore.at(f"memory://{uuid.uuid4().hex}").stage("base")
    policies = itertools.cycle([KeepConfig(last=2, every=4, guide=True), KeepConfig(last=3), KeepConfig(last="all")])
    keep, newest, fields = next(policies), publish(stage, None), {}
    for event in events:
        if event == "rollback" and (parent := stage.parent_of(newest)) and stage.has_blobs(parent.id):
            newest = roll_back(stage, parent)
            fields = {"best": newest.best, "frozen_in": newest.frozen_in}
        else:
            fields |= {"best": {"best": Best(version=newest.id, loss=0.1)}, "holder": {"frozen_in": newest.id}}.get(
                event, {}
            )
            newest = publish(stage, newest, round=newest.number + 1, **fields)
        if event == "keep":
            keep = next(policies)
        if event == "forget":
            stage.save_retention_state(RetentionState(settings="damaged", checked=0, held=[]))
        if event != "killed":
            before = stage.with_blobs()
            expected = [item.blobs for item in judge(stage, newest, keep, before, None).garbage]
            prune(stage, newest, keep)
            assert [blobs for blobs in before if not stage.has_blobs(blobs)] == expected


def test_gc_counts_from_the_newest_checkpoint_that_is_undamaged(stage, tmp_path):
    publish_many(stage, 6)
    for number in (5, 6):
        damage(blob_file(tmp_path, number))
    assert len(collect_garbage(stage, KeepConfig(last=2), dry_run=True)) == 2
    assert numbers_with_weights(tmp_path) == [1, 2, 3, 4, 5, 6]
    collect_garbage(stage, KeepConfig(last=2))
    assert numbers_with_weights(tmp_path) == [3, 4, 5, 6]


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_reader_that_retention_overtakes_moves_on_without_a_warning(stage):
    publish(stage, None)

    def slow_read(version):
        if version.number == 1:
            prune(stage, publish(stage, publish(stage, version), "cc"), KeepConfig(last=2))
        return contents(stage, version)

    assert stage.load(slow_read)[1].value == "cc"


def test_only_long_abandoned_temporary_files_are_removed(tmp_path):
    for name in (".tmp-old", ".tmp-new"):
        (tmp_path / name).touch()
    os.utime(tmp_path / ".tmp-old", (0, 0))
    assert RunStore.at(str(tmp_path)).remove_leftovers(dry_run=False) == 1
    assert [path.name for path in tmp_path.iterdir()] == [".tmp-new"]


def test_a_killed_process_scratch_folder_is_swept_and_a_living_ones_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with scratch_folder() as living:
        dead = shutil.copytree(living, tmp_path / f"{living.name}-dead")
        for folder in (living, dead):
            os.utime(folder, (0, 0))
        _sweep.__wrapped__(str(tmp_path))
        assert list(tmp_path.iterdir()) == [living]
