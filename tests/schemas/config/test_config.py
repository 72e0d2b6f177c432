import json
import re

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from schemas import Config, UsageError
from schemas.config.loading import load_config, parse_overrides
from schemas.config.run import Cascade
from tests.support import changed

MINIMAL = {
    "store": "run",
    "data": {"path": "data"},
    "stages": [{"name": "base", "image_size": 64, "steps": 10}, {"name": "sr", "image_size": 256, "epochs": 2}],
}


def test_only_store_data_and_each_stages_name_size_and_length_are_required():
    config = load_config(MINIMAL)
    assert [stage.upsamples for stage in config.stages] == [None, "base"]
    assert config.stages[0].model.preset == "small"
    assert config.stages[0].steps_per_job == 1000


def test_a_stages_own_value_wins_key_by_key():
    defaults = {"optimizer": {"lr": 0.5, "warmup_steps": 7}, "steps": 99, "ema": {"decay": 0.9}}
    raw = changed(MINIMAL, defaults=defaults, stages__sr__optimizer={"lr": 0.25}, stages__sr__ema=None)
    base, sr = load_config(raw).stages
    assert (base.optimizer.lr, base.steps, base.ema.decay) == (0.5, 10, 0.9)
    assert (sr.optimizer.lr, sr.optimizer.warmup_steps, sr.steps, sr.epochs, sr.ema) == (0.25, 7, None, 2, None)


@pytest.mark.parametrize("text", ["36h", "1d12h", "36:00:00", "1-12", "1-12:00:00"])
def test_an_allocations_time_is_read_as_slurm_users_write_it(text):
    config = load_config(MINIMAL, parse_overrides([f"cluster.time={text}"]))
    assert load_config(config).cluster.time == 36 * 3600


