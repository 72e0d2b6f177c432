"""Tests that captions are read as their authors meant them."""

import json
import os

import pytest

from schemas.errors import UsageError
from tests.support import cascade, changed, write_config
from tests.workers.data.support import (
    captioned,
    folder_of,
    jsonl,
    parquet_of,
    png,
    prepared,
    read,
    report_on,
    tar_of,
    zip_of,
)

IN_OTHER_ENCODINGS = {
    "shift_jis": "赤い鳥",
    "gbk": "红色的小鸟",
    "cp1251": "красная птица",
    "cp949": "빨간 새",
    "utf-16-le": "красная птица",
    "windows-1252": "un café",
}


def with_data(config, root, files, **keys):
    return changed(config, data={"path": str(folder_of(root, files)), "validation": 0} | keys)


def test_each_file_that_is_not_utf8_is_named(config, tmp_path):
    files = captioned({name: text.encode(name) for name, text in IN_OTHER_ENCODINGS.items()})
    with pytest.raises(UsageError, match=r"data\.encoding") as refusal:
        report_on(with_data(config, tmp_path / "d", files))
    assert all(f"{name}.txt: line 1 is not UTF-8" in str(refusal.value) for name in IN_OTHER_ENCODINGS)


def test_one_undecodable_caption_file_refuses_training(config, tmp_path):
    files = captioned(dict.fromkeys(range(20), "a dot") | {"z": "a dot\ncafé".encode("cp1252")})
    config = with_data(config, tmp_path / "d", files)
    with pytest.raises(UsageError, match=r"data\.encoding: .*z\.txt, line 2 is not UTF-8"):
        prepared(config)
    assert prepared(changed(config, data__max_unusable=1)).dataset.examples()["base"] == 20


@pytest.mark.parametrize(("encoding", "text"), IN_OTHER_ENCODINGS.items())
def test_data_encoding_applies_to_every_file_without_a_byte_order_mark(tmp_path, encoding, text):
    kinds = {
        "a.txt": text,
        "a.json": json.dumps({"caption": text}, ensure_ascii=False),
        "metadata.csv": f"file_name,text\r\na.png,{text}\r\n",
        "metadata.jsonl": jsonl({"file_name": "a.png", "text": text}),
        "captions.json": json.dumps({"a.png": text}, ensure_ascii=False),
    }
    for name, contents in kinds.items():
        for saved_as in (encoding, "utf-8-sig", "utf-16"):
            root = folder_of(tmp_path / name, {"a.png": None, name: contents.encode(saved_as)})
            assert read(root, encoding=encoding).captions == {"a.png": [text]}


@pytest.mark.parametrize("name", ["metadata.csv", "list.csv"])
@pytest.mark.parametrize("needs_captions", [True, False])
def test_a_table_in_another_encoding_is_named_with_its_line(tmp_path, name, needs_captions):
    table = "file_name,text\n" + "a.png,a bird\n" * 5000 + "a.png,红色的小鸟\n"
    with pytest.raises(UsageError, match=rf"data\.encoding: in .*{name}, line 5002 is not UTF-8"):
        read(folder_of(tmp_path, {"a.png": None, name: table.encode("gbk")}), captioned=needs_captions)


def test_bytes_in_a_parquet_column_follow_the_encoding(tmp_path):
    root = folder_of(tmp_path, {"a.parquet": parquet_of([{"jpg": png(), "txt": "红色".encode("gbk")}])})
    with pytest.raises(UsageError, match=r"data\.encoding: .*a\.parquet, row 0"):
        read(root)
    assert read(root, encoding="gbk").pairs == [(0, ["红色"])]


SEVERAL_LINES = {
    "generator": "a red bird\nNegative prompt: blurry, ugly\nSteps: 20, Seed: 1",
    "json": '{\n  "caption": "a red bird",\n  "style": "photo"\n}',
    "paragraphs": "A red bird on a branch.\n\n**Details:**\n- Lighting: soft\n\nThe mood is calm.",
    "wrapped": "a small red bird sitting on a\nsnowy branch in the early\nmorning",
}


