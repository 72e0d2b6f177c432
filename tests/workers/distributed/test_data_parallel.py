"""Three real ranks, with DDP, a sharded optimizer or a sharded model. They start once, and play every scene."""

import contextlib
import shutil

import pytest
import torch

from orchestrator import load
from schemas.errors import StoreError, UsageError
from schemas.events import GroupBroken, JobEnded, Notice, StageFailed
from tests import toys
from tests.support import (
    TINY_TRANSFORMER,
    base_only,
    blob_file,
    changed,
    checksums,
    damage,
    difference,
    numbers_with_weights,
    tensors,
    tiny_config,
    train,
    versions_of,
)
from tests.workers.distributed.ranks import on_ranks, run, script
from workers.distributed.process_group import ProcessGroup
from workers.distributed.shards import local_shard
from workers.runtime.failures import CollectiveError, machine_fault
from workers.store import RunStore, StageStore
from workers.training.trainer import Trainer

RANKS = 3
MODES = {"ddp": {}, "zero": {"shard_optimizer": True}, "fsdp": {"shard_model": True}}


def toy(name, **settings):
    targets = {"model": {"target": f"{toys.__file__}:{name}"}, "dataset": {"target": f"{toys.__file__}:Numbers"}}
    return targets | settings


# The batch of 5 is uneven on three ranks, and so is their number of micro-batches.
RECIPES = {
    "adamw": {"micro_batch_size": 1},
    "adafactor": toy("Rivals", optimizer={"kind": "adafactor", "lr": 1e-3, "warmup_steps": 0}, ema=None),
    "muon": {"optimizer": {"kind": "muon", "warmup_steps": 0}, "gradient_checkpointing": True},
    "transformer": {"model": TINY_TRANSFORMER, "optimizer": {"warmup_steps": 0, "eps": 1e-3}},
    "fp16": toy("Rivals", precision="fp16"),
    "tied": toy("Line", batch_size=6),
    "rivals": toy("Rivals", micro_batch_size=1),
    "frozen": toy("PartlyFrozen", model={"target": f"{toys.__file__}:PartlyFrozen", "options": {"moves_from": 2}}),
    "lora": toy("PartlyFrozen", lora=1),
}
ODD_MODELS = {"reentrant": toy("Checkpointed"), "alternating": toy("Alternating", micro_batch_size=1)}


class Scenes:
    """Trains in a store of each scene's own, and notes what this rank saw."""

    def __init__(self, group, folder, config):
        self.group, self.folder, self.config, self.seen = group, folder, config, {}
        self.dataset = RunStore.at(config["store"]).latest_start().dataset

    def on_rank_0(self, action):
        self.group.all_gather_object(None)
        if self.group.is_main:
            action()
        self.group.all_gather_object(None)

    def copy(self, source, name):
        if not (self.folder / name).exists():
            shutil.copytree(self.folder / source, self.folder / name)

    def play(self, name, *jobs, before_step=lambda trainer: None, like="empty", stages=(), **settings):
        def watched(trainer, batches, **options):
            before_step(trainer)
            outcome = step(trainer, batches, **options)
            state = trainer.state
            weights = torch.cat([local_shard(each.detach()).flatten() for each in state.model.parameters()])
            states = sum(bool(update.state_of(each)) for update in state.updates for each in update.parameters)
            self.seen[name] |= {"weights": weights.tolist(), "states": states}
            return outcome

        self.on_rank_0(lambda: self.copy(like, name))
        config = self.config | {"defaults": self.config["defaults"] | settings}
        link, step = script(config | {"stages": [*config["stages"], *stages]}, self.dataset, *jobs), Trainer.step
        self.seen[name] = {"heard": link.heard}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Trainer, "step", watched)
            run(self.group, self.folder / name, link)


