import shutil

import pytest
import torch
from safetensors.torch import save_file

from orchestrator import UsageError, load
from schemas.config.models import OBJECTIVES
from tests.support import base_only, blob_file, changed, checksums, files_of, train, versions_of


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    return load(trained).export(tmp_path_factory.mktemp("export"))[0]


def test_a_run_a_folder_and_a_file_give_the_same_fresh_start_from_the_ema(config, trained, exported, tmp_path):
    results = []
    for number, source in enumerate([trained["store"], exported.parent, exported]):
        store = tmp_path / str(number)
        train(base_only(config, store=store, defaults__steps=3, defaults__init_from=source))
        assert [(v.kind, v.step, v.cursor) for v in versions_of(store, "base")] == [("train", 3, 15), ("import", 0, 0)]
        assert blob_file(store, 1).read_bytes() == exported.read_bytes()
        results.append(checksums(store))
    assert results[0] == results[1] == results[2]
    assert load(tmp_path / "0").verify().ok


def test_the_source_is_needed_only_once_and_may_have_another_name_and_size(config, trained, tmp_path):
    source = shutil.copytree(trained["store"], tmp_path / "source")
    config["stages"] = [{"name": "larger", "image_size": 16, "init_from": {"path": str(source), "stage": "base"}}]
    train(changed(config, store=tmp_path / "whole", defaults__steps=4))
    train(changed(config, defaults__steps=2))
    shutil.rmtree(source)
    train(changed(config, defaults__steps=4))
    assert checksums(config["store"]) == checksums(tmp_path / "whole")


def test_a_source_that_cannot_fit_is_refused_before_anything_is_written(config, trained, exported, tmp_path):
    for overrides, message in [
        ({"defaults__init_from": tmp_path / "absent"}, "is not a run, and holds no export of 'base'"),
        ({"defaults__init_from": {"path": trained["store"], "stage": "bas"}}, "Did you mean 'base'"),
        ({"defaults__init_from": {"path": trained["store"], "stage": "sr"}}, "has in_channels 6"),
        ({"defaults__init_from": exported, "defaults__model__dims": [8, 8]}, r"block_out_channels \[8, 16\]"),
        ({"defaults__init_from": "sftp://me:hunter22@127.0.0.1/run"}, "holds a password"),
    ]:
        with pytest.raises(UsageError, match=f"init_from.*{message}"):
            train(base_only(config, **overrides))
        assert files_of(tmp_path) == {}


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: save_file({"conv_in.weight": torch.zeros(1)}, path), "do not fit"),
        (lambda path: save_file({"conv_in.weight": torch.tensor(torch.nan)}, path), "not finite"),
        (lambda path: torch.save({}, path), "cannot start from"),
    ],
)
def test_a_foreign_file_is_never_loaded_in_part(config, tmp_path, write, message):
    write(tmp_path / "weights.safetensors")
    with pytest.raises(UsageError, match=message):
        train(base_only(config, defaults__init_from=tmp_path / "weights.safetensors"))
    assert versions_of(config["store"], "base") == []


def test_weights_of_another_objective_are_warned_of(config, trained, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(OBJECTIVES, "other", OBJECTIVES["ddpm"])
    load(trained).export(tmp_path / "out")
    train(
        base_only(
            config, defaults__steps=1, defaults__init_from=tmp_path / "out", defaults__diffusion__objective="other"
        )
    )
    assert "`diffusion` (objective: ddpm, " in capsys.readouterr().err
