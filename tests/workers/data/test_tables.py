"""Tests tables as people and spreadsheets save them."""

import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from schemas.errors import UsageError
from tests.workers.data.support import LAYOUTS, as_bytes, delimited, folder_of, png, read, tar_of, zip_of
from workers.data.captions import clean_captions

ROWS = [["a.png", "a café, by night"], ["b.png", "NA"], ["c.png", "007"], ["d.png", 'a "null"; or not']]
CLEAN = delimited(["image", "caption"], *ROWS)
IMAGES = {name: png(number) for number, (name, _) in enumerate(ROWS)}


def captions(root, contents, name="captions.csv"):
    found = read(folder_of(root, IMAGES | {name: contents}))
    return found.captions | found.skipped


@pytest.mark.parametrize(
    "contents",
    [
        CLEAN,
        CLEAN.replace("\r\n", "\n").rstrip(),
        CLEAN.replace("\r\n", "\r"),
        CLEAN.replace("\r\n", "\r\r\n"),
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16")),
        *(delimited(["image", "caption"], *ROWS, delimiter=delimiter) for delimiter in ";\t|"),
        "sep=;\r\n" + delimited(["image", "caption"], *ROWS, delimiter=";"),
        delimited([" IMAGE ", "Caption"], *ROWS),
        delimited(["Prompt", "File Name"], *(reversed(row) for row in ROWS)),
        delimited(["My birds", ""], ["Made on Monday, by me"], [], ["image", "caption"], *ROWS),
        delimited(
            ["Captions", "", ""], ["image", "caption", ""], ["", "", ""], *([*row, ""] for row in ROWS), ["", "", ""]
        ),
        delimited(["", "image", "caption"], *([number, *row] for number, row in enumerate(ROWS))),
        delimited(*ROWS),
        delimited(["Bild", "caption"], *ROWS),
        delimited(["image", "caption"], *ROWS[:2], ["image", "caption"], *ROWS[2:]),
        'image, caption\na.png, "a café, by night" \nb.png , NA\nc.png, 007\nd.png, a "null"; or not\n',
        "image,caption\n" + "".join(f"{name},{text}\n" for name, text in ROWS),
    ],
)
def test_every_way_to_save_a_table_gives_the_same(tmp_path, contents):
    assert captions(tmp_path, contents) == {name: [text] for name, text in ROWS}


def test_quotes_that_belong_to_a_caption_stay(tmp_path):
    found = captions(tmp_path, 'image\tcaption\na.png\t"Hello" she said\nb.png\t"two\nlines"\n', "captions.tsv")
    assert (found["a.png"], found["b.png"]) == (['"Hello" she said'], ["two\nlines"])


@pytest.mark.parametrize(
    "said",
    [['"Open sign on a door', "a blue car", "x", "y"], ['"open', "x", 'a 12"', '"last'], ["x", '"a', '"b', 'c"']],
)
@pytest.mark.parametrize("order", [1, -1])
def test_a_tsv_without_quoting_keeps_its_quotes(tmp_path, said, order):
    lines = ["\t".join(row[::order]) for row in [("image", "caption"), *zip(IMAGES, said, strict=True)]]
    assert captions(tmp_path, "\n".join(lines), "captions.tsv") == {n: [t] for n, t in zip(IMAGES, said, strict=True)}


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    "text", ["a lake\nscanned from lake.jpg{} 1998", "a lake\nlake.jpg{}1998", "like a.png{} but\nblue"]
)
def test_a_quoted_caption_may_span_lines_and_mention_files(tmp_path, delimiter, text):
    rows = [["a.png", text.format(delimiter)], ["b.png", "a car"]]
    found = captions(tmp_path, delimited(["image", "caption"], *rows, delimiter=delimiter))
    assert [[name, *found[name]] for name, _ in rows] == rows


@pytest.mark.parametrize("header", ["id,caption", "id,file_name,caption", "folder_and_name,file_name,caption"])
def test_the_image_column_is_the_one_that_names_images(tmp_path, header):
    cells = {"id": "a", "file_name": "a.png", "folder_and_name": "./a.png", "caption": "x"}
    assert captions(tmp_path, f"{header}\n{','.join(map(cells.get, header.split(',')))}")["a.png"] == ["x"]


def test_two_columns_of_images_with_the_same_names_are_asked_about(tmp_path):
    files = {"in/a.png": png(1), "out/a.png": png(2), "t.csv": "source,target,text\nin/a.png,out/a.png,x"}
    with pytest.raises(UsageError, match=r"data\.image_column: .* `source` and `target`"):
        read(folder_of(tmp_path, files))
    assert read(tmp_path, image_column="target").pairs == [(2, ["x"])]