@pytest.mark.parametrize("pack", [dict, lambda files: {"0.tar": tar_of(files), "1.tar": tar_of({})}])
def test_a_multi_line_caption_file_needs_caption_lines(tmp_path, pack):
    root = folder_of(tmp_path, pack(captioned(SEVERAL_LINES)))
    question = r"(?s)data\.caption_lines: .*generator\.txt.*Negative prompt.*`alternatives`.*`whole`.*`first`"
    with pytest.raises(UsageError, match=question):
        read(root)

    def captions(meaning):
        return [texts for _, texts in read(root, caption_lines=meaning).pairs]

    assert captions("whole") == [[text] for text in SEVERAL_LINES.values()]
    assert captions("first") == [text.splitlines()[:1] for text in SEVERAL_LINES.values()]
    assert sum(map(len, captions("alternatives"))) == 14


def test_blank_or_unused_lines_do_not_need_caption_lines(tmp_path):
    assert read(folder_of(tmp_path, captioned({"a": "\r\n a bird \r\n\r\n"}))).captions == {"a.png": ["a bird"]}
    folder_of(tmp_path, captioned(SEVERAL_LINES))
    assert len(read(tmp_path, captioned=False).examples) == len(read(tmp_path, captions="filenames").examples) == 5


@pytest.mark.parametrize(
    "boxes",
    [
        "0 0.51 0.42 0.20 0.31\n1 0.2 0.3 0.1 0.1\n",
        "2 0.5 0.5 0.9 0.9",
        "Car 0.00 0 -1.57 614.24 181.78 727.31 284.77 1.57 1.73 4.15 1.00 1.75 13.22 -1.62",
        "684,8,273,116,0,0,0,0\r\n406,119,265,70,0,0,0,0",
    ],
)
@pytest.mark.parametrize("place", ["images", "labels"])
def test_bounding_boxes_are_not_captions(config, tmp_path, boxes, place):
    files = {"images/a.png": None, f"{place}/a.txt": boxes, "classes.txt": "cat\ndog\nbird\n"}
    config = with_data(config, tmp_path / "d", files)
    with pytest.raises(UsageError, match=r"only rows of numbers.*text: null"):
        prepared(config)
    assert prepared(changed(config, text=None)).dataset.examples()["base"] == 1


@pytest.mark.parametrize("text", ["007", "1 2 3", "3 cats, 2 dogs, 1 bird, 4 fish", "1920 1080 wallpaper"])
def test_a_caption_may_hold_numbers(tmp_path, text):
    assert read(folder_of(tmp_path, captioned({"a": text}))).captions == {"a.png": [text]}


@pytest.mark.parametrize(
    ("asked", "questions", "answered"),
    [
        ("prompt", ["Describe this image."] * 2, "response"),
        ("prompt", ["Describe the photo.", "What is in this picture?"], "description"),
        ("text", ["Name it.", "Tell me more."], "model_output"),
        ("prompt", ["Beschreibe das Bild."] * 2, "beschreibung"),
    ],
)
@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_an_instruction_is_not_taken_for_the_caption(config, tmp_path, asked, questions, answered, kind):
    answers = ["a red dot", "a blue dot"]
    rows = [{asked: question, answered: answer} for question, answer in zip(questions, answers, strict=True)]
    if kind == "jsonl":
        files = {"0.png": png(0), "1.png": png(1)}
        files["metadata.jsonl"] = jsonl(*(row | {"image": f"{n}.png"} for n, row in enumerate(rows)))
    else:
        files = {"a.parquet": parquet_of(row | {"image": {"bytes": png(n)}} for n, row in enumerate(rows))}
    config = with_data(config, tmp_path / "d", files)
    with pytest.raises(UsageError, match=rf"data\.caption_column: .*`{answered}`"):
        prepared(config)
    batch = prepared(changed(config, data__caption_column=answered)).stream().batch(range(8))
    assert set(batch.captions) - {""} == set(answers)