def test_paths_are_relative_to_the_file(tmp_path):
    (tmp_path / "t5").mkdir()
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(changed(MINIMAL, text={"encoder": "t5"})))
    config = load_config(tmp_path / "c.yaml")
    assert [config.store, config.data.path, config.text.encoder] == [str(tmp_path / n) for n in ("run", "data", "t5")]
    assert load_config(changed(MINIMAL, store="s3://bucket/run")).store == "s3://bucket/run"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_json_and_toml_agree_in_any_encoding(tmp_path, encoding):
    stage = {"name": "base", "image_size": 8, "steps": 100000, "optimizer": {"lr": 1e-4}}
    texts = {
        "c.json": json.dumps({"store": "é", "data": {"path": "d"}, "text": None, "stages": [stage]}),
        "c.yaml": "store: é\r\ndata: {path: d}\r\ntext: null\r\nstages:\r\n"
        "- {name: base, image_size: 08, steps: 1e5, optimizer: {lr: 1e-4}}",
        "c.toml": 'store="é"\ntext=false\ndata.path="d"\n[[stages]]\nname="base"\nimage_size=8\n'
        "steps=100000\noptimizer.lr=1e-4",
    }
    for name, text in texts.items():
        (tmp_path / name).write_bytes(text.encode(encoding))
    first, *others = (load_config(tmp_path / name) for name in texts)
    assert all(other == first for other in others)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"stages__base__batchsize": 4}, "stages.base.batchsize: unknown key. Did you mean 'batch_size'?"),
        ({"defaults__optimiser": {}}, "defaults.optimiser: unknown key. Did you mean 'optimizer'?"),
        ({"defaults__lr": 0.1}, "defaults.lr: unknown key here. Did you mean `optimizer.lr`"),
        ({"defaults__optimizer": {"learning_rate": 1}}, "Did you mean 'lr'?"),
        ({"data": {"paths": "x"}}, "data.paths: unknown key. Did you mean 'path'?"),
        ({"stages__sr__after": "bass"}, "stages.sr.after: there is no stage 'bass'. Did you mean 'base'?"),
        ({"stages__sr__after": ["base"], "stages__base__after": ["sr"]}, "base waits for sr waits for base, so none"),
        ({"defaults__resources": {"GPU": 2}}, "defaults.resources: cannot ask for GPUs"),
        ({"cluster": {"node": 2}}, "cluster.node: unknown key. Did you mean 'nodes'?"),
        ({"cluster": {"time": 4320}}, "cluster.time: 4320 could be seconds, or minutes"),
        ({"cluster": {"partition": "a\nb"}}, "cluster.partition: 'a\\nb' should be one line"),
        ({"cluster": {"env": {"A B": "c"}}}, "cluster.env: 'A B' cannot be an environment variable"),
        ({"cluster": {"env": {"VERSION": 1.10}}}, "cluster.env: should be text, not 1.1. Put it in quotes."),
        ({"cluster": {"memory_per_node": 64}}, "cluster.memory_per_node: '64' is not an amount of memory"),
        ({"cluster": {"raw": {"slurm": ["qos=high"]}}}, "cluster.raw.slurm: 'qos=high' is not an option"),
        ({"store": None}, "store: has no value"),
        ({"data": 5}, "data: should be a section with keys (path, "),
        ({"stages__base__devices": "all"}, "stages.base.devices: should be a valid integer, or be 'auto', not 'all'"),
        ({"stages__base__steps": True}, "stages.base.steps: should be a number, not true"),
        ({"defaults__batch_size": 0}, "defaults.batch_size: should be greater than or equal to 1, not 0"),
        ({"defaults__optimizer": {"lr": float("nan")}}, "defaults.optimizer.lr: should be a finite number"),
        ({"stages__base__epochs": 1}, "stages.base.epochs: cannot be combined with `steps`"),
        ({"stages__base__steps": None}, "stages.base.steps: is missing"),
        (
            {"defaults__model__kind": "unet", "stages__base__image_size": 100},
            "stages.base.image_size: 100 is not a multiple of 8",
        ),
        (
            {"defaults__model__kind": "unet", "stages__sr__crop_size": 100},
            "stages.sr.crop_size: 100 is not a multiple of 32",
        ),
        ({"stages__base__crop_size": 32}, "stages.base.crop_size: is for upsamplers"),
        ({"stages__sr__image_size": 64}, "stages.sr.image_size: 64 is not larger than the 64 px of 'base'"),
        ({"stages__sr__upsamples": "bas"}, "'bas' is not an earlier stage. Did you mean 'base'?"),
        ({"stages__sr__name": "BASE"}, "two stages are named"),
        ({"stages__sr__name": "../x"}, "stages[1].name: '../x' cannot name a folder"),
        ({"stages__sr__model": {"dims": [8, 16], "attention": [True]}}, "stages.sr.model.attention: has 1 entries"),
        ({"stages__sr__devices": 64}, "64 workers cannot share a batch of 32"),
        ({"stages__sr__optimizer": {"schedule": "step"}}, "stages.sr.optimizer.milestones: is needed"),
        ({"text": None, "preview": {"prompts": ["x"]}}, "preview.prompts: cannot be used"),
        ({"preview": {"prompts": [7]}}, "preview.prompts[0]: should be text, not 7. Put it in quotes."),
    ],
)
def test_an_error_is_one_line_that_names_the_key(overrides, message):
    with pytest.raises(UsageError, match=re.escape(message)) as caught:
        load_config(changed(MINIMAL, **overrides))
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [("seed: 1\nseed: 2", "line 2: 'seed' is given twice"), ("a: [", "Cannot parse"), ("", "should hold the keys")],
)
def test_a_malformed_file_is_explained(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        load_config(tmp_path / "c.yaml")


def test_overrides_reach_stages_by_name_and_replace_the_other_kind_of_length():
    overrides = parse_overrides(["stages.sr.steps=2e3", "defaults.optimizer.lr=1e-3", "preview=null"])
    config = load_config(MINIMAL, overrides)
    assert (config.stages[1].steps, config.stages[1].epochs, config.preview) == (2000, None, None)
    assert config.stages[0].optimizer.lr == 1e-3
    with pytest.raises(UsageError, match="Did you mean 'base'"):
        load_config(MINIMAL, {"stages.bse.steps": 1})
    with pytest.raises(UsageError, match="expected KEY=VALUE"):
        parse_overrides(["steps"])


def test_an_override_leaves_a_stage_that_shares_the_section_alone():
    raw, shared = changed(MINIMAL), {"lr": 0.5}
    for stage in raw["stages"]:
        stage["optimizer"] = shared
    assert [s.optimizer.lr for s in load_config(raw, {"stages.sr.optimizer.lr": 0.1}).stages] == [0.5, 0.1]


def test_what_is_stored_reads_back_the_same_and_holds_no_secret():
    config = load_config(changed(MINIMAL, storage_options={"secret": "hunter2"}))
    stored = config.cascade().model_dump_json()
    assert "hunter2" not in stored + repr(config)
    assert Cascade.model_validate_json(stored).model_dump_json() == stored


KEYS = ["seed", "data", "data.path", "text", "stages", "defaults", "preview", "preview.prompts", "storage_options"]
KEYS += [f"{at}.{key}" for at in ("defaults", "stages.sr") for key in ("name", "model", "upsamples", "ema", "devices")]
KEYS += [f"stages.base.{key}" for key in ("model.dims", "model.layers", "optimizer.betas", "image_size", "keep.last")]
SCALARS = st.none() | st.booleans() | st.integers(-2, 300) | st.floats() | st.text(max_size=4)
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(SCALARS, inner, max_size=2))


@given(st.dictionaries(st.sampled_from(KEYS), VALUES, min_size=1, max_size=2))
def test_any_value_gives_a_config_or_a_message(overrides):
    try:
        assert isinstance(load_config(MINIMAL, overrides), Config)
    except UsageError as error:
        assert ": " in str(error)


def optimizer_of(model, **optimizer):
    stage = {"name": "base", "image_size": 64, "steps": 1, "model": model, "optimizer": optimizer}
    return load_config({"store": "run", "data": {"path": "data"}, "stages": [stage]}).stages[0].optimizer


@pytest.mark.parametrize(
    ("model", "lr"),
    [
        ({"dims": [8, 16]}, 2e-3),
        ({"preset": "tiny"}, 2e-3),
        ({"dims": [64, 128]}, 7.1e-4),
        ({}, 2.5e-4),
        ({"preset": "imagen-64"}, 1e-4),
        ({"kind": "imagen-pytorch", "unet": {"dim": 16}}, 1e-4),
    ],
)
def test_the_default_lr_follows_the_unets_width(model, lr):
    assert optimizer_of(model).lr == lr
    assert optimizer_of(model, lr=1e-4).lr == 1e-4
    assert optimizer_of(model, min_lr=lr).min_lr == lr
    with pytest.raises(UsageError, match=rf"optimizer.min_lr: is above lr \({lr:g}\)"):
        optimizer_of(model, min_lr=2 * lr)