def _play(group, finish, folder, config):
    scenes = Scenes(group, folder, config)
    for recipe, settings in RECIPES.items():
        for mode in ("ddp", "fsdp"):
            scenes.play(f"{recipe}-{mode}", 4, **settings, **MODES[mode])
        for mode in ("ddp", "zero", "fsdp") if recipe == "adamw" else ("zero", "fsdp"):
            scenes.play(f"{recipe}-{mode}-resumed", 2, **settings, **MODES[mode])
            scenes.on_rank_0(lambda: scenes.copy(f"{recipe}-{mode}-resumed", f"{recipe}-{mode}-half"))  # noqa: B023
            scenes.play(f"{recipe}-{mode}-resumed", 4, **settings, **MODES[mode])
    for name, settings in ODD_MODELS.items():
        scenes.play(name, 4, **settings)
    for recipe in ("adamw", "transformer"):
        scenes.play(f"{recipe}-bf16", 2, shard_model=True, precision="bf16", **RECIPES[recipe])
    for recipe in ("adamw", "muon", "frozen"):
        scenes.play(f"{recipe}-joined", 4, like=f"{recipe}-fsdp-half", **RECIPES[recipe])
        scenes.play(f"{recipe}-split", 4, like=f"{recipe}-zero-half", shard_model=True, **RECIPES[recipe])

    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(StageStore, "blob")
        other = [{"name": "other", "upsamples": None} | toy("Checkpointed")]
        for mode in ("zero", "fsdp"):
            scenes.play(f"turns-{mode}", 2, ("other", 1), 4, stages=other, **RECIPES["adamw"], **MODES[mode])

    scenes.on_rank_0(lambda: scenes.copy("adamw-fsdp-resumed", "damaged"))
    scenes.on_rank_0(lambda: damage(blob_file(folder / "damaged", 2, "optimizer.2")))
    scenes.play("damaged", 4, shard_model=True, **RECIPES["adamw"])

    def no_space(*_):
        raise StoreError("No space left on device")

    with pytest.MonkeyPatch.context() as patch:
        if group.rank == 2:
            patch.setattr(StageStore, "upload", no_space)
        scenes.play("full", 1, shard_model=True, **RECIPES["rivals"])

    with pytest.raises(UsageError, match=r"only some of its workers used (even|odd)"):
        scenes.play("refused", 4, shard_model=True, **ODD_MODELS["alternating"])
    with pytest.raises(UsageError, match="does not see the run"):
        store = folder / ("elsewhere" if group.rank == 1 else "refused")
        run(group, store, script(changed(config, defaults__shard_model=True), scenes.dataset, 1))

    def at_step_2(rank, action):
        return lambda trainer: action(trainer) if (group.rank, trainer.state.position.step) == (rank, 1) else None

    def poison(trainer):
        hook = trainer.state.model.conv_out.register_forward_hook(lambda *call: hook.remove() or call[2] * torch.nan)

    for mode in ("zero", "fsdp"):
        scenes.play(f"nan-{mode}", 3, before_step=at_step_2(1, poison), **MODES[mode])
    scenes.play("drift", 2, 3, before_step=at_step_2(2, lambda t: t.state.trainable["conv_out.bias"].data.add_(1e-6)))
    with contextlib.suppress(CollectiveError):
        scenes.play("death", 3, before_step=at_step_2(1, lambda _: finish(scenes.seen)))
    return scenes.seen


@pytest.fixture(scope="module")
def played(tmp_path_factory, data):
    """One worker's scenes, whose folder holds every store, and what each of the three ranks saw in theirs."""
    folder = tmp_path_factory.mktemp("ranks")
    config = base_only(tiny_config(folder / "empty", data), defaults__model__dims=[16, 16])
    train(changed(config, defaults__steps=1))
    shutil.rmtree(folder / "empty/stages")
    return Scenes(ProcessGroup("cpu"), folder, config), on_ranks(RANKS, folder, _play, folder, config)


def identical(ranks, scene):
    return all(seen[scene]["weights"] == ranks[0][scene]["weights"] for seen in ranks)


def assert_close(folder, scene, alone, before):
    """Each blob differs from one worker's by far less than it moved in the last two steps."""
    for blob in versions_of(folder / alone, "base")[0].blobs:
        ours, theirs, earlier = (tensors(folder / name, blob=blob) for name in (scene, alone, before))
        assert {name: each.shape for name, each in ours.items()} == {name: each.shape for name, each in theirs.items()}
        assert difference(ours, theirs) < difference(earlier, theirs) / 50, blob


@pytest.mark.parametrize("recipe", RECIPES)
def test_resuming_is_exact_and_a_sharded_optimizer_changes_no_file(played, recipe):
    one, ranks = played
    ddp, zero, fsdp, resumed = (
        checksums(one.folder / f"{recipe}-{name}") for name in ("ddp", "zero-resumed", "fsdp", "fsdp-resumed")
    )
    assert zero == ddp
    assert resumed == fsdp
    assert len(fsdp["base"][1]) == RANKS * len(ddp["base"][1])
    assert identical(ranks, f"{recipe}-ddp")
    assert identical(ranks, f"{recipe}-zero-resumed")


def test_ddp_resumes_exactly(played):
    assert checksums(played[0].folder / "adamw-ddp-resumed") == checksums(played[0].folder / "adamw-ddp")


@pytest.mark.parametrize("recipe", ["adamw", "transformer"])
def test_blocks_that_are_gathered_in_16_bits_give_nearly_the_same_loss(played, recipe):
    half, full = (versions_of(played[0].folder / f"{recipe}-{name}", "base")[0].loss for name in ("bf16", "fsdp-half"))
    assert half != full
    assert half == pytest.approx(full, rel=0.02)


