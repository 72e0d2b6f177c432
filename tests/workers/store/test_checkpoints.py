import errno
import json
import multiprocessing
import os

import pytest

from schemas.errors import StoreError, UsageError
from tests.support import draft_after
from tests.workers.store.support import BUCKETS, contents, new_stage, publish, publish_many
from workers.io.local import LocalFiles
from workers.io.object_store import Files
from workers.store import CommitConflict, DamagedCheckpoint, RunStore


@pytest.fixture(params=["folder", "memory", *BUCKETS])
def stage(request, tmp_path):
    return new_stage(request, tmp_path)


def test_the_latest_checkpoint_and_its_ancestors_read_back(stage):
    assert stage.latest() is None
    versions = publish_many(stage, 3)
    assert list(stage.lineage()) == versions[::-1]
    assert contents(stage, stage.latest()) == "aa"


def test_the_loser_of_a_race_changes_nothing(stage):
    winner = publish(stage, None, "aa")
    with pytest.raises(CommitConflict) as race:
        publish(stage, None, "bb")
    assert race.value.winner == winner == stage.latest()
    assert contents(stage, winner) == "aa"


def _race(folder, nonce, barrier, wins):
    stage, parent = RunStore.at(folder).stage("base"), None
    for _ in range(25):
        barrier.wait()
        try:
            parent = publish(stage, parent, nonce)
            wins.put((parent.number, nonce))
        except CommitConflict as race:
            parent = race.winner


def test_every_race_between_processes_has_one_winner(tmp_path):
    context = multiprocessing.get_context("spawn")
    barrier, wins = context.Barrier(3), context.SimpleQueue()
    racers = [context.Process(target=_race, args=(str(tmp_path), n, barrier, wins)) for n in ("aa", "bb", "cc")]
    for racer in racers:
        racer.start()
    for racer in racers:
        racer.join(120)
    won = []
    while not wins.empty():
        won.append(wins.get())
    stage = RunStore.at(str(tmp_path)).stage("base")
    assert len(won) == 25
    assert sorted(won) == sorted((version.number, contents(stage, version)) for version in stage.lineage())
    assert len(list((tmp_path / "stages/base/blobs").iterdir())) == 25


def test_a_failed_blob_leaves_the_checkpoint_absent(stage):
    first = publish(stage, None)

    def fail():
        yield b"half"
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(StoreError, match="ran out of space"):
        stage.publish(draft_after(first, "bb"), {"weights": lambda: [b"whole"], "ema": fail})
    assert stage.latest() == first


def test_a_commit_whose_reply_was_lost_counts(tmp_path, monkeypatch):
    create = LocalFiles._create

    def create_and_fail(self, path, data):
        create(self, path, data)
        raise TimeoutError

    monkeypatch.setattr(LocalFiles, "_create", create_and_fail)
    stage = RunStore.at(str(tmp_path)).stage("base")
    assert publish(stage, None) == stage.latest()


@pytest.mark.parametrize("hint", ['{"number": 1}', '{"number": 99}', "garbage", ""])
def test_a_wrong_hint_and_a_gap_do_not_hide_the_latest(tmp_path, hint):
    stage = RunStore.at(str(tmp_path)).stage("base")
    versions = publish_many(stage, 6)
    (tmp_path / "stages/base/latest.json").write_text(hint)
    (tmp_path / "stages/base/versions/00000003.json").unlink()
    assert stage.latest() == versions[-1]


def test_finding_the_latest_lists_nothing(stage, monkeypatch):
    versions = publish_many(stage, 5)
    monkeypatch.delattr(Files, "names")
    assert stage.latest() == versions[-1]


def test_an_altered_blob_is_refused(tmp_path):
    stage = RunStore.at(str(tmp_path)).stage("base")
    version = publish(stage, None)
    next(tmp_path.rglob("weights.safetensors")).write_text("ab")
    with pytest.raises(DamagedCheckpoint, match="checksum"):
        contents(stage, version)


def test_a_record_cannot_point_outside_its_run_but_may_hold_unknown_fields(tmp_path):
    stage = RunStore.at(str(tmp_path)).stage("base")
    version = publish(stage, None)
    path = tmp_path / "stages/base/versions/00000001.json"
    record = json.loads(path.read_text())
    path.write_text(json.dumps(record | {"from_the_future": 1}))
    assert stage.latest() == version
    path.write_text(json.dumps(record).replace("weights.safetensors", "../../../../secret"))
    assert stage.version(1) is None


def test_a_folder_without_hard_links_works_and_says_that_it_cannot_fence(tmp_path, monkeypatch):
    run = RunStore.at(str(tmp_path))
    assert run.can_fence()

    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    assert not run.can_fence()
    first = publish(run.stage("base"), None)
    with pytest.raises(CommitConflict):
        publish(run.stage("base"), None, "bb")
    assert run.stage("base").latest() == first


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [("thesis.tex", "", "is not a run"), ("run.json", '{"format": 99, "id": "x", "created": 0}', "Upgrade")],
)
def test_a_foreign_folder_and_a_newer_format_are_refused(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(UsageError, match=message):
        RunStore.at(str(tmp_path)).create()
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_writing_to_a_run_of_format_1_marks_it_for_newer_releases_and_keeps_its_id(tmp_path):
    (tmp_path / "run.json").write_text('{"format": 1, "id": "mine", "created": 5}')
    assert RunStore.at(str(tmp_path)).create() == "mine"
    assert json.loads((tmp_path / "run.json").read_text()) == {"format": 2, "id": "mine", "created": 5}
