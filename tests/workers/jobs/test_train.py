"""A stage's weights are a function of config, data and step; and no bad state is published."""

import shutil

import pytest
import torch

from orchestrator import RunError, load
from schemas.errors import StoreError
from tests.support import base_only, changed, checksums, difference, tensors, train, versions_of
from workers.checkpoint.snapshot import Tensors
from workers.stages.diffusion import DiffusionStage
from workers.store import RunStore, StageStore
from workers.training.state import TrainState
from workers.training.trainer import Trainer

RECIPES = {
    "adafactor": {"optimizer": {"kind": "adafactor", "lr": 1e-3, "warmup_steps": 0, "schedule": "inverse_sqrt"}},
    "muon": {"optimizer": {"kind": "muon", "warmup_steps": 0, "weight_decay": 0.1}},
    "bf16": {"precision": "bf16", "ema": None},
    "fp16": {"precision": "fp16", "micro_batch_size": 3},
    "the rest": {
        "model": {"dims": [8, 16], "attention": [False, True], "dropout": 0.2},
        "gradient_checkpointing": True,
        "ema": {"every": 2},
        "diffusion": {"min_snr_gamma": 5, "prediction": "epsilon"},
        "optimizer": {"warmup_steps": 1, "schedule": "step", "milestones": [4], "weight_decay": 0.1},
    },
}


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_raising_steps_later_equals_asking_for_them_at_first(config, tmp_path, recipe, device):
    config = base_only(config, defaults=config["defaults"] | recipe, device=device, deterministic=device == "cuda")
    train(changed(config, store=tmp_path / "whole", defaults__steps=6))
    train(changed(config, defaults__steps=3))
    halfway = checksums(config["store"])
    train(changed(config, defaults__steps=6))
    assert checksums(config["store"]) == checksums(tmp_path / "whole")
    assert checksums(config["store"])["base"][1]["weights"] != halfway["base"][1]["weights"]


def test_accumulation_and_checkpointing_agree_with_one_pass_to_rounding(config, tmp_path):
    config = changed(config, defaults__steps=6)
    train(config)
    train(
        changed(config, store=tmp_path / "split", defaults__micro_batch_size=2, defaults__gradient_checkpointing=True)
    )
    train(changed(config, store=tmp_path / "other", defaults__batch_size=4))
    for stage in ("base", "sr"):
        whole, split, other = (tensors(tmp_path / name, stage) for name in ("run", "split", "other"))
        assert difference(whole, split) < difference(whole, other) / 100


def test_checkpointing_recomputes_the_same_dropout_masks(config, tmp_path):
    config = base_only(config, defaults__steps=3, defaults__model__dropout=0.2)
    train(config)
    train(changed(config, store=tmp_path / "recomputed", defaults__gradient_checkpointing=True))
    train(changed(config, store=tmp_path / "without", defaults__model__dropout=0))
    plain, recomputed, without = (tensors(tmp_path / name) for name in ("run", "recomputed", "without"))
    assert difference(plain, recomputed) < difference(plain, without) / 100


def test_stages_of_different_precision_share_a_process(config, tmp_path):
    config = changed(config, defaults__steps=4, defaults__steps_per_job=2)
    train(changed(config, store=tmp_path / "mixed", stages__base__precision="bf16"))
    train(config)
    mixed, plain = checksums(tmp_path / "mixed"), checksums(config["store"])
    assert mixed["sr"] == plain["sr"]
    assert mixed["base"] != plain["base"]


def poison(monkeypatch, positions, stage="base", factor=torch.nan):
    losses = DiffusionStage.loss

    def poisoned(self, unet, batch):
        hit = self.config.name == stage and batch.positions[0] in positions
        return losses(self, unet, batch) * (factor if hit else 1)

    monkeypatch.setattr(DiffusionStage, "loss", poisoned)


def test_the_fp16_scale_is_saved_and_resumed(config, monkeypatch):
    config = base_only(config, defaults__precision="fp16")
    poison(monkeypatch, [0], factor=1e6)
    for steps in (1, 2):
        train(changed(config, defaults__steps=steps))
    assert [version.scaler["scale"] for version in versions_of(config["store"], "base")] == [32768, 32768]


def test_the_gradient_is_clipped(config):
    train(base_only(config, defaults__steps=1, defaults__optimizer={"clip": 0.01, "betas": [0, 0.99]}))
    moments = [
        t.flatten() for name, t in tensors(config["store"], blob="optimizer").items() if name.endswith("exp_avg")
    ]
    assert torch.cat(moments).norm().item() == pytest.approx(0.01, rel=1e-3)