def test_a_prompt_that_drew_the_image_is_its_caption(config, tmp_path):
    prompts = ["a red dot", "a blue dot"]
    rows = [{"image": f"{n}.png", "prompt": prompt, "negative": "too blurry"} for n, prompt in enumerate(prompts)]
    files = {"0.png": png(0), "1.png": png(1), "metadata.jsonl": jsonl(*rows)}
    assert prepared(with_data(config, tmp_path / "d", files)).dataset.captions == 2


_TAGGED = {"a": {"caption": "a red bird", "tags": "bird, branch"}, "b": {"tags": ["car", "blue"]}}


@pytest.mark.parametrize(
    "table",
    [
        {"meta_cap.json": json.dumps(_TAGGED)},
        {"meta.jsonl": jsonl(*({"image_path": f"{name}.png"} | said for name, said in _TAGGED.items()))},
    ],
)
def test_kohyas_tags_are_part_of_the_caption(tmp_path, table):
    root = folder_of(tmp_path, {"a.png": None, "b.png": None} | table)
    assert read(root).captions == {"a.png": ["a red bird, bird, branch"], "b.png": ["car, blue"]}
    assert read(root, caption_column="caption").captions == {"a.png": ["a red bird"]}


_LLAVA = [{"from": "human", "value": "<image>\nDescribe it."}, {"from": "gpt", "value": "a red bird"}]
_MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is it?"}]},
    {"role": "assistant", "content": [{"type": "text", "text": "a red bird"}]},
    {"role": "user", "content": "Sure?"},
    {"role": "assistant", "content": "Yes."},
]


@pytest.mark.parametrize(
    "files",
    [
        {"images/a.png": None, "chat.json": json.dumps([{"id": "a", "image": "a.png", "conversations": _LLAVA}])},
        {"x/a.png": None, "chat.jsonl": jsonl({"images": ["x/a.png"], "messages": _MESSAGES})},
        {"a.parquet": parquet_of([{"image": {"bytes": png()}, "conversations": _LLAVA}])},
        {"a.png": None, "a.json": json.dumps({"conversations": _LLAVA})},
    ],
)
def test_the_caption_of_a_conversation_is_its_first_answer(tmp_path, files):
    assert read(folder_of(tmp_path, files)).pairs == [(0, ["a red bird"])]


@pytest.mark.parametrize("name", ["Flickr8k_text/Flickr8k.token.txt", "results_20130124.token"])
def test_flickrs_token_file(tmp_path, name):
    said = {number: [f'"Red square {number} , view {view} .' for view in (0, 1)] for number in (1, 2)}
    files = {f"Flicker8k_Dataset/{number}.jpg": png(number) for number in said}
    files[name] = "".join(f"{n}.jpg#{view}\t{text}\n" for n in said for view, text in enumerate(said[n]))
    files["Flickr8k_text/Flickr8k.lemma.token.txt"] = "1.jpg#0\tRed square be\n"
    files["Flickr8k_text/ExpertAnnotations.txt"] = "1.jpg\t2.jpg#0\t1\t1\t1\n"
    files["Flickr8k_text/Flickr_8k.testImages.txt"] = "2.jpg\n"
    found = read(folder_of(tmp_path, files))
    assert found.pairs == read(tmp_path / name).pairs == list(said.items())
    assert "Flickr_8k.testImages.txt is not read" in found.notes


def test_images_may_lie_above_the_data(tmp_path):
    folder_of(tmp_path, {"photos/a.png": None, "tables/t.csv": "image,text\na.png,x"})
    assert read(tmp_path / "tables/t.csv", images="../photos").pairs == [(0, ["x"])]


def test_the_answer_to_a_quiz_is_no_caption(tmp_path):
    quiz = [{"from": "human", "value": "Is there a dog?"}, {"from": "gpt", "value": "Yes"}]
    rows = jsonl({"image": "a.png", "conversations": quiz}, {"image": "b.png", "conversations": _LLAVA})
    assert read(folder_of(tmp_path, {"a.png": None, "b.png": None, "t.jsonl": rows})).skipped == {"a.png": "no caption"}


