"""Tests that every layout gives the same examples in every kind of storage."""

import json
import shutil

import fsspec
import pytest

from schemas.errors import UsageError
from tests.web import serving_folder, serving_hub
from tests.workers.data.support import (
    EXPECTED,
    LAYOUTS,
    NAMES,
    coco,
    embedded,
    folder_of,
    images,
    jsonl,
    parquet_of,
    png,
    read,
    rows,
    table,
    tar_of,
    webdataset,
    zip_of,
)

every_layout = pytest.mark.parametrize(("layout", "files"), LAYOUTS.values(), ids=LAYOUTS)
WITHOUT_TARS = {name: case for name, case in LAYOUTS.items() if case[0] != "webdataset"}


def assert_whole(found, layout=None):
    assert (found.pairs, found.skipped) == (EXPECTED, {})
    assert found.layout == (layout or found.layout)


@every_layout
def test_in_a_folder(tmp_path, layout, files):
    root = folder_of(tmp_path / "data [1]", files)
    assert_whole(read(root), layout)
    assert_whole(read(root, layout=layout), layout)
    assert [number for number, _ in read(root, captioned=False).pairs] == list(range(6))


@every_layout
def test_in_a_glob(tmp_path, layout, files):
    assert_whole(read(folder_of(tmp_path, files) / "**"), layout)


@pytest.mark.parametrize(("layout", "files"), WITHOUT_TARS.values(), ids=WITHOUT_TARS)
def test_in_an_archive(tmp_path, layout, files):
    inside = {f"set/{name}": contents for name, contents in reversed(files.items())}
    archives = {"a.zip": zip_of(inside), "b.tar": tar_of(inside), "c.tar.gz": tar_of(inside, "w:gz")}
    archives |= {"d.tar.bz2": tar_of(files, "w:bz2"), "e.tar.xz": tar_of(files, "w:xz"), "in/f.zip": zip_of(files, 0)}
    folder_of(tmp_path, archives)
    for path in [*list(archives)[:-1], "in"]:
        assert_whole(read(tmp_path / path), None if layout == "sidecar" else layout)


@every_layout
def test_on_s3(tmp_path, minio, layout, files):
    url = minio.new_store()
    for name, contents in files.items():
        minio.fs.pipe_file(f"{url}/{name}", contents.encode() if isinstance(contents, str) else contents)
    assert_whole(read(url, storage_options=minio.options), layout)


def test_archives_and_patterns_on_s3(minio):
    url = minio.new_store().replace(" [1]", "")
    files = LAYOUTS["metadata.csv"][1]
    archives = {"a.zip": zip_of(files), "b.tar": tar_of(files), "c.tgz": tar_of(files, "w:gz")}
    for name, contents in (archives | LAYOUTS["webdataset"][1]).items():
        minio.fs.pipe_file(f"{url}/{name}", contents)
    for path in [*archives, "{00000..00002}.tar", "0*.tar"]:
        assert_whole(read(f"{url}/{path}", storage_options={"s3": minio.options}))


@pytest.mark.parametrize("name", ["parquet", "metadata.jsonl", "webdataset"])
def test_on_a_hub_and_a_web_server(tmp_path, name):
    layout, files = LAYOUTS[name]
    root = folder_of(tmp_path, files | {"README.md": "# Birds", ".gitattributes": ""})
    with serving_hub(root, "me/birds") as hub:
        options = {"endpoint": hub.endpoint, "token": False}
        assert_whole(read("hf://datasets/me/birds", storage_options=options), layout)
        assert_whole(read("hf://datasets/me/birds/**", storage_options=options), layout)
        with pytest.raises(UsageError, match="does not exist"):
            read("hf://datasets/me/other", storage_options=options)
    with serving_folder(root) as address:
        assert_whole(read(f"{address}/{{00000..00002}}.tar" if name == "webdataset" else f"{address}/"), layout)


def test_at_other_urls(tmp_path):
    files = LAYOUTS["txt"][1]
    for path in folder_of(tmp_path / "f", files).iterdir():
        fsspec.filesystem("memory").pipe(f"/{tmp_path.name}/{path.name}", path.read_bytes())
    (tmp_path / "a.zip").write_bytes(zip_of({f"in/{name}": contents for name, contents in files.items()}))
    for url in (f"memory://{tmp_path.name}", (tmp_path / "f").as_uri(), f"zip://in::{tmp_path}/a.zip"):
        assert_whole(read(url), "sidecar")


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("coco", "annotations/captions_train2017.json"),
        ("captions.csv", "captions.csv"),
        ("metadata.parquet", "metadata.parquet"),
        ("parquet", "data/train-0.parquet"),
        ("parquet", "data/*.parquet"),
        ("txt", "*.png"),
        ("img2dataset tars", "*.tar"),
        ("webdataset", "{00000..00002}.tar"),
    ],
)
def test_the_path_may_name_files(tmp_path, name, path):
    layout, files = LAYOUTS[name]
    assert_whole(read(folder_of(tmp_path, files | {"unrelated/photo.jpg": None}) / path), layout)


