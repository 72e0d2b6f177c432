import functools
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn

import orchestrator
from orchestrator import RunError, Stage, Update, UsageError, plan
from tests import toys
from tests.support import base_only, changed, checksums, files_of, stored_scores, tensors, train, versions_of
from tests.toys import Line, notes, toy_config
from workers.store import RunStore


def step_metrics(store, stage="base"):
    stage = RunStore.at(str(store)).stage(stage)
    return [step for version in reversed(list(stage.lineage())) for step in stage.metrics(version)]


@pytest.mark.parametrize("settings", [{}, {"micro_batch_size": 3, "precision": "fp16"}, {"micro_batch_size": "auto"}])
def test_ordinary_model_code_resumes_exactly(tmp_path, settings):
    train(toy_config(tmp_path / "whole", steps_per_job=8, **settings))
    for steps in (3, 8):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(steps)
        train(toy_config(tmp_path / "parts", steps=steps, steps_per_job=2, **settings) | {"evaluation": {}})
    assert checksums(tmp_path / "whole") == checksums(tmp_path / "parts")
    train(toy_config(tmp_path / "other", **settings) | {"seed": 1})
    assert checksums(tmp_path / "whole") != checksums(tmp_path / "other")


def test_the_callers_generators_go_on_undisturbed(tmp_path):
    def draws(between):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(7)
        between()
        return random.random(), np.random.rand(), torch.rand(()).item()

    assert draws(lambda: train(toy_config(tmp_path / "run")).sample()) == draws(lambda: None)


def test_updates_take_turns_each_with_its_own_groups_rate_and_schedule(tmp_path):
    optimizer = {"lr": 1, "warmup_steps": 0, "clip": None, "schedule": "step", "milestones": [2], "gamma": 0.5}
    for steps in (3, 4):
        train(toy_config(tmp_path / "run", model=toys.Pair, optimizer=optimizer, steps=steps))
    weights, ema = ({k: v.item() for k, v in tensors(tmp_path / "run", blob=b).items()} for b in ("weights", "ema"))
    assert weights == {"a.weight": 3, "a.bias": 1.5, "b.weight": 0.375, "b.bias": 0.375}
    assert {name for name in weights if ema[name] != weights[name]} == {"a.weight", "a.bias"}
    first, second, *_ = step_metrics(tmp_path / "run")
    assert first.metrics == {"a/loss": 0, "a/a_bias": 0}
    assert second.metrics == {"a/loss": -1.5, "a/a_bias": 0.5, "b/loss": -3, "b/a_bias": 1}
    assert second.loss == -4.5


def test_each_epoch_has_every_example_once_in_batches_of_their_own_shape(tmp_path):
    log = tmp_path / "log"
    config = toy_config(tmp_path / "run", {"name": "base", "epochs": 2}, batch_size=5, micro_batch_size=3)
    train(changed(config, defaults__model__options={"log": log}))
    numbers = [number for line in notes(log) for number in line["numbers"]]
    assert sorted(numbers[:20]) == sorted(numbers[20:]) == list(range(20))
    assert numbers[:20] != numbers[20:]
    assert len({line["width"] for line in notes(log)}) > 1
    means = [step.metrics["number"] for step in step_metrics(tmp_path / "run")]
    assert means == pytest.approx(np.reshape(numbers, (-1, 5)).mean(axis=1))


def test_loading_in_processes_changes_no_weight(tmp_path):
    train(toy_config(tmp_path / "here"))
    train(toy_config(tmp_path / "there", dataset={"target": lambda: toys.Numbers(), "workers": 1}))
    assert checksums(tmp_path / "here") == checksums(tmp_path / "there")


def test_a_skipped_step_leaves_no_nan_in_a_buffer(tmp_path):
    train(changed(toy_config(tmp_path / "run"), defaults__model__options={"poisoned": [2, 4]}))
    assert [step.step for step in step_metrics(tmp_path / "run") if step.loss is None] == [2, 4]
    assert tensors(tmp_path / "run")["norm.num_batches_tracked"] == 6


