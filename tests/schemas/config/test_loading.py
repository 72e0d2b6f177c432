"""Tests loading config files as editors save them, and files that are not configs at all."""

import json
import tempfile
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.startup.config_diff import describe_changes
from schemas.config.loading import load_config, parse_overrides
from schemas.config.messages import _all_keys
from schemas.config.run import Config
from schemas.errors import UsageError
from schemas.jobs import WorkerConfig

SAMPLE = """# Vögel
store: runs/café
data:
  path: data
  cache_size: 1.5 GB
preview:
  prompts: ["un café “noir”"]
stages:
  - name: base
    image_size: 64
    steps: 100
"""


def loaded(folder, contents, name="c.yaml"):
    (folder / name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return load_config(folder / name)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", " \r\n\r\n"])
def test_every_way_to_save_a_config_gives_the_same(tmp_path, encoding, ending):
    plain = loaded(tmp_path, SAMPLE)
    assert (plain.preview.prompts, plain.data.cache_size) == (["un café “noir”"], 1_500_000_000)
    assert loaded(tmp_path, SAMPLE.replace("\n", ending).encode(encoding)) == plain
    as_json = json.dumps(yaml.safe_load(SAMPLE), ensure_ascii=False, indent="\t").replace("\n", ending)
    assert loaded(tmp_path, as_json.encode(encoding), "c.json") == plain


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_a_config_in_another_encoding_is_refused(tmp_path, encoding):
    with pytest.raises(UsageError, match=r"c\.yaml: line \d+ is not UTF-8.*\. Save it as UTF-8"):
        loaded(tmp_path, SAMPLE.encode(encoding))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("encoding", "klingon"),
        ("encoding", "base64"),
        ("value_range", [5, 5]),
        ("value_range", 4095),
        ("caption_lines", "all"),
    ],
)
def test_a_bad_way_to_read_data_is_named(tmp_path, key, value):
    loaded(tmp_path, SAMPLE)
    with pytest.raises(UsageError, match=f"data.{key}: "):
        load_config(tmp_path / "c.yaml", {f"data.{key}": value})


TOML = """
store = "run"
preview = false
storage_options = {anon = false, text = false}
evaluation.validation_every = false
cluster = {autoscaling = false, time = false, raw.pod.dataset = false}
data = {path = "a", min_size = 8, flip = false, validation.images = {path = "b", min_size = false}}
defaults = {image_size = 8, steps = 1, optimizer.clip = false}
[[stages]]
name = "base"
steps = false
epochs = 2
model = {preset = false, dims = [8, 8], attention = [false, true]}
data.validation = {path = "c", min_size = false}
curriculum = [{where.max = {min = false, one_of = [false]}}]
[[stages]]
name = "imagen"
model = {kind = "imagen-pytorch", unet.clip = false, options.ema = false}
dataset = {target = "own:Rows", options.text = false, validation.near.min_size = false}
"""


def test_false_in_toml_is_null_only_for_keys_that_take_null_and_no_boolean(tmp_path):
    config = loaded(tmp_path, TOML, "c.toml")
    base, imagen = config.stages
    bounds = base.curriculum[0].where["max"]
    nulls = [config.preview, config.evaluation.validation_every, config.cluster.time, base.steps, base.optimizer.clip]
    nulls += [config.data.validation["images"].min_size, base.data.validation["validation"].min_size]
    assert {*nulls, base.model.preset, bounds.min} == {None}
    assert {config.cluster.autoscaling, config.data.flip, base.model.attention[0], *bounds.one_of} == {False}
    arguments = [config.storage_options, config.cluster.raw.pod, imagen.model.unet, imagen.model.options]
    arguments += [imagen.dataset.options, imagen.dataset.validation["near"]]
    assert [set(given.values()) for given in arguments] == [{False}] * 6
    with pytest.raises(UsageError, match="seed: should be a number, not false"):
        loaded(tmp_path, "seed = false" + TOML, "c.toml")


def laughs(first, link):
    return f"a0: &a0 {first}\n" + "".join(
        f"a{n}: &a{n} {link.format(', '.join([f'*a{n - 1}'] * 9))}\n" for n in range(1, 12)
    )


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("c.yaml", SAMPLE.replace("  path", "\tpath"), "line 4: .*tab.*spaces"),
        ("c.yaml", SAMPLE.replace("path: data", 'path: "C:\\Users\\me"'), "line 4: .*single quotes"),
        ("c.yaml", SAMPLE.replace("  path", "\xa0\xa0path"), "line 4: .*no-break space"),
        ("c.yaml", SAMPLE + "#" * 2**20, "limit of 1 MiB"),
        ("c.yaml", laughs("[x]", "[{}]"), "limit of 100,000 values"),
        ("c.yaml", laughs("{x: 1}", "{{<<: [{}]}}"), "limit of 100,000 values"),
        ("c.yaml", "a: &a [*a]", "alias contains itself"),
        ("c.yaml", "a: " + "[" * 100_000, "limit of 32 levels"),
        ("c.json", '{"a":' + "[" * 40 + "]" * 40 + "}", "limit of 32 levels"),
        ("c.json", "[" * 100_000, "limit of 32 levels"),
        ("c.toml", "a = " + "[" * 100_000, "limit of 32 levels"),
    ],
    ids=range(11),
)
def test_a_file_that_cannot_be_meant_is_refused_with_the_cause(tmp_path, name, contents, message):
    with pytest.raises(UsageError, match=message):
        loaded(tmp_path, contents, name)


