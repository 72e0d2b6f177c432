"""Tests datasets as they are downloaded, in which a careless reader would train on the wrong thing."""

import json
import os
import sqlite3

import pytest

from orchestrator.api.init import write_config
from schemas.config.loading import load_config
from schemas.errors import UsageError
from tests.support import changed
from tests.web import serving_folder
from tests.workers.data.support import (
    EXPECTED,
    LAYOUTS,
    coco,
    delimited,
    folder_of,
    images,
    number_of,
    parquet_of,
    png,
    prepared,
    read,
    table,
    tar_of,
    zip_of,
)
from workers.data.sources import archives, entries


def splits(root, files):
    found = read(folder_of(root, files), captioned=False)
    return [example.split for example in found.examples.values()] + ["test"] * found.test


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["training_data/train", "training_data/val", "training_data/test"], ["train", "validation", "test"]),
        (["seg_train/x", "seg_test/x"], ["train", "test"]),
        (["DIV2K_train_HR", "DIV2K_valid_HR"], ["train", "validation"]),
        (["default/partial-train", "default/partial-test"], ["train", "test"]),
        (["test tube", "train station", "contest"], ["", "", "train"]),
    ],
)
def test_held_out_folders_are_known_by_their_names(tmp_path, names, expected):
    files = {f"{name}/0.png": None for name in names}
    assert splits(tmp_path / "a", files) == expected
    assert splits(tmp_path / "b", {"my-training-images.zip": zip_of(files)}) == [s or "train" for s in expected]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"flux-dev.zip": zip_of({"0.png": png(1)}), "flux-schnell.zip": zip_of({"0.png": png(2)})}, ["", ""]),
        ({"a/0.png": None, "test/0.png": None, "train.csv": "image,text\na/0.png,x\ntest/0.png,y"}, ["train", "test"]),
        ({"0.png": None, "1.png": None, "test.csv": "image\n1.png\n"}, ["", "test"]),
        (
            dict.fromkeys(["0.png", "1.png", "2.png"]) | {"t.csv": "image,split\n0.png,val2017\n1.png,eval"},
            ["validation", "validation", ""],
        ),
        ({"train/1.png": None, "test.csv": "image,text\n1.png,x"}, ["train"]),
    ],
)
def test_splits_are_inferred_from_table_and_archive_names(tmp_path, files, expected):
    assert splits(tmp_path, files) == expected


def test_a_stray_validation_folder_moves_nothing_across_the_split(config, tmp_path):
    root = folder_of(tmp_path / "d", {f"{number}.png": png(number) for number in range(40)})
    config = changed(config, data__path=root, data__validation=0.25, text=None)
    before = prepared(config).dataset.examples()
    folder_of(root, {"dev/1.png": png(99)})
    assert prepared(config).dataset.examples() == before != {"base": 40, "sr": 40}


@pytest.mark.parametrize("validation", ["holdout", "shards/2.tar"])
def test_a_validation_source_inside_the_data_is_not_trained_on(config, tmp_path, validation):
    files = {"0.png": png(0), "1.png": png(1), "holdout/2.png": png(2)}
    if validation != "holdout":
        files = {f"shards/{n}.tar": tar_of({"0.png": png(n)}) for n in range(3)}
    root = folder_of(tmp_path / "d", files)
    made = prepared(changed(config, data__path=root, data__validation=root / validation, text=None))
    assert {number_of(image) for image in made.stream().batch(range(9)).pixels} == {0, 1}
    assert made.dataset.held_out["base"]["validation"][0].count == 1


@pytest.mark.parametrize("start", ["", "C:\\set\\"])
def test_the_rows_of_a_missing_folder_caption_nothing(tmp_path, start):
    listed = [[f"{start}{kind}s/{number}.png", kind] for kind in ("cat", "dog") for number in range(110)]
    files = {"captions.csv": delimited(["image", "text"], *listed)}
    found = read(folder_of(tmp_path / "a", files | {f"dogs/{number}.png": None for number in range(110)}))
    assert ({tuple(captions) for captions in found.captions.values()}, len(found.skipped)) == ({("dog",)}, 110)
    with pytest.raises(UsageError, match=r"names .*cats/0\.png and .*dogs/0\.png, and only one file"):
        read(folder_of(tmp_path / "b", files | {"0.png": None}))


def test_names_that_differ_only_in_case_keep_their_own_captions(tmp_path):
    files = {"aB.png": png(1), "aB.txt": "one", "Ab.png": png(2), "Ab.txt": "two"}
    for path in (folder_of(tmp_path / "a", files), folder_of(tmp_path / "b", {"a.tar": tar_of(files)})):
        assert read(path).pairs == [(1, ["one"]), (2, ["two"])]


@pytest.mark.parametrize(
    "stray",
    [
        {"lora_config.json": '{"flip_aug": false, "a": [1, {}]}'},
        {"scores.json": '{"000.png": 5.4}'},
        {"boxes.csv": "000.png,10,20,30,40,dog\n"},
        {"dataset.json": '{"labels": [["000.png", 3]]}'},
        {"notes.csv": '"unclosed\n'},
    ],
)
def test_other_files_neither_stop_the_run_nor_become_captions(tmp_path, stray):
    assert read(folder_of(tmp_path, LAYOUTS["txt"][1] | stray)).pairs == EXPECTED


_KARPATHY = [{"filename": f"00{n}.png", "sentences": [{"raw": caption}]} for n, (caption,) in EXPECTED]


