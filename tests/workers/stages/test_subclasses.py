"""A subclass of the built-in stage, and the single construction of a custom stage."""

import json
import shutil

import pytest
import torch
from torch import nn

from orchestrator import DiffusionStage, Stage, UsageError, load, plan
from tests.support import cascade, changed, checksums, make_spec, stored_scores, tiny_config, train, write_config
from tests.toys import Line, note, notes, toy_config
from workers.diffusion.ddpm import DDPM
from workers.diffusion.objective import Objective
from workers.stages.build import BuiltStage
from workers.store import RunStore


class Empty(DiffusionStage):
    pass


class Pictures:
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return torch.full((3, 16, 16), index / 10), "a red dot"


def as_subclass(config, store, target=Empty):
    return changed(config, store=store, defaults__model={"target": target, "options": config["defaults"]["model"]})


def recorded_stages(config):
    return RunStore.at(config["store"]).latest_start().config.stages


@pytest.fixture(scope="module")
def pair(tmp_path_factory, data, encoder):
    """The built-in stage and its empty subclass, both trained without a rate or `upsamples` in their configs."""
    folder = tmp_path_factory.mktemp("pair")
    parent = changed(tiny_config(folder / "parent", data, encoder), defaults__optimizer={"warmup_steps": 2})
    parent = changed(parent, defaults__steps=4, defaults__steps_per_job=2, evaluation={"validation_examples": 8})
    child = as_subclass(parent, folder / "child", f"{__file__}:Empty")
    train(parent)
    train(child)
    return parent, child


def test_an_empty_subclass_trains_scores_and_samples_as_its_parent(pair):
    parent, child = pair
    assert [(stage.optimizer.lr, stage.upsamples) for stage in recorded_stages(child)] == [(2e-3, None), (2e-3, "base")]
    assert checksums(child["store"]) == checksums(parent["store"])
    assert stored_scores(child["store"], "sr") == stored_scores(parent["store"], "sr")
    assert load(child).sample("a red dot")[0].tobytes() == load(parent).sample("a red dot")[0].tobytes()
    assert [s.diagnosis for s in load(child["store"]).status()] == [s.diagnosis for s in load(parent).status()]


def test_an_empty_subclass_has_its_parents_plan(pair, tmp_path):
    parent, child = (plan(changed(config, store=tmp_path / "new"), gpus=8) for config in pair)
    assert (child.stages, child.phases, child.warnings) == (parent.stages, parent.phases, parent.warnings)


@pytest.mark.parametrize("format", ["safetensors", "diffusers"])
def test_an_empty_subclass_exports_its_parents_files(pair, tmp_path, format):
    def exported(config, folder):
        load(config).export(folder, format=format)
        files = (path for path in folder.rglob("*") if path.is_file() and not path.name.startswith("."))
        return {path.relative_to(folder): path.read_bytes() for path in files}

    assert exported(pair[1], tmp_path / "child") == exported(pair[0], tmp_path / "parent")


def test_a_pipeline_from_the_store_alone_needs_trust_in_its_code(pair, tmp_path):
    arguments = ["export", pair[1]["store"], "--format", "diffusers", "--out", tmp_path / "out"]
    assert "--trust-code" in cascade(*arguments, expect=2).stderr
    cascade(*arguments, "--trust-code")
    assert (tmp_path / "out/sr/model_index.json").exists()


def test_a_subclass_gets_its_parents_checks(pair, tmp_path):
    with pytest.raises(UsageError, match=r"base.image_size: 7 is not a multiple of 2"):
        train(changed(pair[1], store=tmp_path / "new", stages__base__image_size=7))
    with pytest.raises(UsageError, match=r"base.model.options.dims: is \[8, 32\], but .* was trained"):
        train(changed(pair[1], defaults__model__options__dims=[8, 32]))


def test_a_finished_subclass_has_nothing_to_do(pair, tmp_path):
    assert "Nothing to do" in cascade("train", write_config(tmp_path / "cascade.yaml", pair[1])).stdout