def test_state_and_weights_are_held_once(played):
    _, ranks = played
    everything = ranks[0]["adamw-ddp"]
    for scene in ("adamw-zero-resumed", "muon-ddp", "muon-fsdp"):
        held = [seen[scene]["states"] for seen in ranks]
        assert (sum(held), min(held) > 0) == (everything["states"], True)
    held = [len(seen["adamw-fsdp"]["weights"]) for seen in ranks]
    assert sum(held) == len(everything["weights"])
    assert max(held) < 0.4 * sum(held)


@pytest.mark.parametrize("recipe", ["adamw", "adafactor", "muon", "transformer", "rivals"])
def test_three_workers_agree_with_one_and_their_checkpoints_open_on_any_number(played, recipe):
    one, _ = played
    one.play(f"{recipe}-one", 4, **RECIPES[recipe])
    one.play(f"{recipe}-gathered", 4, like=f"{recipe}-fsdp-half", shard_model=True, **RECIPES[recipe])
    others = ("joined", "split") if recipe in ("adamw", "muon") else ()
    for scene in ("ddp", "fsdp", "gathered", *others):
        assert_close(one.folder, f"{recipe}-{scene}", f"{recipe}-one", f"{recipe}-zero-half")


@pytest.mark.parametrize("name", ODD_MODELS)
def test_ddp_takes_models_whose_graph_hides_or_skips_parameters(played, name):
    one, ranks = played
    one.play(f"{name}-half", 2, **ODD_MODELS[name])
    one.play(f"{name}-one", 4, **ODD_MODELS[name])
    assert identical(ranks, name)
    assert_close(one.folder, name, f"{name}-one", f"{name}-half")


def test_a_sharded_checkpoint_is_verified_exported_rolled_back_and_started_from(played, tmp_path):
    one, _ = played
    config = changed(one.config, store=shutil.copytree(one.folder / "adamw-fsdp-resumed", tmp_path / "run"))
    sharded, average = load(config), tensors(config["store"], blob="ema")
    assert sharded.verify().ok
    assert difference(sharded.model("base").state_dict(), average) == 0
    train(changed(one.config, store=tmp_path / "tuned", defaults__steps=1, defaults__init_from=config["store"]))
    first = versions_of(tmp_path / "tuned", "base")[-1]
    (exported,) = sharded.export(tmp_path / "export", format="safetensors")
    assert blob_file(tmp_path / "tuned", first.number).read_bytes() == exported.read_bytes()
    sharded.rollback("base", version=1)
    assert checksums(config["store"]) == checksums(one.folder / "adamw-fsdp-half")
    damage(blob_file(config["store"], 3, "ema.1"))
    assert not sharded.verify().ok


@pytest.mark.parametrize(("mode", "unbroken"), [("zero", "adamw-ddp"), ("fsdp", "adamw-fsdp")])
def test_a_stage_takes_its_next_turn_from_memory(played, mode, unbroken):
    assert checksums(played[0].folder / f"turns-{mode}") == checksums(played[0].folder / unbroken)


def test_damage_to_one_ranks_file_sends_all_back_to_the_checkpoint_before(played):
    one, _ = played
    assert [version.number for version in versions_of(one.folder / "damaged", "base")] == [3, 1]
    assert checksums(one.folder / "damaged") == checksums(one.folder / "adamw-fsdp")


def test_nothing_is_committed_or_left_if_one_rank_cannot_save(played):
    one, ranks = played
    (failed,) = [event for event in ranks[0]["full"]["heard"] if isinstance(event, StageFailed)]
    assert failed.failure.kind == "store"
    assert (versions_of(one.folder / "full", "base"), numbers_with_weights(one.folder / "full")) == ([], [])


@pytest.mark.parametrize("mode", ["zero", "fsdp"])
def test_a_nan_on_one_rank_is_skipped_on_all(played, mode):
    one, ranks = played
    assert mode == "fsdp" or identical(ranks, f"nan-{mode}")
    assert [(v.step, v.skipped_steps) for v in versions_of(one.folder / f"nan-{mode}", "base")] == [(3, 1)]


def test_ranks_that_have_drifted_apart_are_noticed_and_brought_together(played):
    _, ranks = played
    notices = [event.text for event in ranks[0]["drift"]["heard"] if isinstance(event, Notice)]
    assert [text.partition(",")[0] for text in notices] == ["base: its workers' weights differ at step 2"]
    assert identical(ranks, "drift")


def test_the_survivors_of_a_death_do_not_blame_the_job(played):
    _, ranks = played
    for heard in (ranks[0]["death"]["heard"], ranks[2]["death"]["heard"]):
        assert isinstance(heard[-1], GroupBroken)
        assert not any(isinstance(event, JobEnded) for event in heard)


def test_a_failing_gpu_is_worth_a_retry_and_a_bug_is_not():
    assert machine_fault(RuntimeError("CUDA error: uncorrectable ECC error encountered\nmore")).startswith(
        "a GPU failed"
    )
    for text in ("CUDA error: device-side assert triggered", "CUDA error: out of memory", "shapes do not match"):
        assert machine_fault(RuntimeError(text)) is None