def test_a_linked_file_keeps_its_name(tmp_path):
    """The Hugging Face cache stores its files in this way."""
    folder_of(tmp_path, {"blobs/9f2c": LAYOUTS["parquet"][1]["data/train-0.parquet"]})
    (tmp_path / "train.parquet").symlink_to("blobs/9f2c")
    assert_whole(read(tmp_path / "train.parquet"), "parquet")


def test_folders_and_file_names_can_be_the_captions(tmp_path):
    root = folder_of(tmp_path, {"10_big_dog/good_boy_01.png": None, "test tube/x.png": None})
    by_folder = read(root, captions="folders")
    assert (by_folder.layout, list(by_folder.captions.values())) == ("folders", [["big dog"], ["test tube"]])
    assert "repeat nothing" in by_folder.notes
    assert list(read(root, captions="filenames").captions.values()) == [["good boy"], ["x"]]
    assert read(root, captioned=False).layout == "images"


def test_sidecars_pair_with_their_images(tmp_path):
    files = {"a.png": None, "a.txt": "one\r\n\r\n two \r\n", "sub/b.v2.JPG": None, "sub/b.v2.caption": "007"}
    files |= {"c.webp": None, "c.webp.TXT": "null", "sub/b.v3.JPG": None, "sub/b.v3.txt": "three"}
    expected = {"a.png": ["one", "two"], "sub/b.v2.JPG": ["007"], "sub/b.v3.JPG": ["three"], "c.webp": ["null"]}
    assert read(folder_of(tmp_path / "f", files), caption_lines="alternatives").captions == expected
    archive = folder_of(tmp_path, {"a.tar": tar_of(files)}) / "a.tar"
    assert read(archive, caption_lines="alternatives").captions == expected


def test_coco_gives_all_captions_and_its_splits(tmp_path):
    train = json.loads(coco(range(3)))
    train["annotations"] += [{"image_id": 10, "caption": f"more {number}"} for number in range(5)]
    splits = ["train"] * 3 + ["val"] * 2 + ["test"]
    files = {f"{splits[n]}2017/{name}.png": png(n) for n, name in enumerate(NAMES)}
    files["annotations/captions_train2017.json"] = json.dumps(train)
    files["annotations/captions_val2017.json"] = coco([3, 4])
    found = read(folder_of(tmp_path, files))
    assert [example.split for example in found.examples.values()] == ["train"] * 3 + ["validation"] * 2
    assert (len(found.pairs[0][1]), found.test, found.skipped) == (6, 1, {})


@pytest.mark.parametrize("word", ["validation", "val", "valid", "dev", "Val"])
def test_splits_are_found_in_folders_file_names_and_columns(tmp_path, word):
    def shard(number):
        return parquet_of([{"image": {"bytes": png(number)}, "text": "x"}])

    splits = ["train", word, "test"]
    for name, files in {
        "folders": {f"set/{split}/0.{end}": c for split in splits for end, c in (("png", None), ("txt", "x"))},
        "parquet": {f"data/{split}-00000-of-00001.parquet": shard(n) for n, split in enumerate(splits)},
        "tars": {f"cc-{split}-0.tar": tar_of({"0.png": None, "0.txt": "x"}) for split in splits},
        "tables": images() | {f"{s}.csv": f"image,text\n{NAMES[n]}.png,x" for n, s in enumerate(splits)},
        "column": images()
        | {"t.csv": "image,text,split\n" + "".join(f"00{n}.png,x,{s}\n" for n, s in enumerate(splits))},
    }.items():
        found = read(folder_of(tmp_path / name, files))
        assert (sorted(e.split for e in found.examples.values()), found.test) == (["train", "validation"], 1), name
    assert read(tmp_path / "parquet/data/test-00000-of-00001.parquet").pairs == [(2, ["x"])]


def test_a_missing_or_truncated_shard_costs_only_its_own_examples(tmp_path):
    files = webdataset(lambda caption: {"txt": caption})
    del files["00001.tar"]
    files["00002.tar"] = files["00002.tar"][:2048]  # between two members
    found = read(folder_of(tmp_path, files) / "{00000..00002}.tar")
    assert found.pairs == [*EXPECTED[:2], EXPECTED[4]]
    assert found.skipped == {
        "00001.tar": "a shard of the pattern is missing",
        "00002.tar": "the archive is truncated or damaged",
    }