def test_subclasses_and_built_in_stages_form_one_cascade_on_a_dataset(config, tmp_path):
    config = changed(config, defaults__steps=2, defaults__dataset=Pictures)
    config["stages"].append({"name": "top", "image_size": 32})
    train(config)
    model = {"target": Empty, "options": config["defaults"]["model"]}
    mixed = changed(config, store=tmp_path / "mixed", stages__sr__model=model)
    train(mixed)
    assert checksums(mixed["store"]) == checksums(config["store"])


def test_a_subclass_that_0_1_0_trained_keeps_its_rate_its_wiring_and_its_class(config, tmp_path, monkeypatch):
    config = changed(config, defaults__optimizer={}, defaults__steps=2, stages__sr__crop_size=None)
    config = as_subclass(config, tmp_path / "run", DiffusionStage)
    with monkeypatch.context() as first_release:
        first_release.setattr(DiffusionStage, "inherited", Stage.inherited)
        train(config)
        shutil.copytree(tmp_path / "run", tmp_path / "expected")
        train(changed(config, store=tmp_path / "expected", defaults__steps=4))
    (start,) = tmp_path.glob("run/starts/*.json")
    start.write_text(start.read_text().replace("workers.stages.diffusion:", "workers.models.diffusion:"))
    assert json.loads(start.read_text())["config"]["stages"][0]["model"]["target"].startswith("workers.models")

    assert load(tmp_path / "run", trust_code=True).sample("a red dot")[0].size == (16, 16)
    train(changed(config, defaults__steps=4))
    assert [(stage.optimizer.lr, stage.upsamples) for stage in recorded_stages(config)] == [(1e-4, None)] * 2
    assert RunStore.at(config["store"]).latest_start().changes == ["stages.base.steps 2 -> 4", "stages.sr.steps 2 -> 4"]
    assert checksums(tmp_path / "run") == checksums(tmp_path / "expected")


class Counted(Line):
    def __init__(self, constructions):
        super().__init__()
        note(constructions)


def test_a_custom_stage_is_constructed_once_for_all_its_jobs_previews_and_evaluations(tmp_path):
    log = str(tmp_path / "constructions")
    model = {"target": Counted, "options": {"constructions": log}}
    config = toy_config(tmp_path / "run", {"name": "a"}, {"name": "b", "needs": "a"}, model=model, steps_per_job=2)
    run = train(config | {"evaluation": {"validation_examples": 8}})
    assert all(stage.scores for stage in run.status())
    assert len(list(tmp_path.glob("run/previews/*.png"))) > 1
    assert len(notes(log)) == 2


class KeepsItsModel(Stage):
    def __init__(self):
        self.trunk = nn.Sequential(nn.Linear(1, 1))
        self.current = lambda: (self.head, self.context.step)

    def build(self):
        self.head = nn.Linear(1, 1)
        return self.trunk.append(self.head)

    def loss(self, model, batch):
        return model(batch).mean()


def test_each_model_of_one_stage_finds_the_attributes_that_its_own_build_left():
    spec = make_spec(toy_config("run", model=KeepsItsModel))
    first, second = BuiltStage(spec, None, step=1), BuiltStage(spec, None, step=2)
    assert first.stage is second.stage
    assert (len(first.model), len(second.model)) == (2, 2)
    assert first.model[0].weight is not second.model[0].weight
    assert [built.stage.current() for built in (first, second)] == [(first.model[1], 1), (second.model[1], 2)]


def test_an_objective_that_no_pipeline_knows_is_refused_one_and_leaves_no_folder(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(DDPM, "has_pipeline", Objective.has_pipeline)
    with pytest.raises(UsageError, match="no pipeline for the objective of 'base'"):
        load(trained).export(tmp_path / "out", format="diffusers")
    assert not (tmp_path / "out").exists()