@pytest.mark.parametrize(
    ("image", "text"),
    [
        ("images/{0}/{1}.jpg", "text/{0}/{1}.txt"),
        ("jpg/{0}{1}.jpg", "text_c10/class_{0}/{0}{1}.txt"),
        ("set/{0}/photos/{1}.png", "set/{0}/captions/{1}.caption"),
        ("{0}{1}.png", "captions/{0}{1}.png.txt"),
    ],
)
def test_captions_in_a_folder_beside_the_images(tmp_path, image, text):
    names = [("red", 1), ("red", 2), ("blue", 1)]
    files = {image.format(*name): png(number) for number, name in enumerate(names)}
    files |= {text.format(*name): f"caption {number}" for number, name in enumerate(names)}
    files |= {text.format("blue", 2): "of an image that is gone", "README.txt": "x"}
    for path in (folder_of(tmp_path / "a", files), folder_of(tmp_path / "b", {"a.zip": zip_of(files)})):
        assert read(path).pairs == [(number, [f"caption {number}"]) for number in range(3)]


def test_cubs_lines_are_alternatives_and_other_lines_are_asked_about(tmp_path):
    files = {"images/001.Red/r_1.jpg": None, "text/001.Red/r_1.txt": "this bird is red\na red bird\n"}
    assert read(folder_of(tmp_path, files)).pairs == [(0, ["this bird is red", "a red bird"])]
    with pytest.raises(UsageError, match=r"data\.caption_lines"):
        read(folder_of(tmp_path, {"text/001.Red/r_1.txt": SEVERAL_LINES["paragraphs"]}))


def test_two_folders_of_captions_are_refused(tmp_path):
    with pytest.raises(UsageError, match=r"de/a\.txt, en/a\.txt"):
        read(folder_of(tmp_path, {"images/a.png": None, "de/a.txt": "ein Vogel", "en/a.txt": "a bird"}))


@pytest.mark.parametrize("start", ["", "vehicles/", "train/"])
def test_a_class_may_be_called_train(tmp_path, start):
    files = {f"{start}{kind}/{number}.png": None for kind in ("bus", "car", "train") for number in range(2)}
    found = read(folder_of(tmp_path, files), captions="folders")
    assert list(found.captions.values()) == [[kind] for kind in ("bus", "car", "train") for _ in range(2)]


def test_a_class_that_is_named_like_a_held_out_split_is_pointed_out(tmp_path):
    root = folder_of(tmp_path, {"exam/1.png": None, "test/1.png": None})
    assert "test is read as a split. For a class, put `_` before it" in read(root, captions="folders").notes
    (root / "test").rename(root / "_test")
    assert list(read(root, captions="folders").captions.values()) == [["test"], ["exam"]]


def test_a_name_that_is_not_utf8_is_read_but_gives_no_caption(config, tmp_path):
    name = os.fsdecode(b"caf\xe9")
    root = folder_of(tmp_path / "d", captioned({f"{name}/a": "a red dot"}))
    file = write_config(root.with_name("c.yaml"), changed(config, data__path=root, defaults__steps=1))
    assert json.loads(cascade("data", file, "--json", "--dump", tmp_path / "dump").stdout)["examples"] == 1
    cascade("train", file)
    cascade("init", root, "--out", tmp_path / "new.yaml")
    assert json.loads(cascade("data", tmp_path / "new.yaml", "--json").stdout)["examples"] == 1
    assert "is not UTF-8" in cascade("data", file, "--set", "data.captions=folders", expect=2).stderr
    assert "is not UTF-8" in cascade("init", root / name, "--out", tmp_path / "other.yaml", expect=2).stderr
    assert "is not UTF-8" in cascade("init", ".", cwd=root / name, expect=2, cold=True).stderr


def test_an_ascii_locale_changes_nothing(config, tmp_path):
    files = {f"café/é{number}.png": png(number) for number in range(20)}
    config = with_data(config, tmp_path / "d", files, captions="folders", validation=0.5, split_by="path")
    file = write_config(tmp_path / "c.yaml", config)
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    cascade("data", file, "--dump", tmp_path / "ascii", env=os.environ | ascii_locale, cold=True)
    report_on(config, dump=tmp_path / "utf8")
    assert (tmp_path / "ascii/metadata.jsonl").read_bytes() == (tmp_path / "utf8/metadata.jsonl").read_bytes()
