import pytest

from orchestrator import Config, UsageError
from orchestrator.submit.targets import Submission
from schemas.config.loading import load_config
from schemas.config.stored_defaults import with_recorded_defaults
from tests.support import changed

PLAIN = {"store": "run", "data": {"path": "data"}, "stages": [{"name": "base", "image_size": 16, "steps": 9}]}


def resumed(then, now=PLAIN, trained=("base",)):
    return with_recorded_defaults(load_config(now), load_config(changed(PLAIN, **then)).cascade(), trained)


def test_a_key_that_is_left_out_takes_the_recorded_value_and_a_given_one_wins():
    then = {"seed": 3, "defaults": {"batch_size": 7, "steps_per_job": 2, "optimizer": {"lr": 0.5, "clip": None}}}
    config, kept = resumed(then, changed(PLAIN, defaults__batch_size=32))
    stage = config.stages[0]
    assert (config.seed, stage.batch_size, stage.steps_per_job, stage.optimizer.lr) == (3, 32, 2, 0.5)
    assert kept == {
        "seed": 3,
        "stages.base.steps_per_job": 2,
        "stages.base.optimizer.lr": 0.5,
        "stages.base.optimizer.clip": None,
    }


def test_a_model_keeps_its_shape_unless_the_config_chooses_another():
    then = {"defaults__model": {"preset": "tiny", "dims": [8, 8]}}
    for now in (PLAIN, changed(PLAIN, defaults__model={"preset": "tiny"})):
        assert resumed(then, now)[0].stages[0].model.dims == [8, 8]
    assert resumed(then, changed(PLAIN, defaults__model={"preset": "small"}))[0].stages[0].model.dims == [128, 256]


def test_a_stage_without_a_checkpoint_keeps_nothing():
    assert resumed({"seed": 3, "defaults__batch_size": 7}, trained=())[1] == {}


def test_optional_settings_are_not_inherited_when_left_out():
    stage = {"devices": 2, "early_stopping": {}, "callbacks": ["a.py:B"], "ema": None, "model": "a.py:C"}
    config, kept = resumed({"device": "cuda", "preview": None, "data__captions": "folders", "defaults": stage})
    recipe = ("stages.base.optimizer.", "stages.base.diffusion.", "stages.base.sampling.")
    assert [key for key in kept if not key.startswith(recipe)] == ["evaluation.every"]
    assert config.stages[0].plugins() == {}


@pytest.mark.parametrize(
    "form", [Config.model_validate, lambda raw: Submission(load_config(raw), None, [], []).portable_config()]
)
def test_a_config_object_and_a_submitted_config_still_leave_their_keys_out(form):
    then = {"defaults": {"batch_size": 7, "optimizer": {"lr": 0.5}, "model": {"dims": [8, 8]}}}
    assert resumed(then, form(PLAIN))[0].cascade().model_dump() == resumed(then)[0].cascade().model_dump()


def test_a_config_object_keeps_what_was_changed_in_place():
    config = Config.model_validate(PLAIN)
    config.stages[0].optimizer.lr = 0.25
    config.preview.prompts.append("a dot")
    loaded = load_config(config)
    assert (loaded.stages[0].optimizer.lr, loaded.preview.prompts) == (0.25, ["a dot"])


def test_a_recorded_value_that_no_longer_fits_is_named():
    with pytest.raises(UsageError, match=r"leaves out stages\.base\.optimizer\.schedule"):
        resumed({"defaults__optimizer": {"schedule": "step", "milestones": [3]}})
