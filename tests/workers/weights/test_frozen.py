import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator import RunError, UsageError, load
from orchestrator.driver import stage_tracker as dependencies
from schemas.records.run import rounds_before
from tests.support import (
    blob_file,
    changed,
    checksums,
    damage,
    draft_after,
    make_start,
    numbers_with_weights,
    tensors,
    train,
    versions_of,
    write_config,
)
from tests.toys import notes, toy_config
from workers.checkpoint.snapshot import Tensors
from workers.stages.diffusion import DiffusionStage
from workers.store import RunStore
from workers.store.retention import still_needed


def mutual(store, **defaults):
    stages = [
        {"name": "a", "needs": ["b"], "steps": 12, "steps_per_job": 3},
        {"name": "b", "needs": {"a": "raw"}, "steps": 4, "steps_per_job": 1},
    ]
    return toy_config(store, *stages, **defaults)


def given_steps(store, stage, other):
    return [version.needs[other].step for version in reversed(versions_of(store, stage)) if version.needs]


def test_each_job_gets_the_weights_of_sequential_training_and_records_them(tmp_path):
    store, logs = tmp_path / "run", {name: tmp_path / name for name in "ab"}
    config = mutual(store, keep={"last": "all"})
    train(changed(config, **{f"stages__{name}__model": {"options": {"log": str(log)}} for name, log in logs.items()}))
    assert (given_steps(store, "a", "b"), given_steps(store, "b", "a")) == ([0, 1, 2, 3], [3, 6, 9, 12])
    for name, other, blob in (("a", "b", "ema"), ("b", "a", "weights")):
        latest = versions_of(store, name)[0]
        file = blob_file(store, latest.needs[other].version.number, blob, other)
        assert notes(logs[name])[-1]["seen"] == {other: Tensors.load(file).tensors["last.bias"].item()}


@settings(max_examples=60)
@given(st.data())
def test_the_needed_step_is_where_a_stage_stands_when_all_take_turns(data):
    stages = [
        {"name": f"s{n}", "steps": data.draw(st.integers(1, 9)), "steps_per_job": data.draw(st.integers(1, 4))}
        for n in range(3)
    ]
    late, early = data.draw(st.permutations(range(3)))[:2]
    stages[late]["after"] = data.draw(st.sampled_from([[], [f"s{early}"]]))
    start = make_start(toy_config("run", *stages))
    steps, rounds = dict.fromkeys(start.plans, 0), dict.fromkeys(start.plans, 0)
    for round_ in range(1, 19):
        for name, plan in start.plans.items():
            if round_ > rounds_before(start.config, start.plans, name) and steps[name] < plan.steps:
                rounds[name] += 1
                others = {other: step for other, step in steps.items() if other != name}
                assert {other: start.needed_step(name, rounds[name], other) for other in others} == others
                steps[name] = plan.end_of_round(rounds[name])
    assert steps == {name: plan.steps for name, plan in start.plans.items()}


def test_mid_job_checkpoints_damage_and_more_steps_change_no_weight(tmp_path):
    train(mutual(tmp_path / "whole"))
    config = mutual(tmp_path / "parts", save_every=1e-9, keep={"last": 5})
    train(changed(config, stages__a__steps=9, stages__b__steps=3))
    for number in (9, 8, 7, 6):  # back into an earlier round
        damage(blob_file(config["store"], number, "optimizer", "a"))
    train(config)
    assert checksums(tmp_path / "parts") == checksums(tmp_path / "whole")


def test_checkpoints_are_kept_only_while_a_lagging_stage_needs_them(tmp_path, capsys):
    def one_way(store):
        return toy_config(store, {"name": "a"}, {"name": "b", "needs": "a"}, steps=8, steps_per_job=1, keep={"last": 2})

    train(one_way(tmp_path / "whole"))
    config = one_way(tmp_path / "lagging")
    train(config, stages=["a"])
    load(config).gc()
    assert numbers_with_weights(config["store"], "a") == list(range(1, 9))
    train(config, stages=["b"]).gc()
    assert checksums(config["store"]) == checksums(tmp_path / "whole")
    best = {min((v for v in load(config).history() if v.stage == name), key=lambda v: v.loss).number for name in "ab"}
    assert set(numbers_with_weights(config["store"], "a")) == {7, 8} | best  # the best of 'b' needs that of its round
    assert capsys.readouterr().err == ""