def test_a_non_finite_step_is_skipped_and_counted(config, monkeypatch, capsys):
    poison(monkeypatch, [10])
    train(base_only(config, defaults__steps=5))
    (version,) = versions_of(config["store"], "base")
    metrics = RunStore.at(config["store"]).stage("base").metrics(version)
    assert (version.skipped_steps, version.nonfinite_streak) == (1, 0)
    assert [step.step for step in metrics if step.loss is None] == [3]
    assert "skipped 1 of 5 steps" in capsys.readouterr().err


def test_a_diverging_stage_fails_alone_and_keeps_its_good_version(config, monkeypatch):
    poison(monkeypatch, range(25, 1000))
    with pytest.raises(RunError, match=r"'base' failed, and is saved at step 5: it diverged.*optimizer\.lr"):
        train(changed(config, defaults__steps=10, defaults__steps_per_job=5, defaults__max_skipped_steps=3))
    assert [(s.step, s.state) for s in load(config).status()] == [(5, "failed"), (10, "done")]


def test_a_loss_that_is_never_finite_is_not_blamed_on_the_rate(config, monkeypatch):
    poison(monkeypatch, range(1000))
    with pytest.raises(RunError, match=r"from step 1, .*Check its data") as failure:
        train(base_only(config, defaults__steps=10, defaults__max_skipped_steps=3))
    assert "optimizer.lr" not in str(failure.value)
    assert [verdict.kind for verdict in load(config).status()[0].diagnosis] == ["failed"]


def test_non_finite_weights_are_never_published(config, monkeypatch):
    snapshot = TrainState.snapshot
    bad = {"ema": Tensors({"w": torch.tensor(torch.inf)})}
    monkeypatch.setattr(TrainState, "snapshot", lambda self, *_, **__: snapshot(self) | bad)
    with pytest.raises(RunError, match="not published"):
        train(base_only(config, defaults__steps=2))
    assert versions_of(config["store"], "base") == []


def test_nothing_is_committed_on_top_of_a_failed_upload(config, monkeypatch):
    commit = StageStore.commit

    def fill_the_disk(self, draft, *rest):
        if draft.number == 2:
            raise StoreError("No space left on device")
        return commit(self, draft, *rest)

    monkeypatch.setattr(StageStore, "commit", fill_the_disk)
    with pytest.raises(RunError, match=r"saved at step 2: .*No space left"):
        train(base_only(config, defaults__steps_per_job=2))
    assert [version.step for version in versions_of(config["store"], "base")] == [2]


def commit_lost(monkeypatch, numbers, **fields):
    """Has another writer publish the same state just before this writer does."""
    commit = StageStore.commit

    def rival_first(self, draft, files, metrics):
        if draft.number in numbers:
            rival = draft.model_copy(update={"nonce": "beef", **fields})
            shutil.copytree(*(self._files.location(self._blob_folder(each.id)) for each in (draft, rival)))
            commit(self, rival, files, metrics)
        return commit(self, draft, files, metrics)

    monkeypatch.setattr(StageStore, "commit", rival_first)


def test_a_writer_that_loses_a_race_continues_from_the_winner(config, trained, monkeypatch):
    commit_lost(monkeypatch, [2])
    train(base_only(config, defaults__steps_per_job=4))
    versions = versions_of(config["store"], "base")
    assert [version.step for version in versions] == [20, 16, 12, 8, 4]
    assert versions[2].parent.nonce == "beef"
    assert checksums(config["store"])["base"] == checksums(trained["store"])["base"]


@pytest.mark.parametrize(
    ("numbers", "fields", "message"),
    [
        (range(99), {}, r"another writer \(process \d+ on .*3 times in a row"),
        ([1], {"recipe": "x"}, "different settings"),
    ],
)
def test_a_writer_stops_if_it_keeps_losing_or_the_winner_has_other_settings(
    config, monkeypatch, numbers, fields, message
):
    commit_lost(monkeypatch, numbers, **fields)
    with pytest.raises(RunError, match=message):
        train(base_only(config, defaults__steps_per_job=2))


def test_stages_that_take_turns_do_not_read_back_what_they_hold(config, monkeypatch):
    monkeypatch.delattr(StageStore, "blob")
    train(changed(config, defaults__steps=6, defaults__steps_per_job=2))
    assert len(versions_of(config["store"], "sr")) == 3


def test_a_stage_leaves_the_device_before_the_next_one_arrives_and_is_built_once(config, monkeypatch):
    step, trainers, held = Trainer.step, {}, []

    def watched(self, *arguments, **options):
        for other in trainers.keys() - {self}:
            tensors = [tensor for blob in other.state.state_dict().values() for tensor in blob.values()]
            held.extend(tensor.untyped_storage().nbytes() for tensor in tensors)
        trainers[self] = None
        return step(self, *arguments, **options)

    monkeypatch.setattr(Trainer, "step", watched)
    train(changed(config, defaults__steps=4, defaults__steps_per_job=2))
    assert len(trainers) == 2
    assert max(held) < 1024