def test_keys_that_repeat_in_a_tar_keep_their_own_captions(tmp_path):
    members = [("0.png", png(1)), ("0.txt", "one"), ("0.png", png(2)), ("0.txt", "two")]
    assert read(folder_of(tmp_path, {"a.tar": tar_of(members)})).pairs == [(1, ["one"]), (2, ["two"])]


def test_parquet_rows_without_bytes(tmp_path):
    listed = embedded(lambda data, text: {"image": {"bytes": data, "path": None}, "text": text, "status": None})
    listed[1]["image"] = {"bytes": None, "path": "files/1.png"}
    listed += [{"image": None, "text": "x", "status": "failed_to_download"}]
    listed += [{"image": {"bytes": None, "path": "../secret.png"}, "text": "x"}]
    files = {"d/a.parquet": parquet_of(listed), "d/files/1.png": png(1), "secret.png": None, "d/b.parquet": "?"}
    folder_of(tmp_path, files)
    found = read(tmp_path / "d")
    assert found.pairs == EXPECTED
    assert found.skipped["a.parquet#6"] == "no image in its row (failed_to_download)"
    assert "data.allow_outside" in found.skipped["a.parquet#7/../secret.png"]
    assert "not a parquet file" in found.skipped["b.parquet"]


def test_other_columns_stay_with_each_example(tmp_path):
    extra = {"score": 6.5, "year": 1999, "code": "007"}
    for name, files in {
        "csv": {"a.png": None, "t.csv": "image,text,Score,year,code\na.png,x,6.5,1999,007"},
        "semicolons": {"a.png": None, "t.csv": "image;text;score;year;code\na.png;x;6,5;1999;007"},
        "jsonl": {"a.png": None, "metadata.jsonl": jsonl({"file_name": "a.png", "text": "x"} | extra)},
        "beside": {"a.png": None, "a.txt": "x", "scores.csv": "image,score,year,code\na.png,6.5,1999,007"},
        "tar": {"0.tar": tar_of({"a.png": None, "a.txt": "x", "a.json": json.dumps(extra)})},
        "parquet": {"a.parquet": parquet_of([{"jpg": png(), "text": "x", "raw": b"\0"} | extra])},
    }.items():
        (example,) = read(folder_of(tmp_path / name, files)).examples.values()
        assert example.columns == extra, name


def test_an_archive_beside_its_unpacked_files_is_not_read_twice(tmp_path):
    files = LAYOUTS["txt"][1]
    found = read(folder_of(tmp_path, {f"birds/{name}": c for name, c in files.items()} | {"birds.zip": zip_of(files)}))
    assert_whole(found)
    assert "Left out birds.zip" in found.notes


def test_images_may_lie_apart_from_their_table(tmp_path):
    folder_of(tmp_path, images("pictures/") | {"pictures.zip": zip_of(images("train2017/")), "text/c.json": coco()})
    for place in ("pictures", "pictures.zip"):
        assert_whole(read(tmp_path / "text/c.json", images=str(tmp_path / place)), "coco")
    with pytest.raises(UsageError, match=r"data\.images"):
        read(tmp_path / "text")
    shutil.move(tmp_path / "pictures.zip", tmp_path / "text")
    assert_whole(read(tmp_path / "text"), "coco")


_TABLE_AND_SIDECARS = LAYOUTS["metadata.parquet"][1] | {f"{name}.txt": "another" for name in NAMES}
_SIDECARS_AND_TABLE = LAYOUTS["txt"][1] | {"t.csv": "image,text\n000.png,other"}
_OTHER_COLUMN = images() | {"t.csv": table("image", "Legende")}
_TWO_IMAGES = embedded(lambda data, text: {"source": {"bytes": png(99)}, "image": {"bytes": data}, "text": text})
_TARS = {"0.tar": tar_of({"a.png": None}), "1.tar": tar_of({"a.png": None})}
_TWO_CAPTIONS = images() | {"t.jsonl": jsonl(*(row | {"text": "other"} for row in rows("image", "caption")))}
_TWO_PATHS = jsonl(*({"before": "000.png"} | row for row in rows("after", "text")))
_TWO_ENDINGS = webdataset(lambda caption: {"txt": caption, "jpg": png(99)})
_TWO_FOLDERS = images("large/") | dict.fromkeys(images("small/")) | {"captions.csv": table("image", "text")}
_COCO_AND_TABLE = LAYOUTS["coco"][1] | {"t.csv": "image,text\ntrain2017/000.png,other"}


