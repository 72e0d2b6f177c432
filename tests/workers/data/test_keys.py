"""Pins the cache keys of prepared data, since a changed key makes every user prepare again."""

from schemas.config.data import Source
from schemas.config.loading import load_config
from schemas.config.shapes import Framing
from schemas.config.stored_defaults import VALUES_BEFORE_A_KEY_EXISTED
from schemas.jobs import WorkerConfig
from schemas.records.run import Encoder, Encoders
from workers.data.preparation import keys
from workers.data.preparation.pieces import Recipe
from workers.data.preparation.plan import DataPlan
from workers.data.preparation.text import CaptionGroup
from workers.data.sources.catalog import Catalog
from workers.data.sources.entries import Entry, Unit
from workers.data.sources.examples import ReadOptions
from workers.data.sources.files import File, Member

ENCODER = Encoder(source="t5", revision="abc", dim=16, max_tokens=6)
CONFIG = {
    "store": "s3://bucket/run",
    "data": {
        "sources": [{"path": "s3://bucket/a", "min_size": 9}, {"path": "s3://bucket/b", "captions": "folders"}],
        "validation": {"birds": "s3://bucket/c"},
    },
    "stages": [
        {"name": "base", "image_size": 64, "steps": 1, "data": {"validation": 0.1}},
        {"name": "sr", "image_size": 256, "steps": 1},
    ],
}
LOOSE = File("it's é.png", "", "/data/it's é.png", 10, "1:2")
ZIPPED = File("a.zip/b.png", "s3://bucket/*.zip", "bucket/a.zip", 10, "etag", Member(8, 1, 2, 3, 4))
UNITS = [
    Unit("a", "b", 1, [Entry(LOOSE, "a", "", [LOOSE._replace(name="a.txt")])]),
    Unit("a", "b", 2, [Entry(ZIPPED, "b", "train", (), ["x"], {"n": 1.5}, ZIPPED), Entry(LOOSE, "c", "", (LOOSE,))]),
    Unit("a", "b", 0, skipped=[("a.png", "no caption")]),
    Unit("a", "b", 9, shard=ZIPPED._replace(member=None), row_groups=[0, 1], first_row=3, beside="f"),
    Unit("a", "b", 1, (Entry(LOOSE, "a", "test", [], embeddings=[[0.5]]),)),
]


def test_a_run_of_the_first_release_keeps_its_key():
    config = load_config(CONFIG, {k.replace("stages.", "defaults."): v for k, v in VALUES_BEFORE_A_KEY_EXISTED.items()})
    found = [
        DataPlan(config.cascade(), WorkerConfig.of(config), Encoders(ENCODER), reading=r).key
        for r in ("splits", "test")
    ]
    assert found == ["aa26fa80a9188c9e792320f733f1180d", "94ac321a90889ba6b2adb16f503e7e40"]


def test_the_key_of_a_new_config():
    config = load_config(CONFIG)
    assert (
        DataPlan(config.cascade(), WorkerConfig.of(config), Encoders(ENCODER)).key == "aca440ea243a3b569e83d0891cf65075"
    )


def test_the_keys_of_units():
    rules = ReadOptions(Source(path="/data", embeddings="npy"), captioned=True, root="/data")
    recipe = Recipe(
        WorkerConfig.of(load_config(CONFIG)), rules, {Framing(((64, 64),)): 0, Framing(((256, 256),)): 9}, 3, ENCODER
    )
    assert recipe.pixels_key == "24519cbe383f"
    assert [recipe.key(unit) for unit in UNITS] == [
        "24bc3462e749fc91b804548c921b4971",
        "cdb5c6bc5d8e4222eb9d802995b86350",
        "e45372484037240e3ffa89d70198be5d",
        "ac0b564cf1c60bd9ba330825bab6cb71",
        "cacf8d1ee9f57ce8104d619cb65df75d",
    ]


def test_the_keys_of_captions_and_of_a_listing():
    assert CaptionGroup(["a", "é"], []).key(ENCODER, "cached") == "d377446d8f8bb93c696382ffec0b8194"
    catalog = Catalog()
    catalog.add(LOOSE)
    catalog.add(ZIPPED, chosen=False)
    assert catalog.fingerprint() == "5374a3de10985a184a9b0bb809e8173e8c142dffcfc6e55272798afb01f6e822"


def test_describe_source_covers_every_field():
    assert {*keys.describe_source(Source(value_range=(0, 1)))} == set(Source.model_fields)