def test_callbacks_follow_backward_step_and_publish(tmp_path):
    log = tmp_path / "log"
    callbacks = [{"target": toys.Watcher, "options": {"log": log}}]
    config = toy_config(tmp_path / "run", steps=2, steps_per_job=1, callbacks=callbacks, micro_batch_size=3)
    train(config)
    assert [(n["hook"], n["step"]) for n in notes(log)] == [
        (h, s) for s in (1, 2) for h in ("backward", "step", "publish")
    ]
    bias = tensors(tmp_path / "run")["last.bias"].item()
    assert notes(log)[-1]["bias"] == step_metrics(tmp_path / "run")[-1].metrics["bias"] == bias
    train(changed(config, store=tmp_path / "scaled", defaults__precision="fp16", defaults__steps=8))
    finite = [n["grad"] for n in notes(log)[6:] if n["hook"] == "backward" and np.isfinite(n["grad"])]
    assert 0 < max(map(abs, finite)) < 100


def test_nothing_outside_the_saved_state_outlasts_a_job(tmp_path):
    class Counting(torch.optim.SGD):
        def step(self, closure=None):
            group = self.param_groups[0]
            group["count"] = group.get("count", 0) + 1
            group["lr"] /= group["count"]
            super().step()

    class Meddling(Line):
        def build(self):
            model = super().build()
            model.scripted = torch.jit.script(nn.Tanh())
            return model

        def updates(self, model):
            return [Update("main", model, self.loss, optimizer=Counting)]

        def after_publish(self, info, version):
            info.model({"rows": torch.rand(4, 1)})
            info.model.eval()

    train(toy_config(tmp_path / "whole", model=Meddling, steps_per_job=2))
    for steps in (3, 8):
        run = train(toy_config(tmp_path / "parts", model=Meddling, steps=steps, steps_per_job=8))
    assert checksums(tmp_path / "whole") == checksums(tmp_path / "parts")
    assert run.sample()


def test_modules_that_stages_share_or_the_caller_holds_stay_whole_between_turns(tmp_path):
    shared, held = nn.Linear(32, 32).requires_grad_(False), []

    class Sharing(Stage):
        def build(self):
            held.append(nn.Linear(32, 32))
            return {"shared": shared, "own": held[-1]}

        def loss(self, model, batch):
            return model.own(model.shared(batch["rows"][:, :1].expand(-1, 32))).square().mean()

    train(toy_config(tmp_path / "run", {"name": "a"}, {"name": "b"}, model={"target": Sharing}))
    assert {module.weight.untyped_storage().nbytes() for module in [shared, *held]} == {4 * 32 * 32}
    for name in "ab":
        assert torch.equal(tensors(tmp_path / "run", name)["shared.weight"], shared.weight)
        assert any(torch.equal(tensors(tmp_path / "run", name)["own.weight"], module.weight) for module in held)


def test_own_scores_are_ranked_shown_and_stop_the_stage(tmp_path):
    config = toy_config(tmp_path / "run", steps=400, keep={"last": 2}) | {
        "evaluation": {"every": 1, "validation_examples": 25}
    }
    config = changed(
        config,
        defaults__dataset__validation={"near": {"count": 10}, "far": {"shift": 5}},
        defaults__early_stopping={"metric": "closeness/near", "patience": 2},
    )
    run = train(config)
    scores = stored_scores(config["store"])
    assert (scores[4]["number/near"], scores[4]["number/far"]) == pytest.approx((4.5, 9.5))
    best = max(scores, key=lambda step: scores[step]["closeness/near"])
    (status,) = run.status()
    assert (status.state, status.step, status.scores[0].best_step) == ("done", best + 8, best)
    assert best > 4
    assert run.evaluate(at="best")[0].value == scores[best]["closeness/near"]
    report = (tmp_path / "run/report.html").read_text()
    assert all(text in report for text in ("closeness", "on far", "<h3>number</h3>"))
    assert "train/number" in next(Path(config["store"]).glob("metrics/**/*.jsonl")).read_text()


