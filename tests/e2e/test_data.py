"""Tests `cascade data` and `cascade prepare` as a user runs them."""

import json
import re
import signal
from pathlib import Path

import psutil
import pytest
from PIL import Image

from tests.support import alive, cascade, changed, wait_until, write_config
from tests.workers.data.support import LAYOUTS, folder_of, number_of, png, prepared, read, zip_of


@pytest.fixture
def mixed_data(config, tmp_path):
    files = {
        f"train/{n}.{end}": c
        for n in range(4)
        for end, c in (("png", png(n, 8 + 4 * n)), ("txt", "a red dot\nA blue dot"))
    }
    files |= {
        "train/0.json": '{"score": 5}',
        "train/1.txt": "\x1b[2J[red]a red dot a red dot a red dot",
        "train/bare.png": None,
    }
    files |= {
        "train/bad.png": "",
        "train/bad.txt": "x",
        "val/9.png": png(9, 32),
        "val/9.txt": "a dot",
        "test/8.png": png(8),
    }
    config = changed(config, data__path=folder_of(tmp_path / "data", files), stages__sr__image_size=20)
    return write_config(tmp_path / "data/cascade.yaml", config)


def test_data_reports_dumps_and_draws(mixed_data, tmp_path):
    dump = tmp_path / "data/dump"
    report = json.loads(cascade("data", mixed_data, "--json", "--dump", dump).stdout)
    assert (report["layout"], report["examples"]) == ("sidecar", 5)
    assert report["splits"] == {"train": 4, "validation": 1, "test": 1}
    assert report["skipped"] == [
        {"source": "train/bad.png", "reason": "empty file"},
        {"source": "train/bare.png", "reason": "no caption"},
    ]
    assert report["sizes"] == {"smallest": 8, "median": 16, "largest": 32}
    assert (report["captions"], report["missing_captions"], report["truncated_captions"]) == (4, 1, 1)
    assert any("'sr' would mostly learn from enlarged images: 3 of its 4" in line for line in report["warnings"])
    assert Image.open(report["contact_sheet"]).width > 5 * 160
    assert not (tmp_path / "run").exists()

    lines = [json.loads(line) for line in (dump / "metadata.jsonl").read_text().splitlines()]
    pictures = [Image.open(dump / line.pop("file_name")) for line in lines]
    assert [(number_of(picture), picture.size) for picture in pictures] == [(n, (20, 20)) for n in (0, 1, 2, 3, 9)]
    assert lines[0] == {"captions": ["a red dot", "A blue dot"], "source": "train/0.png", "split": "train", "score": 5}
    assert (lines[-1]["split"], read(dump).pairs) == (
        "validation",
        read(tmp_path / "data", caption_lines="alternatives").pairs,
    )

    again = cascade("data", mixed_data, "--set", "data.max_unusable=0.1", "--set", "text=null")
    assert re.search(r"Data: 6 images, 1 more in a test split.*\(layout: sidecar\)", again.stdout)
    assert re.search(r"train/bad\.png +empty file", again.stdout)
    assert "Training would be refused" in again.stderr
    assert "is not empty" in cascade("data", mixed_data, "--set", "text=null", "--dump", tmp_path, expect=2).stderr


def test_init_takes_any_layout(tmp_path):
    archive = folder_of(tmp_path, {"birds.zip": zip_of(LAYOUTS["coco"][1])}) / "birds.zip"
    assert "6 images of about 8 px (coco)" in cascade("init", archive, "--out", tmp_path / "c.yaml").stdout


def test_prepare_survives_a_kill_a_stop_and_a_concurrent_command(config, tmp_path, launch):
    files = {f"{number:05d}.png": png(number) for number in range(6000)}
    config = changed(
        config, text=None, data__path=folder_of(tmp_path / "data", files), data__prepared=tmp_path / "shared"
    )
    file = write_config(tmp_path / "cascade.yaml", changed(config, stages__sr__image_size=160))

    def results():
        return len(list(tmp_path.glob("shared/data/results/*.json")))

    for how, status in ((signal.SIGKILL, -9), (signal.SIGINT, 75)):
        process, before = launch("prepare", file), results()
        wait_until(lambda before=before: results() > before, process)
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(how)
        assert process.wait(60) == status
        wait_until(lambda children=children: not alive(children), seconds=30)
        assert not list(tmp_path.glob("shared/data/sets/*"))

    concurrent = [launch("prepare", file) for _ in range(2)]
    assert [process.wait(300) for process in concurrent] == [0, 0]
    for process in concurrent:
        assert "6,000 training images" in process.log.read_text()
        assert "decoded 6,000" not in process.log.read_text()
    assert "Nothing to do" in cascade("prepare", file).stdout

    made = prepared(changed(config, stages__sr__image_size=160))
    assert made.decoded == 0
    assert sorted(number_of(image) for image in made.stream().batch(range(6000)).pixels) == list(range(6000))
    assert not Path(config["store"]).exists()
