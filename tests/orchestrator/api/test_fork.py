import shutil
from pathlib import Path

import pytest

from orchestrator import UsageError, load
from tests import toys
from tests.support import (
    blob_file,
    cascade,
    changed,
    checksums,
    damage,
    files_of,
    numbers_with_weights,
    stored_scores,
    tiny_config,
    train,
)
from tests.toys import toy_config
from workers.store.fork import ForkStore


@pytest.fixture(scope="module")
def finished(tmp_path_factory, data, encoder):
    config = tiny_config(tmp_path_factory.mktemp("parent") / "run", data, encoder)
    config = changed(
        config, defaults__steps_per_job=4, defaults__keep={"last": "all"}, preview={"count": 1, "every": 1}
    )
    train(config := changed(config, evaluation={"every": 1, "validation_examples": 8, "psnr_images": 1}))
    return config


def test_a_fork_ends_bit_identical_to_its_parent_which_it_neither_touches_nor_needs(finished, tmp_path):
    parent, fork = shutil.copytree(finished["store"], tmp_path / "parent"), tmp_path / "fork"
    before = files_of(parent)
    assert "Forked 'base' at step 12 and 'sr' at step 12" in cascade("fork", parent, "--to", fork, "--at", "12").stdout
    shard = next(parent.glob("data/shards/*"))
    assert shard.samefile(fork / shard.relative_to(parent))
    assert [(stage.step, stage.state) for stage in load(fork).status()] == [(12, "stopped")] * 2
    assert numbers_with_weights(fork) == [2, 3]
    assert sorted(path.name[:11] for path in fork.glob("previews/round*.png")) == [f"round-0000{n}" for n in (1, 2, 3)]
    assert files_of(parent) == before

    shutil.rmtree(parent)
    assert (load(fork).verify().problems, load(fork).verify().notes) == ([], [])
    assert "Prepar" not in cascade("train", fork).stdout
    assert checksums(fork) == checksums(finished["store"])
    assert stored_scores(fork) == stored_scores(finished["store"])
    assert [path.read_text() for path in fork.glob("metrics/sr/steps-*")] == [
        path.read_text() for path in Path(finished["store"]).glob("metrics/sr/steps-*")
    ]
    assert load(fork).verify().ok
    assert "It is a fork of" in (fork / "report.html").read_text()


def test_a_fork_trains_with_another_rate_by_the_parents_config_and_can_be_forked_again(finished, tmp_path):
    before = files_of(finished["store"])
    load(finished).fork(tmp_path / "a", at={"base": 8, "sr": "best"})
    run = train(changed(finished, store=tmp_path / "a", stages__base__optimizer={"lr": 1e-4}))
    assert checksums(run.location)["base"] != checksums(finished["store"])["base"]
    again = train(run.fork(tmp_path / "b", at={"base": 16}))
    assert checksums(again.location) == checksums(run.location)
    assert again.verify().ok
    assert run.fork(tmp_path / "b", at={"base": 16}, exist_ok=True).status()[0].step == 20
    with pytest.raises(UsageError, match="is a run already"):
        run.fork(tmp_path / "b", at={"base": 12}, exist_ok=True)
    assert files_of(finished["store"]) == before


def test_stages_that_need_each_other_and_frozen_parameters_go_on_exactly(tmp_path):
    stages = [{"name": "a", "needs": ["b"], "lora": {"rank": 2, "targets": ["last"]}}, {"name": "b", "needs": ["a"]}]
    config = toy_config(tmp_path / "parent", *stages, steps=24, keep={"last": "all"})
    parent = train(config)
    fork = parent.fork(tmp_path / "fork", at={"a": 8, "b": 8})
    assert 1 in numbers_with_weights(fork.location, "a")
    expected = checksums(parent.location)
    shutil.rmtree(parent.location)
    assert checksums(train(fork).location) == expected


def test_a_fork_after_a_rollback_has_only_the_history_that_led_to_it(tmp_path):
    config = toy_config(tmp_path / "parent", steps=12)
    train(config).rollback(step=4)
    parent = train(changed(config, defaults__steps=16, defaults__optimizer__lr=0.01))
    fork = parent.fork(tmp_path / "fork", at=12)
    assert [version.id for version in fork.history()] == [version.id for version in parent.history()[:-1]]
    assert checksums(train(fork).location) == checksums(parent.location)
    assert (fork.verify().problems, fork.verify().notes) == ([], [])


def test_a_fork_goes_into_a_bucket_within_it_and_back(tmp_path, bucket):
    parent = train(toy_config(tmp_path / "parent"))
    inside = parent.fork(f"{bucket.url}/one", at=4, storage_options=bucket.options).fork(f"{bucket.url}/two")
    assert inside.verify().ok
    assert checksums(train(inside.fork(tmp_path / "back")).location) == checksums(parent.location)


def test_a_killed_fork_is_no_run_and_is_completed_by_forking_again(finished, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ForkStore, "_add_run_record", lambda _: (_ for _ in ()).throw(KeyboardInterrupt))
        load(finished).fork(tmp_path / "fork")
    with pytest.raises(UsageError, match="is an unfinished fork of"):
        train(changed(finished, store=tmp_path / "fork"))
    fork = load(finished).fork(tmp_path / "fork", at=8)
    assert ([stage.step for stage in fork.status()], fork.verify().ok) == ([8, 8], True)


def test_bad_requests_are_refused_and_write_nothing(tmp_path):
    parent = train(toy_config(tmp_path / "parent", steps=20))
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").write_text("mine")
    other = train(toy_config(tmp_path / "other", model={"target": f"{toys.__file__}:Line"}))
    damage(blob_file(parent.location, 4))
    before = files_of(tmp_path)
    for to, at, message in [
        ("new", 5, r"no weights for step 5\. It has them for .*step 20"),
        ("new", 16, "Step 16 of 'base' is damaged"),
        ("mine", 20, "^to: .* is not empty"),
        (other.location, 20, "is a run already"),
        ("parent/inner", 20, "lies in the run that is forked"),
        ("parent", 20, "lies in the run that is forked"),
    ]:
        with pytest.raises(UsageError, match=message):
            parent.fork(tmp_path / to, at=at)
    assert files_of(tmp_path) == before