def test_every_command_takes_a_run_without_prepared_data(tmp_path):
    config = toy_config(tmp_path / "run") | {"evaluation": {"validation_examples": 6, "metrics": []}}
    assert plan(config, backend="sequential").stages[0].parameters == 45
    run = train(config)
    before = files_of(config["store"])
    train(config)
    assert files_of(config["store"]) == before
    assert run.verify().ok
    assert [picture.size for picture in run.sample(n=2)] == [(4, 4)] * 2
    (file,) = run.export(tmp_path / "out")
    assert torch.equal(load_file(file)["last.bias"], run.model("base").last.bias)
    assert json.loads(file.with_suffix(".json").read_text())["target"].endswith("toys.py:Line")
    with pytest.raises(UsageError, match="has no pipeline"):
        run.export(tmp_path / "out", format="diffusers")
    with pytest.raises(UsageError, match="nothing to prepare"):
        orchestrator.prepare(config)
    assert [version.step for version in run.rollback()] == [4]
    assert run.gc().leftovers == 0


def test_a_stage_without_samples_is_left_out_of_previews(config, tmp_path):
    toy = toy_config("")["defaults"]
    config["stages"][1] = {"name": "pair", "model": toys.Pair, "dataset": toy["dataset"]}
    run = train(changed(config, preview={"count": 1}, evaluation={"validation_examples": 5}, defaults__steps=2))
    assert list(RunStore.at(config["store"]).preview().steps) == ["base"]
    assert run.sample("a red dot")[0].size == (8, 8)
    with pytest.raises(UsageError, match="draws no images"):
        run.sample(to_stage="pair")


def test_a_custom_stage_gets_the_runs_images_text_and_columns(config):
    seen = []

    class Looking(Stage):
        def build(self):
            return nn.Linear(16, 1)

        def loss(self, model, batch):
            seen.append((batch, self.context.text_mask(batch.captions, batch.text)))
            return model(batch.text).square().mean()

    train(base_only(config, defaults__model=Looking, defaults__steps=10, text__lowercase=False))
    assert {caption[0] for batch, _ in seen for caption in batch.captions} == {"a", "A"}
    batch = seen[0][0]
    assert (batch.images.shape, batch.text.shape) == ((5, 3, 8, 8), (5, 6, 16))
    assert batch.columns[0] == {"width": 16, "height": 16, "caption_words": 3}
    assert {
        length
        for batch, mask in seen
        for c, length in zip(batch.captions, mask.sum(1).tolist(), strict=True)
        if c[0] == "a"
    } == {4}


def test_the_built_in_model_trains_on_a_data_set_of_ones_own(config, data):
    def pairs(as_tensors):
        pictures = [Image.open(path).convert("RGB") for path in sorted(data.glob("*.png"))]
        images = [torch.tensor(np.array(p)).permute(2, 0, 1) / 255 if as_tensors else p for p in pictures]
        return [(image, "a red dot") for image in images]

    del config["data"]
    config = changed(config, defaults__steps=2, preview={"count": 1}, evaluation={"validation_examples": 5})
    for name in ("pictures", "tensors"):
        train(
            changed(
                config, store=f"{config['store']}-{name}", defaults__dataset=functools.partial(pairs, name == "tensors")
            )
        )
    assert checksums(f"{config['store']}-pictures") == checksums(f"{config['store']}-tensors")
    assert "psnr/train" in stored_scores(f"{config['store']}-tensors", "sr")[2]
    for items, message in (
        ([torch.full((3, 8, 8), -1.0)], "without normalising"),
        ([torch.ones(3, 8, 8)], "has no text"),
    ):
        with pytest.raises(UsageError, match=message):
            train(changed(config, defaults__dataset=items.copy))


