"""Frozen parameters are stored once, and every reader of a checkpoint still gets the whole model."""

import pytest
import safetensors.torch
import torch
from torch import nn

from orchestrator import RunError, UsageError, load
from tests import toys
from tests.support import (
    TINY_TRANSFORMER,
    base_only,
    blob_file,
    changed,
    checksums,
    damage,
    numbers_with_weights,
    tensors,
    train,
    versions_of,
)
from tests.toys import toy_config
from workers.checkpoint.snapshot import Tensors


def frozen_config(store, **options):
    model = {"target": f"{toys.__file__}:PartlyFrozen", "options": options}
    return toy_config(store, {"name": "base", "model": model}, steps=12, steps_per_job=2, keep={"last": 2})


def stored_names(store, blob):
    return set(Tensors.load(blob_file(store, versions_of(store, "base")[0].number, blob)).by_name())


def test_only_step_0_holds_them_and_it_outlives_gc_and_a_rollback(tmp_path):
    config = frozen_config(tmp_path / "run")
    run = train(config)
    assert (
        stored_names(config["store"], "weights") == stored_names(config["store"], "ema") == {"head.weight", "head.bias"}
    )
    assert sorted(versions_of(config["store"], "base")[-1].files) == ["optimizer", "weights"]
    run.rollback()
    train(config).gc()
    assert numbers_with_weights(config["store"])[0] == 1
    assert run.verify().ok
    train(changed(config, store=tmp_path / "unbroken"))
    assert checksums(config["store"]) == checksums(tmp_path / "unbroken")
    (file,) = run.export(tmp_path / "out")
    torch.testing.assert_close(safetensors.torch.load_file(file), run.model("base").state_dict(), rtol=0, atol=0)


def test_a_run_does_not_depend_on_build_giving_the_same_frozen_values_again(tmp_path):
    config = frozen_config(tmp_path / "run")
    first = train(changed(config, defaults__steps=4)).model("base").body.weight
    assert torch.equal(train(changed(config, seed=1)).model("base").body.weight, first)


def test_one_that_the_stage_writes_into_is_saved_from_then_on(tmp_path):
    config = frozen_config(tmp_path / "run", moves_from=5)
    train(changed(config, defaults__steps=4))
    assert "body.bias" not in stored_names(config["store"], "weights")
    train(changed(config, defaults__steps=8))
    train(config)
    assert stored_names(config["store"], "weights") == {"head.weight", "head.bias", "body.bias"}
    train(changed(config, store=tmp_path / "unbroken"))
    assert checksums(config["store"]) == checksums(tmp_path / "unbroken")


def test_a_run_whose_checkpoints_hold_everything_goes_on_without_them(tmp_path):
    config = frozen_config(tmp_path / "run")
    train(changed(frozen_config(tmp_path / "run", freezes=False), defaults__steps=4))
    body = tensors(config["store"])["body.weight"]
    run = train(config)
    run.gc()
    assert "body.weight" not in stored_names(config["store"], "weights")
    assert torch.equal(run.model("base").body.weight, body)


def test_damage_to_them_is_found_and_never_trained_over(tmp_path):
    config = frozen_config(tmp_path / "run")
    train(changed(config, defaults__steps=4))
    damage(blob_file(config["store"], 1))
    assert not load(config).verify().ok
    with pytest.raises(RunError, match="no earlier checkpoint is undamaged"):
        train(config)


def test_lora_adapts_a_custom_model_and_is_merged_on_export(tmp_path):
    config = changed(frozen_config(tmp_path / "run", freezes=False), defaults__lora={"rank": 1, "targets": "body"})
    run = train(config)
    assert stored_names(config["store"], "weights") == {"body.lora_A.default.weight", "body.lora_B.default.weight"}
    (file,) = run.export(tmp_path / "out")
    plain = nn.Sequential()
    plain.body, plain.head = nn.Linear(1, 64), nn.Linear(64, 1)
    plain.load_state_dict(safetensors.torch.load_file(file))
    inputs = torch.linspace(-1, 1, 5)[:, None]
    torch.testing.assert_close(plain(inputs), run.model("base")(inputs))
    assert not torch.allclose(plain(inputs), run.model("base", at=0)(inputs))


def test_lora_starts_from_another_run_and_then_needs_it_no_more(config, tmp_path):
    config["defaults"]["model"] = TINY_TRANSFORMER
    config = base_only(config, defaults__steps=4)
    source = train(changed(config, store=tmp_path / "source")).sample("a red dot")
    with pytest.raises(UsageError, match="lora: would freeze an untrained network"):
        train(changed(config, defaults__lora=2))
    config = changed(config, defaults__lora=2, defaults__init_from=tmp_path / "source", preview={"count": 1})
    train(config)
    (tmp_path / "source").rename(tmp_path / "gone")
    run = train(changed(config, defaults__steps=30))
    assert run.sample("a red dot", at=0) == source != run.sample("a red dot")
    assert all(".lora_" in name for name in stored_names(config["store"], "ema"))
    with pytest.raises(UsageError, match=r"lora\.rank: is 3"):
        train(changed(config, defaults__lora=3))