@pytest.mark.parametrize(
    "files",
    [
        {
            "train2017.zip": zip_of(images("train2017/")),
            "annotations_trainval2017.zip": zip_of({"annotations/captions_train2017.json": coco()}),
        },
        images("train2017/train2017/") | {"annotations_trainval2017/annotations/captions_train2017.json": coco()},
        images("images/") | {"meta/captions.csv": table("image", "text", "images/")},
        {"images.tar": tar_of(images()), "metadata.tar": tar_of({"captions.csv": table("image", "text")})},
        {f"{n}.tar": tar_of(dict(list(images().items())[n::2])) for n in range(2)}
        | {"captions.txt": table("image", "text")},
        images("x/") | {"dataset.json": json.dumps({"dataset": "x", "images": _KARPATHY})},
    ],
)
def test_a_table_finds_its_images_in_other_folders_and_archives(tmp_path, files):
    found = read(folder_of(tmp_path, files))
    assert (found.pairs, found.skipped) == (EXPECTED, {})


def test_archive_endings_and_split_folders_are_not_captions(tmp_path):
    files = dict.fromkeys(["train/cat/images/2.png", "train/train/3.png", "train/4.png"])
    found = read(folder_of(tmp_path / "a", files | {"dog.zip": zip_of({"1.png": None})}), captions="folders")
    assert list(found.captions.values()) == [["dog"], ["cat"], ["train"]]
    assert found.skipped == {"train/4.png": "no caption"}
    rows = [{"image": {"bytes": png(), "path": "red_fox/1.png"}}, {"image": {"bytes": png(), "path": None}}]
    found = read(folder_of(tmp_path / "b", {"a.parquet": parquet_of(rows)}), captions="folders")
    assert (list(found.captions.values()), list(found.skipped.values())) == ([["red fox"]], ["no caption"])


def test_every_unused_member_of_a_tar_is_reported(tmp_path):
    files = {"1.png": None, "1.seg.png": None, "1.txt": "x", "2.heic": "?", "2.txt": "x", "3.txt": "x"}
    found = read(folder_of(tmp_path, {"a.tar": tar_of(files), "b.tar": tar_of({"1.jpe": None, "1.txt": "x"})}))
    assert found.skipped == {"a.tar/2.heic": "not an image", "a.tar/3": "no image in its sample"}
    assert list(found.examples) == ["a.tar/1.png", "b.tar/1.jpe"]
    assert "seg.png" in found.notes and "seg.png" in read(tmp_path / "a.tar").notes


def test_an_archive_that_is_half_unpacked_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"1 of the 6 images in a\.zip also lie unpacked"):
        read(folder_of(tmp_path, {"a.zip": zip_of(images()), "a/000.png": png(0)}), captioned=False)


def test_too_many_missing_shards_are_refused(config, tmp_path):
    root = folder_of(tmp_path / "d", {"0.tar": tar_of({f"{n}.png": None for n in range(50)}), "1.tar": tar_of({})})
    with pytest.raises(UsageError, match="18 of the 20 shards"):
        prepared(changed(config, text=None, data__path=root / "{0..19}.tar"))


@pytest.mark.parametrize("path", ["", "a.parquet"])
def test_a_replaced_image_is_noticed_behind_a_parquet_path_and_an_old_time(config, tmp_path, path):
    rows = [{"image": {"bytes": data, "path": "a.png"}} for data in (None, png(9))]
    root = folder_of(tmp_path / "d", {"a.parquet": parquet_of(rows)})
    for number in (1, 2):
        os.utime(folder_of(root, {"a.png": png(number)}) / "a.png", (0, 0))
        made = prepared(changed(config, text=None, data__path=root / path))
        assert {number_of(image) for image in made.stream().batch(range(2)).pixels} == {number, 9}


@pytest.mark.parametrize(
    "files", [{"a.tar.gz": tar_of(images(), "w:gz")}, {"a.tar": tar_of(images()), "b.tar": tar_of({})}]
)
def test_large_tars_are_divided_among_tasks(config, tmp_path, monkeypatch, files):
    monkeypatch.setattr(entries, "_MAX_ENTRIES", 2)
    monkeypatch.setattr(archives, "_LARGE_TAR", 0)
    made = prepared(changed(config, text=None, data__path=folder_of(tmp_path / "d", files)))
    assert made.dataset.parts[0].pieces.rows == 3
    assert {number_of(image) for image in made.stream().batch(range(6)).pixels} == set(range(6))


def test_names_on_a_web_server_are_unquoted(tmp_path):
    with serving_folder(folder_of(tmp_path, {"my café.png": None, "t.csv": "image,text\nmy café.png,x"})) as address:
        assert read(address).captions == {"my café.png": ["x"]}


def test_init_finds_captions_under_another_name(tmp_path):
    root = folder_of(tmp_path / "d", {"a.parquet": parquet_of([{"jpg": png(), "en_text": "a red dot", "id": "x 1"}])})
    write_config(str(root), tmp_path / "c.yaml")
    assert load_config(tmp_path / "c.yaml").data.caption_column == ["en_text"]


@pytest.mark.parametrize(
    ("name", "start"), [("cat.{}.png", ""), ("{}/image.png", "/old/set/"), ("images/{}.png", "C:/x/")]
)
def test_reading_a_table_takes_linear_time(tmp_path, monkeypatch, name, start):
    """The work is counted in SQLite instructions, which do not depend on the machine."""
    steps, connect = [], sqlite3.connect

    def counting(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_progress_handler(lambda: steps.append(None), 100)
        return connection

    def work(count):
        names = [name.format(number) for number in range(count)]
        listed = delimited(["image", "text"], *([start + name, "x"] for name in names))
        steps.clear()
        root = folder_of(tmp_path / str(count), dict.fromkeys(names, png()) | {"t.csv": listed})
        assert len(read(root).examples) == count
        return len(steps)

    monkeypatch.setattr(sqlite3, "connect", counting)
    assert work(600) < 4.5 * work(150)
