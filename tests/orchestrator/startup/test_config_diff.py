"""A change to a run under way is either carried out or refused."""

import shutil

import numpy as np
import pytest
from PIL import Image

from orchestrator import DiffusionStage, UsageError, load
from schemas.config.loading import load_config
from tests.support import (
    base_only,
    cascade,
    changed,
    checksums,
    copied_run,
    make_start,
    train,
    versions_of,
    write_images,
)


class Subclass(DiffusionStage):
    pass


def write_others(folder, count=24):
    """Writes other images under the names that `write_images` uses."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, pixels in enumerate(np.random.default_rng(1).integers(0, 256, (count, 16, 16, 3), dtype=np.uint8)):
        Image.fromarray(pixels).save(folder / f"{number:03d}.png")
    return folder


@pytest.fixture
def cats(config, tmp_path):
    config = base_only(config, data__path=write_images(tmp_path / "cats"), text=None, defaults__steps=2)
    train(config)
    return config


@pytest.fixture
def finished(trained, tmp_path):
    return copied_run(trained, tmp_path / "run")


def test_init_picks_no_store_that_is_in_use_or_that_a_config_names(tmp_path):
    stores = []
    for number, name in enumerate(["cats", "dogs", "dogs", "birds"]):
        folder = write_images(tmp_path / name / "images", count=2, captions=False)
        cascade("init", folder, "--out", tmp_path / f"{number}.yaml")
        stores.append(load_config(tmp_path / f"{number}.yaml").store.removeprefix(f"{tmp_path}/runs/"))
        if number == 2:
            (tmp_path / "0.yaml").unlink()
            (tmp_path / "runs/images").mkdir(parents=True)
    assert stores == ["images", "dogs-images", "dogs-images-2", "birds-images"]


def test_init_holds_images_out_of_a_small_folder_too(tmp_path):
    cascade("init", write_images(tmp_path / "data", count=60, captions=False), cwd=tmp_path)
    assert load_config(tmp_path / "cascade.yaml").data.validation == 0.1


@pytest.mark.parametrize("folder", ["dogs", "cats"])
def test_a_run_goes_on_with_wholly_other_images_only_when_told_to(cats, tmp_path, folder):
    dogs, before = changed(cats, data__path=write_others(tmp_path / folder)), checksums(cats["store"])
    with pytest.raises(UsageError, match=r"are not those that stage 'base' .*allow_new_data.: True"):
        train(changed(dogs, defaults__steps=4))
    assert checksums(cats["store"]) == before

    assert train(changed(dogs, defaults__steps=4, allow_new_data=True)).status()[0].step == 4
    assert train(changed(dogs, defaults__steps=5)).status()[0].step == 5


def test_other_images_for_a_finished_run_are_no_success(cats, tmp_path):
    dogs = changed(cats, data__path=write_others(tmp_path / "dogs"))
    with pytest.raises(UsageError, match="are not those"):
        train(dogs)
    with pytest.raises(UsageError, match="would not see the new data"):
        train(changed(dogs, allow_new_data=True))


def test_images_that_were_moved_renamed_and_joined_by_others_are_the_same(cats, tmp_path):
    larger = write_others(tmp_path / "all", count=60)
    for path in list((tmp_path / "cats").glob("*.png"))[:12]:
        path.rename(larger / f"cat-{path.name}")
    assert train(changed(cats, data__path=larger, defaults__steps=3)).status()[0].step == 3


def test_init_from_that_comes_too_late_is_refused(cats, trained, tmp_path):
    source = shutil.copytree(cats["store"], tmp_path / "source")
    with pytest.raises(UsageError, match=r"stages\.base\.init_from: .* began from other weights"):
        train(changed(cats, defaults__init_from=source, defaults__steps=4))

    tuned = changed(cats, store=tmp_path / "tuned", defaults__init_from=source)
    train(tuned)
    with pytest.raises(UsageError, match="began from other weights"):
        train(changed(tuned, defaults__init_from=cats["store"], defaults__steps=4))
    (tmp_path / "moved").mkdir()
    moved = changed(tuned, defaults__init_from=source.rename(tmp_path / "moved/source"), defaults__steps=4)
    assert train(moved).status()[0].step == 4


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ({"defaults__optimizer__lr": 0.5}, "stages.base.optimizer.lr"),
        ({"stages__sr__batch_size": 2, "stages__base__steps": 22}, "stages.sr.batch_size"),
        ({"defaults__diffusion": {"caption_dropout": 0}}, "stages.base.diffusion.caption_dropout"),
        ({"seed": 1}, "seed"),
    ],
)
def test_a_setting_that_no_step_would_follow_is_refused(finished, change, key):
    with pytest.raises(UsageError, match=rf"^{key}: .* would change nothing"):
        train(changed(finished, **change))
    assert train(finished).status()[0].step == 20


def test_a_new_rate_for_all_stages_is_taken_while_one_has_steps_left(finished):
    config = changed(finished, defaults__optimizer__lr=1e-4, stages__sr__steps=21)
    for _ in range(2):
        assert [stage.step for stage in train(config).status()] == [20, 21]


def test_more_epochs_are_trained_after_images_were_removed(config, tmp_path):
    folder = write_images(tmp_path / "data", count=20)
    config = base_only(config, data__path=folder, text=None)
    train(config, overrides={"defaults.epochs": 2})
    for path in sorted(folder.glob("*.png"))[10:]:
        path.unlink()
    for epochs, cursor in ((3, 50), (3, 50), (4, 60)):
        train(config, overrides={"defaults.epochs": epochs})
        assert versions_of(config["store"], "base")[0].cursor == cursor


def test_a_stage_cannot_be_put_before_a_trained_upsampler(finished):
    finished["stages"].insert(1, {"name": "middle", "image_size": 12})
    with pytest.raises(UsageError, match=r'stages\.sr\.upsamples: is "a stage of 12 px", .* "a stage of 8 px"'):
        train(finished)


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ({"defaults__diffusion": {"prediction": "epsilon"}}, "diffusion.prediction"),
        ({"defaults__diffusion": {"schedule": "linear"}}, "diffusion.schedule"),
        ({"defaults__model__options__head_dim": 4}, "model.options.head_dim"),
    ],
)
def test_a_subclass_of_the_built_in_stage_refuses_what_its_parent_does(config, change, key):
    model = {"target": Subclass, "options": config["defaults"]["model"]}
    config = base_only(config, defaults__model=model, defaults__steps=1, text=None)
    train(config)
    with pytest.raises(UsageError, match=rf"^stages\.base\.{key}: .*Put the old value back"):
        train(changed(config, defaults__steps=2, **change))
    assert load(config).status()[0].step == 1


def test_two_commands_on_one_stage_with_different_data_do_not_continue_each_other(config, tmp_path):
    recipes = {make_start(changed(config, data__path=tmp_path / name)).recipe("base") for name in ("cats", "dogs")}
    assert len(recipes) == 2