def variant(**members):
    return type("Variant", (Line,), members)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: 5, "Subclass `orchestrator.Stage`"),
        (type("Empty", (Stage,), {}), "Define `build`"),
        (variant(goals={"closeness": "up"}), "'min' or 'max'"),
        (variant(build=lambda self: None), "Return a module"),
        (variant(ema_modules=["lats"]), "Did you mean 'last'"),
        (variant(loss=lambda self, model, batch: 1.0), "Return a tensor"),
        (variant(updates=lambda self, model: [Update("main", model.last, self.loss)]), "no update trains first.weight"),
        (variant(updates=lambda self, model: [Update("main", nn.Linear(1, 1), self.loss)]), "would not be saved"),
        (variant(updates=lambda self, model: [Update("main", model, self.loss)] * 2), "its own name"),
        (variant(updates=lambda self, model: [Update("main", model, self.loss, {"rate": 1})]), "keys of `optimizer`"),
        (variant(updates=lambda self, model: [Update("main", model, self.loss, every=2)]), "would update nothing"),
    ],
)
def test_a_stage_that_breaks_the_protocol_is_told_how(tmp_path, model, message):
    with pytest.raises(UsageError, match=message):
        train(toy_config(tmp_path / "run", model=model))
    assert versions_of(tmp_path / "run", "base") == []


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"defaults__model__options": {"widht": 1}}, "model.options: .*widht.* takes width, log"),
        ({"defaults__model__options": {"width": {1}}}, "options: holds a set"),
        ({"defaults__model__target": f"{toys.__file__}:Lines"}, "Did you mean 'Line'"),
        ({"defaults__model__target": "missing.py:Line"}, "there is no file"),
        ({"defaults__model__target": "no_such_package.models:Line"}, "Install it"),
        ({"defaults__model__target": "Line"}, "defaults.model.target: .*file.py:Class"),
        ({"defaults__model__kind": "custon"}, "defaults.model.kind: .*Did you mean 'custom'"),
        ({"defaults__model__option": {}}, "defaults.model.option: unknown key. Did you mean 'options'"),
        ({"defaults__dataset": lambda: iter(())}, "not a map-style dataset"),
        ({"defaults__dataset__options": {"count": 0}}, "is empty"),
        ({"defaults__dataset": None}, "image_size: is missing"),
        ({"defaults__callbacks": [lambda: 1]}, "is no callback"),
        ({"defaults__needs": ["base"]}, "names the stage itself"),
        ({"defaults__needs": ["bass"]}, "Did you mean 'base'"),
        ({"evaluation": {}, "defaults__keep": {"best": "closenes"}}, "Did you mean 'closeness'"),
        ({"defaults__curriculum": [{"where": {"number": {"mni": 1}}}]}, r"curriculum\[0\].where.number.mni: unknown"),
        ({"defaults__curriculum": [{"from_step": 2}, {"from_step": 1}]}, "a later `from_step`"),
        ({"defaults__curriculum": [{"where": {"numbr": {"min": 1}}}]}, "Did you mean 'number'"),
        ({"defaults__curriculum": [{}, {"from_step": 99, "where": {"number": {"min": 50}}}]}, "runs from 0 to 19"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(tmp_path, overrides, message):
    with pytest.raises(UsageError, match=message):
        train(changed(toy_config(tmp_path / "run"), **overrides))
    assert files_of(tmp_path) == {}


def test_a_model_that_no_longer_fits_its_weights_loses_nothing(tmp_path):
    config = toy_config(tmp_path / "run")
    train(changed(config, defaults__steps=4))
    with pytest.raises(UsageError, match=r"do not fit.*Put the model back"):
        train(changed(config, defaults__model__options={"width": 5}))
    train(config)
    train(changed(config, store=tmp_path / "whole"))
    assert checksums(tmp_path / "run") == checksums(tmp_path / "whole")


def test_a_bug_in_the_model_fails_its_stage_with_the_traceback(tmp_path):
    with pytest.raises(RunError, match=r"(?s)saved at step 4.*toys.py.*ZeroDivisionError"):
        train(changed(toy_config(tmp_path / "run"), defaults__model__options={"fails_at": 6}))