@pytest.mark.parametrize(
    ("files", "message", "key", "value"),
    [
        (_TABLE_AND_SIDECARS, "data.layout: .* `imagefolder` or `sidecar`", "layout", "imagefolder"),
        (_SIDECARS_AND_TABLE, "data.layout: .*t.csv.*000.txt", "layout", "sidecar"),
        (LAYOUTS["parquet"][1] | _TARS, "data.layout: .* `webdataset` .* and `parquet`", "layout", "parquet"),
        (_COCO_AND_TABLE, "captions_train2017.json and in t.csv", "layout", "coco"),
        (_TWO_CAPTIONS, "data.caption_column: .* `text` and `caption`", "caption_column", "Caption"),
        (_OTHER_COLUMN, "`legende`; see `data.caption_column`", "caption_column", "Legende"),
        ({"a.parquet": parquet_of(_TWO_IMAGES)}, "data.image_column: .* `source` and `image`", "image_column", "image"),
        (images() | {"t.jsonl": _TWO_PATHS}, "data.image_column: .* `before` and `after`", "image_column", "after"),
        (_TWO_ENDINGS, "data.image_column: .* `jpg` and `png`", "image_column", "png"),
        (_TWO_FOLDERS, "data.images: .* large/000.png, small/000.png", "images", "large"),
    ],
)
def test_what_is_ambiguous_names_the_key_that_settles_it(tmp_path, files, message, key, value):
    with pytest.raises(UsageError, match=message):
        read(folder_of(tmp_path, files))
    assert_whole(read(tmp_path, **{key: value}))


def test_several_caption_columns_are_alternatives(tmp_path):
    root = folder_of(tmp_path, {"a.png": None, "t.csv": "image,short,long\na.png,x,y"})
    assert read(root, caption_column=["short", "long"]).captions == {"a.png": ["x", "y"]}


@pytest.mark.parametrize(
    "files",
    [
        {"laion.parquet": parquet_of([{"URL": "https://x/a.jpg", "TEXT": "a cat"}])},
        {"cc12m.tsv": "https://x/a.jpg\ta cat\nhttps://x/b\ta dog\n"},
        {"list.csv": "url,caption\nhttps://x/a.jpg,a cat\n"},
        {"list.jsonl": jsonl({"image": "https://x/a.jpg", "text": "a cat"})},
    ],
)
def test_a_list_of_urls_points_to_img2dataset(tmp_path, files):
    for path in (folder_of(tmp_path, files), tmp_path / next(iter(files))):
        with pytest.raises(UsageError, match=r"lists URLs, and holds no pixels.*img2dataset"):
            read(path)


@pytest.mark.parametrize(
    ("files", "path", "message"),
    [
        ({}, "", "no images. It is empty"),
        ({}, "gone", "does not exist"),
        ({"a.png": None}, "*.tar", "matches no file"),
        ({"a.png": None}, "{0..99999999}.tar", "limit of 1,000,000 names"),
        ({"data.arrow": ""}, "", "no images .* It holds data.arrow"),
        ({"data.zip": "?"}, "", "data.zip"),
        ({"a.parquet": parquet_of([{"image": {"bytes": png()}, "label": 1}])}, "", "caption_column: .* `label`"),
        (
            images() | {"captions.csv": table("image", "text", "x")},
            "",
            r"leads to no image \(x000.png: not found; see `data.images`",
        ),
    ],
)
def test_a_source_without_examples_is_explained(tmp_path, files, path, message):
    with pytest.raises(UsageError, match=message):
        read(folder_of(tmp_path, files) / path)


def test_a_missing_file_never_gives_its_caption_to_a_namesake(tmp_path):
    files = {"cats/1.png": png(1), "cats/2.png": png(2), "dogs/3.png": png(3)}
    for start in ("", "/gone/", "D:\\gone\\"):
        listed = [{"image": f"{start}{name}", "text": name[:3]} for name in ["dogs/1.png", *files]]
        found = read(folder_of(tmp_path, files | {"t.jsonl": jsonl(*listed)}))
        assert found.pairs == [(1, ["cat"]), (2, ["cat"]), (3, ["dog"])]
        assert list(found.skipped.values()) == ["listed in t.jsonl, but not found"]


def test_clutter_runs_and_link_loops_are_left_out(tmp_path):
    own = ["runs/x/previews/latest.png", "out/0.png", "c.contact-sheet.png", "shared/data/x.png"]
    markers = dict.fromkeys(["out/.cascade-samples", "shared/.cascade-prepared"], "")
    markers["runs/x/run.json"] = '{"format": 1, "id": "a", "created": 0}'
    root = folder_of(tmp_path, dict.fromkeys(["a.png", "verbs/run.png", *own]) | markers | {"verbs/run.json": "{}"})
    (root / "loop").symlink_to(root)
    assert list(read(root, captioned=False).examples) == ["a.png", "verbs/run.png"]
