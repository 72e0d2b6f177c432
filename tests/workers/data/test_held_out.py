"""Tests that no held-out image is trained on, wherever its copies lie."""

import json

import numpy as np
import pytest
from PIL import Image

from schemas.config.shapes import Framing
from schemas.errors import UsageError
from tests.support import changed
from tests.workers.data.support import encoded, folder_of, number_of, parquet_of, png, prepared, report_on, zip_of
from workers.data.images import content_hash

ALL = set(range(100))


def numbered(numbers, pattern="{}.png"):
    return {pattern.format(number): png(number) for number in numbers}


def split(config, **data):
    """Returns the numbers of the training images and of the held-out images."""
    made = prepared(changed(config, text=None, data={"validation": 0.3} | json.loads(json.dumps(data, default=str))))

    def numbers(selections):
        parts = [(made.data.part(chosen.part), chosen) for chosen in selections]
        return {
            number_of(part.pixels(row, Framing(((8, 8),)), 3, 1)) for part, chosen in parts for row in part.rows(chosen)
        }

    training, held_out = numbers(made.dataset.training["base"]), numbers(made.dataset.held_out["base"]["validation"])
    assert training and held_out and not training & held_out
    return training, held_out


def test_overlapping_sources(config, tmp_path):
    root = folder_of(tmp_path / "d", numbered(range(50), "cats/{}.png") | numbered(range(50, 100), "dogs/{}.png"))
    assert split(config, sources=[root, root / "cats"]) == split(config, path=root)


def test_copies_in_two_folders_under_other_names_and_formats(config, tmp_path):
    files = numbered(ALL, "a/{}.png")
    files |= {f"b/copy {n}.bmp": encoded(Image.new("RGB", (8, 8), (n, 0, 200)), "BMP") for n in ALL}
    assert set.union(*split(config, path=folder_of(tmp_path / "d", files))) == ALL


@pytest.mark.parametrize("kind", ["links", "zip", "parquet"])
def test_a_validation_source_of_links_or_copies(config, tmp_path, kind):
    root, held = folder_of(tmp_path / "d", numbered(ALL)), folder_of(tmp_path / "held", {})
    if kind == "links":
        for number in range(30):
            (held / f"link-{number}.png").symlink_to(root / f"{number}.png")
    else:
        rows = [{"image": {"bytes": png(number)}} for number in range(30)]
        folder_of(held, {f"a.{kind}": zip_of(numbered(range(30))) if kind == "zip" else parquet_of(rows)})
    assert split(config, path=root, validation=held) == (set(range(30, 100)), set(range(30)))


def test_widening_the_path_to_its_parent_keeps_the_split(config, tmp_path):
    root = folder_of(tmp_path / "d", numbered(ALL, "cats/{}.png") | numbered(range(100, 150), "dogs/{}.png"))
    before, after = split(config, path=root / "cats"), split(config, path=root, background=[0, 0, 0])
    assert before == (after[0] & ALL, after[1] & ALL)


def test_copies_of_the_datas_own_splits_are_left_out_and_counted(config, tmp_path):
    files = numbered(ALL, "train/{}.png") | numbered(range(10), "val/{}.png") | numbered(range(10, 25), "test/{}.png")
    root = folder_of(tmp_path / "d", files | {"test/damaged.png": "?"})
    assert split(config, path=root) == (set(range(25, 100)), set(range(10)))
    report = report_on(changed(config, text=None, data__path=root), dump=tmp_path / "dump")
    assert (report.train, report.validation, report.stages[0].copies, report.skipped) == (75, 10, 25, [])
    assert report.dumped == len(list(tmp_path.glob("dump/*.png"))) == 85


def test_one_sources_share_is_kept_out_of_anothers_train_split(config, tmp_path):
    first = folder_of(tmp_path / "a", numbered(ALL, "train/{}.png") | numbered([200], "val/{}.png"))
    assert set.union(*split(config, sources=[first, folder_of(tmp_path / "b", numbered(ALL))])) == ALL | {200}


def test_a_validation_source_that_holds_everything_is_refused(config, tmp_path):
    data, validation = folder_of(tmp_path / "a", numbered(range(3))), folder_of(tmp_path / "b", numbered(ALL))
    with pytest.raises(UsageError, match="is a copy of one that is, leaving none to train on"):
        split(config, path=data, validation=validation)


def test_the_error_names_the_file_that_holds_out_everything(config, tmp_path):
    root = folder_of(tmp_path / "d", {"a.png": None, "test_captions.csv": "image,caption\na.png,red\n"})
    with pytest.raises(UsageError, match=r"the name test_captions\.csv puts all images"):
        report_on(changed(config, data__path=root))


def test_content_tells_sparse_drawings_apart_and_ignores_how_they_are_stored():
    def drawing(x):
        image = Image.new("RGB", (500, 500), "white")
        image.putpixel((x, 1), (0, 0, 0))
        return image

    assert len({content_hash(encoded(drawing(x))) for x in range(8)}) == 8
    assert len({content_hash(encoded(drawing(0).convert(mode))) for mode in ("RGB", "RGBA", "L", "P", "1")}) == 1


def test_content_is_pinned_since_a_change_would_move_images_across_the_split():
    noise = (np.arange(100 * 150 * 3) ** 2 % 251).astype(np.uint8).reshape(100, 150, 3)
    photo = Image.fromarray(noise)
    hashes = [content_hash(data) for data in (png(1), encoded(photo), encoded(photo, "JPEG"))]
    assert hashes == [5600253709534850624, 166516858501159763, 4073361918055826380]
