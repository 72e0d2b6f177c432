"""Tests runs whose store is moved or sent, without the config, code, encoder and data that it was trained with."""

import shutil

import numpy as np
import pytest

from orchestrator import RunError, UsageError, load
from orchestrator.startup import relocation
from tests.minio import SECRET
from tests.support import base_only, cascade, changed, checksums, damage, files_of, train, write_config

STAGE = """\
from helper import SCALE

from orchestrator import DiffusionStage


class Scaled(DiffusionStage):
    def loss(self, *arguments, **options):
        return SCALE * super().loss(*arguments, **options)
"""


@pytest.fixture
def project(tmp_path, data, encoder, config):
    """A folder with a config, its data, a local encoder and the code of a stage."""
    (folder := tmp_path / "project").mkdir()
    shutil.copytree(data, folder / "data")
    shutil.copytree(encoder, folder / "t5")
    (folder / "t5/notes.txt").write_text("no part of the model")
    (folder / "scaled.py").write_text(STAGE)
    (folder / "helper.py").write_text("SCALE = 2\n")
    config = base_only(config, store="run", data__path="data", text__encoder="t5", defaults__steps=2)
    config["stages"][0]["model"] = {"target": "scaled.py:Scaled", "options": config["defaults"].pop("model")}
    write_config(folder / "cascade.yaml", config)
    return folder


def picture(run):
    return np.asarray(run.sample("a red dot")[0])


def sent(project):
    store = (project / "run").rename(project.parent / "received")
    shutil.rmtree(project)
    return store


def test_a_store_alone_samples_exports_and_trains_on_to_the_same_weights(project, tmp_path):
    train(project / "cascade.yaml", overrides={"store": str(tmp_path / "whole"), "defaults.steps": 4})
    expected = picture(train(project / "cascade.yaml"))
    store = sent(project)
    assert not list(store.rglob("notes.txt"))

    for command in (("sample", store, "a dot", "--out", tmp_path / "out"), ("train", store)):
        assert "--trust-code" in cascade(*command, expect=2).stderr
    run = load(store, trust_code=True)
    assert np.array_equal(picture(run), expected)
    assert run.verify().ok
    assert run.export(tmp_path / "export")

    cascade("train", store, "--trust-code", "--set", "defaults.steps=4")
    assert checksums(store) == checksums(tmp_path / "whole")
    again = store.rename(tmp_path / "again")
    assert picture(load(again, trust_code=True)).shape == (8, 8, 3)


def test_a_store_in_a_bucket_needs_only_its_url_and_keys(project, minio, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    url = minio.new_store()
    expected = picture(train(project / "cascade.yaml", overrides={"store": url, "storage_options": minio.options}))
    shutil.rmtree(project)
    assert np.array_equal(picture(load(url, storage_options=minio.options, trust_code=True)), expected)
    keys = {f"storage_options.{key}": value for key, value in minio.options.items()}
    assert train(url, overrides=keys | {"stages.base.steps": 3}, trust_code=True).status()[0].step == 3


def test_a_finished_run_has_nothing_to_do_by_its_store(evaluated):
    before = files_of(evaluated["store"]).keys()
    assert "Nothing to do" in cascade("train", evaluated["store"]).stdout
    assert files_of(evaluated["store"]).keys() == before


def test_a_project_that_has_moved_trains_with_its_own_code_and_images(project, tmp_path):
    train(project / "cascade.yaml")
    moved = project.rename(tmp_path / "moved")
    (moved / "helper.py").write_text("SCALE = 2\nprint('edited')\n")
    (moved / "data/000.png").unlink()
    said = cascade("train", moved / "run", "--trust-code", "--set", "defaults.steps=3").stdout
    assert "edited" in said
    assert "the data (24 -> 23 training images)" in said


def test_an_encoder_too_large_to_copy_is_found_if_it_has_moved_along(project, tmp_path, monkeypatch):
    monkeypatch.setattr(relocation, "_MAX_COPY_BYTES", 1000)
    expected = picture(train(project / "cascade.yaml"))
    moved = project.rename(tmp_path / "moved")
    assert np.array_equal(picture(load(moved / "run", trust_code=True)), expected)
    damage(moved / "t5/model.safetensors")
    with pytest.raises(UsageError, match="have changed since the run began"):
        picture(load(moved / "run", trust_code=True))
    with pytest.raises(UsageError, match=r"the run needs .*t5, which is gone"):
        picture(load(sent(moved), trust_code=True))


def test_the_copy_stands_in_for_an_encoder_that_was_overwritten_and_is_verified(project):
    run = train(project / "cascade.yaml")
    expected = picture(run)
    damage(project / "t5/model.safetensors")
    assert np.array_equal(picture(run), expected)
    for path in [*project.glob("run/models/*/model.safetensors"), *project.glob("run/code/*.json")]:
        damage(path)
    assert len(run.verify().problems) == 2


def test_code_stays_out_of_the_store_on_request_or_if_it_holds_a_credential(project, tmp_path, monkeypatch, capsys):
    train(project / "cascade.yaml", overrides={"self_contained": False})
    assert not {"code", "models"} & {path.name for path in (project / "run").iterdir()}

    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    (project / "helper.py").write_text(f"SCALE = 2\nKEY = {SECRET!r}\n")
    train(project / "cascade.yaml", overrides={"defaults.steps": 3})
    assert "helper.py holds one of the run's credentials" in capsys.readouterr().err
    assert not any(SECRET.encode() in data for data in files_of(project / "run").values())


def test_a_finished_run_gets_the_copies_that_it_lacks(project):
    train(project / "cascade.yaml", overrides={"self_contained": False})
    expected = picture(train(project / "cascade.yaml"))
    assert np.array_equal(picture(load(sent(project), trust_code=True)), expected)


def test_absent_shared_data_are_not_damage_but_damaged_ones_are(config, tmp_path):
    config = base_only(config, store=tmp_path / "a/run", data__prepared=tmp_path / "a/shared", defaults__steps=1)
    train(config)
    moved = (tmp_path / "a").rename(tmp_path / "b")
    assert (load(moved / "run").verify().ok, load(moved / "run").verify().unchecked) == (True, [])
    damage(next(moved.glob("shared/data/shards/*")))
    assert not load(moved / "run").verify().ok

    shutil.rmtree(moved / "shared")
    said = cascade("verify", moved / "run").stdout
    assert "Not checked: the shared prepared data" in said
    assert "Damaged" not in said
    with pytest.raises(RunError, match="prepared data are not in"):
        load(moved / "run").evaluate()


def test_a_folder_that_is_no_run_is_refused(config, tmp_path):
    with pytest.raises(UsageError, match=r"There is no run at .* Give a config file"):
        train(tmp_path)
    with pytest.raises(UsageError, match=r'overrides\["store"\]'):
        train(tmp_path, overrides={"store": changed(config)["store"]})