def test_repeated_rows_and_saved_lists_are_alternatives(tmp_path):
    assert captions(tmp_path, "image,caption\na.png,x\na.png,y\na.png,x\n")["a.png"] == ["x", "y"]
    assert captions(tmp_path, delimited(["image", "captions"], ["a.png", ["x", "y"]]))["a.png"] == ["x", "y"]
    assert captions(tmp_path, """image,caption\na.png,['x' "y's"]""")["a.png"] == ["x", "y's"]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ('image,caption\na.png,"open\nb.png,x\n', "line 2 opens a quote"),
        ('image,caption\na.png,"open\nb.png,12"\n', "line 2 opens a quote"),
        ("a.png\t0\ta dog\n", "has no header"),
        ("image,caption,score\na.png,x,1\nb.png,x, y,2\n", "line 3 has 4 cells, and the header 3"),
        ("image,caption,Caption\na.png,x,y\n", "two columns are named `caption`"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(tmp_path, contents, message):
    with pytest.raises(UsageError, match=message):
        captions(tmp_path, contents)


characters = st.characters(exclude_categories=["Cs", "Cc"]) | st.sampled_from(",;\t|\"' \n")
texts = st.text(characters, min_size=1, max_size=20)


@given(
    st.lists(texts.filter(lambda text: clean_captions([text])), min_size=4, max_size=4),
    st.sampled_from([",", ";", "\t", "|", "jsonl"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_caption_comes_back(said, kind, encoding):
    rows = list(zip(IMAGES, said, strict=True))
    if kind == "jsonl":
        name, text = "t.jsonl", "\r\n".join(json.dumps({"image": n, "text": t}, ensure_ascii=False) for n, t in rows)
    else:
        name, text = "t.csv", delimited(["image", "text"], *rows, delimiter=kind)
    with tempfile.TemporaryDirectory() as folder:
        assert captions(Path(folder), text.encode(encoding), name) == {n: clean_captions([t]) for n, t in rows}


def result_or_clear_error(files):
    with tempfile.TemporaryDirectory() as folder:
        try:
            found = read(folder_of(Path(folder), files))
        except UsageError as error:
            assert str(error).startswith("data.")
        else:
            assert found.examples or found.skipped or found.test
            assert all(isinstance(text, str) and text.encode() for e in found.examples.values() for text in e.captions)


pieces = st.sampled_from(
    ["image", "caption", "text", "a.png", "b.png", "../", "/", "\\", '"', "\n", "\r", "\0", *",;\t "]
)
words = st.lists(pieces | st.text(max_size=3), max_size=30).map("".join)
keys = st.sampled_from(
    ["file_name", "image", "text", "caption", "images", "annotations", "id", "image_id", "a.png", "split"]
)
values = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | pieces | st.just("\ud800"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=4),
    max_leaves=10,
)


@settings(max_examples=200)
@given(
    st.sampled_from(["captions.csv", "metadata.jsonl", "captions.json"]), words | st.binary(max_size=40), st.booleans()
)
def test_any_text_gives_a_result_or_a_clear_error(name, contents, with_header):
    header = b"image,caption\n" if with_header else b""
    result_or_clear_error(IMAGES | {name: header + as_bytes(contents)})


@settings(max_examples=200)
@given(st.sampled_from(["metadata.jsonl", "captions.json", "a.json"]), values, st.booleans())
def test_any_json_gives_a_result_or_a_clear_error(name, value, with_image):
    value = value | {"file_name": "a.png"} if with_image and isinstance(value, dict) else value
    result_or_clear_error(IMAGES | {name: json.dumps(value)})


_TEXT = LAYOUTS["metadata.csv"][1]
_PACKED = [
    *LAYOUTS["parquet"][1].items(),
    ("metadata.parquet", LAYOUTS["metadata.parquet"][1]["metadata.parquet"]),
    ("a.zip", zip_of(_TEXT)),
    ("a.tar", tar_of(_TEXT)),
    ("a.tar.gz", tar_of(_TEXT, "w:gz")),
]


@settings(max_examples=200)
@given(st.sampled_from(_PACKED), st.floats(0, 1, exclude_max=True), st.none() | st.integers(0, 255))
def test_any_damage_to_an_archive_or_parquet_gives_a_result_or_a_clear_error(file, where, byte):
    name, data = file
    at = int(where * len(data))
    result_or_clear_error({name: data[:at] if byte is None else data[:at] + bytes([byte]) + data[at + 1 :]})


def test_a_run_without_text_is_not_told_that_a_table_has_no_captions(tmp_path):
    folder = folder_of(tmp_path, IMAGES | {"metadata.csv": delimited(["image", "level"], *([n, 1] for n in IMAGES))})
    found = read(folder, captioned=False)
    assert len(found.examples) == len(IMAGES)
    assert "no captions" not in found.notes