def with_data(data, stage=None, **others):
    stages = [{"name": "base", "image_size": 64, "steps": 1, "data": stage}]
    return load_config({"store": "/run", "data": data, "stages": stages} | others)


def test_a_source_takes_what_it_leaves_out_from_around_it():
    data = {"sources": ["/a", {"path": "/b", "flip": False}], "flip": True, "validation": "/v", "captions": "folders"}
    config = with_data(data, {"min_size": 9})
    for same in (config, config.cascade(), load_config(config), Config.model_validate_json(config.model_dump_json())):
        sources_of = same.sources_of("base")
        assert [(s.path, s.flip, s.min_size) for s in sources_of.training] == [("/a", True, 9), ("/b", False, 9)]
        assert [(name, s.path, s.captions) for name, s in sources_of.validation.items()] == [
            ("validation", "/v", "folders")
        ]
    (own,) = with_data({"path": "/a", "images": "x", "flip": True}, "/c").sources_of("base").training
    assert (own.path, own.images, own.flip) == ("/c", None, True)


@pytest.mark.parametrize(
    ("data", "stage", "message"),
    [
        ({}, None, r"data\.path: is missing"),
        ({"path": "a", "sources": ["b"]}, None, r"data\.sources: cannot be combined"),
        ({"sources": ["a", {"path": "b", "weight": 2}]}, None, "only some have a `weight`"),
        ({"sources": [{"weight": 2}]}, None, r"data\.sources\[0\]\.path: is missing"),
        ({"path": "a", "validation": {"x": {"path": "b", "flp": 1}}}, None, r"data\.validation\.x\.flp: .*'flip'"),
        ({"path": "a", "validation": 1}, None, r"data\.validation: should be less than 1"),
        ({"path": "a", "cache_size": "lots"}, None, r"data\.cache_size: 'lots' is not a size"),
        ({"path": "a"}, {"min_sise": 1}, r"stages\.base\.data\.min_sise: .*'min_size'"),
        ({"path": "https://x/a.zip?sig=hunter22"}, None, r"data\.path: holds a password or token(?!.*hunter)"),
    ],
)
def test_mistakes_in_the_data_are_named(data, stage, message):
    with pytest.raises(UsageError, match=message):
        with_data(data, stage)


def test_the_keys_to_the_data_are_not_recorded():
    config = with_data({"path": "s3://a", "storage_options": {"secret": "hunter22"}})
    assert "hunter22" not in config.cascade().model_dump_json() + repr(config)


def result_or_clear_error(load):
    try:
        assert load().cascade().stages
    except UsageError as error:
        assert str(error).rstrip().endswith((".", "?"))


fragments = st.sampled_from(
    [
        *"\n\t:-[]{},&*!|>'\"#%@`?\\\0",
        "  ",
        "<<",
        "!!set ",
        "!!bool ",
        "!!timestamp ",
        "!!int ",
        "2026-13-45",
        "0x",
        "1e999",
    ]
)


@settings(max_examples=300)
@given(st.integers(0, len(SAMPLE)), st.integers(0, 8), st.lists(fragments | st.text(max_size=2), max_size=4))
def test_any_edit_gives_a_config_or_a_clear_error(at, removed, added):
    with tempfile.TemporaryDirectory() as folder:
        result_or_clear_error(lambda: loaded(Path(folder), SAMPLE[:at] + "".join(added) + SAMPLE[at + removed :]))
    result_or_clear_error(lambda: load_config(yaml.safe_load(SAMPLE), parse_overrides([f"seed={''.join(added)}"])))


KEYS = sorted({key.replace("defaults.", "stages.base.") for key in _all_keys(Config)} | {"defaults"})
values = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 10**30) | st.floats() | st.text(max_size=4) | st.dates(),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["path", "name", "sources", "validation", "x", 1, None]), inner, max_size=2)
    ),
    max_leaves=4,
)


@settings(max_examples=600)
@given(st.sampled_from(KEYS) | st.sampled_from([key for key in KEYS if "data" in key]), values)
def test_any_value_of_any_key_gives_a_config_or_a_clear_error(key, value):
    result_or_clear_error(lambda: load_config(yaml.safe_load(SAMPLE), {key: value}))


@pytest.mark.parametrize(
    ("store", "own", "url", "options"),
    [
        ("/run", {}, "s3://a", {"key": "store"}),
        ("s3://run", {}, "zip://x::s3://a.zip", {"s3": {"key": "store"}}),
        ("s3://run", {}, "gs://a", {}),
        ("/run", {}, "https://a", {}),
        ("/run", {"headers": {"a": "b"}}, "https://a", {"headers": {"a": "b"}}),
        ("/run", {"s3": {"key": "own"}}, "s3://a", {"key": "own"}),
        ("/run", {"s3": {"key": "own"}}, "hf://a", {}),
    ],
)
def test_credentials_go_only_where_they_are_meant_to(store, own, url, options):
    config = with_data({"path": url, "storage_options": own}, store=store, storage_options={"key": "store"})
    assert WorkerConfig.of(config).data_options_for(url) == options


def test_a_change_to_a_stages_data_is_told():
    before, after = (with_data({"path": "/a"}, stage).cascade() for stage in ({"flip": True}, {"min_size": 9}))
    assert describe_changes(before, after) == ["stages.base.data.flip removed", "stages.base.data.min_size set to 9"]