def test_an_import_is_kept_for_a_stage_that_needs_a_step_before_it(tmp_path):
    start = make_start(toy_config(tmp_path / "run", {"name": "a", "steps": 1000}, {"name": "b", "needs": "a"}))
    is_needed = still_needed(RunStore.at(str(tmp_path / "run")), start, "a")
    assert is_needed(draft_after(None, "0", kind="import", step=700))
    assert not is_needed(draft_after(None, "0", step=704, round=176))


def test_a_stage_added_late_gets_the_nearest_kept_checkpoint_with_a_warning(tmp_path, capsys):
    config = toy_config(tmp_path / "run", {"name": "a"}, steps=4, steps_per_job=1, keep={"last": 2})
    train(config)
    train(config | {"stages": [{"name": "a"}, {"name": "b", "needs": "a"}]})
    assert given_steps(config["store"], "b", "a") == [3, 3, 3, 4]
    assert "'b' needs 'a' at step 1, whose weights are no longer there" in capsys.readouterr().err


def test_a_stage_that_has_stopped_early_is_taken_as_it_ended(tmp_path):
    config = changed(
        mutual(tmp_path / "run"),
        evaluation={"validation_examples": 6},
        defaults__dataset__validation={"held": {}},
        stages__b__early_stopping={"metric": "closeness", "patience": 1, "min_delta": 99},
    )
    train(config)
    assert given_steps(config["store"], "a", "b") == [0, 1, 2, 2]
    train(changed(config, stages__a__steps=15), stages=["a"])
    assert given_steps(config["store"], "a", "b")[-1] == 2


def test_a_later_phase_starts_from_the_final_ema_of_an_earlier_one(tmp_path):
    stages = [{"name": "tuned", "init_from": {"stage": "first"}}, {"name": "first"}]
    train(toy_config(tmp_path / "run", *stages, keep={"last": "all"}))
    started, ended = (
        Tensors.load(blob_file(tmp_path / "run", 1, stage="tuned")),
        tensors(tmp_path / "run", "first", "ema"),
    )
    torch.testing.assert_close(started.by_name(), ended, rtol=0, atol=0)


def test_a_stage_fails_with_the_one_that_it_needs(tmp_path):
    config = changed(mutual(tmp_path / "run"), stages__b__model={"options": {"fails_at": 2}})
    with pytest.raises(RunError, match="'a' failed, and is saved at step 6: it needs 'b' at step 2"):
        train(config)


def test_a_stage_does_not_wait_for_ever_for_one_that_nobody_trains(tmp_path, monkeypatch):
    monkeypatch.setattr(dependencies, "_ABANDONED_TIMEOUT_SECONDS", 0.1)
    with pytest.raises(UsageError, match=r"saved at step 3: it needs 'b' at step 1.*Add .b. to `stages`"):
        train(mutual(tmp_path / "run"), stages=["a"])


def test_two_commands_wait_for_each_others_checkpoints(tmp_path, launch, monkeypatch):
    monkeypatch.setattr(dependencies, "_POLL_SECONDS", 0.05)
    train(mutual(tmp_path / "whole"))
    other = launch("train", write_config(tmp_path / "cascade.yaml", mutual(tmp_path / "run")), "--stage", "b")
    train(mutual(tmp_path / "run"), stages=["a"])
    assert other.wait(120) == 0
    assert checksums(tmp_path / "run") == checksums(tmp_path / "whole")


def test_an_upsampler_trains_on_a_share_of_inputs_that_the_base_has_redrawn(config, trained, monkeypatch):
    errors, changes = DiffusionStage._errors, []

    def watched(self, unet, batch, timesteps, low):
        if low is not None:
            changes.extend((low - batch.low_resolution).abs().mean(dim=(1, 2, 3)).tolist())
        return errors(self, unet, batch, timesteps, low)

    monkeypatch.setattr(DiffusionStage, "_errors", watched)
    config = changed(config, defaults__steps_per_job=10, defaults__diffusion={"redraw_share": 0.5})
    train(config)
    assert 35 < sum(change > 0 for change in changes) < 65
    assert max(changes) < 0.5
    assert given_steps(config["store"], "sr", "base") == [10, 20]
    assert checksums(config["store"])["base"] == checksums(trained["store"])["base"]
