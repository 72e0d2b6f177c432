import json
import unicodedata

import pytest
from PIL import Image

from schemas.config import DataConfig
from schemas.errors import UsageError
from workers.data.scan import scan


def folder_of(root, files):
    for name, contents in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if contents is None:
            Image.new("RGB", (4, 4)).save(path, "PNG")
        else:
            path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return root


def jsonl(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def scanned(root, captioned=True, **options):
    return scan(DataConfig(path=str(root), **{"validation": 0} | options), captioned=captioned)


def captions(root, **options):
    return {example.source: example.captions for example in scanned(root, **options).examples}


def test_sidecars_give_a_caption_a_line(tmp_path):
    files = {"a.png": None, "a.txt": "one\r\n\r\n two \r\n", "sub/b.v2.JPG": None, "sub/b.v2.caption": "007"}
    files |= {"c.webp": None, "c.webp.TXT": "null"}
    assert captions(folder_of(tmp_path, files)) == {
        "a.png": ["one", "two"],
        "sub/b.v2.JPG": ["007"],
        "c.webp": ["null"],
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_captions_are_read_as_they_were_meant(tmp_path, encoding):
    assert captions(folder_of(tmp_path, {"a.png": None, "a.txt": "café\xa0“x”".encode(encoding)})) == {
        "a.png": ["café “x”"]
    }


def test_metadata_paths_are_relative_to_their_file_however_they_are_spelt(tmp_path):
    rows = jsonl(
        {"file_name": "x\\a.png", "text": "one\u2028line"},
        {"file_name": "./café.png", "Caption": ["two", "three"]},
        {"file_name": str(tmp_path / "set/c.png"), "text": 1.5},
    )
    decomposed = unicodedata.normalize("NFD", "set/café.png")
    root = folder_of(tmp_path, {"set/metadata.jsonl": rows, "set/x/a.png": None, decomposed: None, "set/c.png": None})
    assert captions(root) == {"set/x/a.png": ["one\u2028line"], "set/café.png": ["two", "three"], "set/c.png": ["1.5"]}


def test_folders_and_file_names_can_be_the_captions(tmp_path):
    root = folder_of(tmp_path, {"10_big_dog/good_boy_01.png": None})
    assert list(captions(root, captions="folders").values()) == [["big dog"]]
    assert list(captions(root, captions="filenames").values()) == [["good boy"]]


def test_images_without_a_caption_and_captions_without_an_image_are_counted(tmp_path):
    rows = jsonl(*({"file_name": name, "text": "x"} for name in ("a.png", "b.png", "../gone.png")))
    root = folder_of(tmp_path, {"metadata.jsonl": rows, "a.png": None, "b.png": None, "c.png": None})
    assert [item.source for item in scanned(root).skipped] == ["../gone.png", "c.png"]
    assert captions(root, keep_uncaptioned=True)["c.png"] == []
    with pytest.raises(UsageError, match=r"2 of the 4 images .* are unusable"):
        scanned(root, max_unusable=0.25)


def test_clutter_runs_and_link_loops_are_left_out(tmp_path):
    clutter = ["._a.png", "__MACOSX/a.png", ".ipynb_checkpoints/a.png", "runs/x/previews/latest.png", "out/0.png"]
    root = folder_of(
        tmp_path, dict.fromkeys(["a.png", *clutter]) | {"runs/x/run.json": "{}", "out/.cascade-samples": ""}
    )
    (root / "loop").symlink_to(root)
    assert list(captions(root, captioned=False)) == ["a.png"]


def test_validation_and_test_folders_are_never_trained_on(tmp_path):
    root = folder_of(tmp_path, dict.fromkeys(["train/a.png", "val/b.png", "test/c.png"]))
    examples = scanned(root, captioned=False).examples
    assert [(example.source, example.held_out) for example in examples] == [("train/a.png", False), ("val/b.png", True)]


def test_adding_files_moves_none_across_the_split(tmp_path):
    def held_out():
        return {e.source for e in scanned(tmp_path, captioned=False, validation=0.25).examples if e.held_out}

    folder_of(tmp_path, {f"m{number}.png": "" for number in range(200)})
    before = held_out()
    folder_of(tmp_path, {f"a{number}.png": "" for number in range(50)})
    assert 30 < len(before) < 70
    assert {name for name in held_out() if name.startswith("m")} == before


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "no images .* It is empty"),
        ({"data.parquet": ""}, "no images .* It holds data.parquet"),
        ({"a.png": None}, "no image .* has a caption.*text: null"),
        ({"a.png": None, "metadata.json1": "{}"}, "Found metadata.json1"),
        ({"a.png": None, "metadata.jsonl": "\n{oops"}, "line 2 is not valid JSON"),
        ({"a.png": None, "metadata.jsonl": jsonl({"image": "a.png"})}, "line 1 has no `file_name`"),
        ({"a.png": None, "metadata.jsonl": jsonl({"file_name": "a.png", "label": 1})}, "No line of metadata.jsonl"),
    ],
)
def test_a_folder_that_cannot_be_trained_on_is_explained(tmp_path, files, message):
    with pytest.raises(UsageError, match=message):
        scanned(folder_of(tmp_path, files))
