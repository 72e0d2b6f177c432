"""Tests files that other trainers misread, files far beyond the limits, and names that lead out of the data."""

import gzip
import io
import struct
import tarfile
import unicodedata
import zlib

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

from schemas.errors import UsageError
from tests.support import changed
from tests.workers.data.support import encoded, folder_of, jsonl, png, prepared, read, report_on, tar_of, zip_of
from workers.data.images import cropped
from workers.data.pixels import WHOLE, decode_pixels, encode_pixels


def picture(tmp_path, data, name="a.png", **keys):
    (found,) = read(folder_of(tmp_path, {name: data}), captioned=False, **keys).decoded
    return found.image


def filled(mode, colour):
    return Image.new(mode, (4, 4), colour)


@pytest.mark.parametrize(
    ("data", "colour", "grey"),
    [
        (encoded(filled("L", 77)), (77, 77, 77), 77),
        (encoded(filled("1", 1)), (255, 255, 255), 255),
        (encoded(filled("RGB", "red").convert("P"), "GIF"), (255, 0, 0), 76),
        (encoded(filled("CMYK", (255, 0, 0, 0)), "TIFF"), (0, 255, 255), 179),
        (encoded(filled("CMYK", (255, 0, 0, 0)), "JPEG"), (0, 255, 255), 179),
        (encoded(filled("I;16", 32768)), (128, 128, 128), 128),
        (encoded(filled("I;16B", 32768), "TIFF"), (128, 128, 128), 128),
        (encoded(filled("F", 0.5), "TIFF"), (128, 128, 128), 128),
    ],
)
def test_every_mode_gives_the_colour_that_people_see(tmp_path, data, colour, grey):
    assert picture(tmp_path, data).getpixel((0, 0)) == colour
    assert picture(tmp_path, data, channels=1).getpixel((0, 0)) == grey


@pytest.mark.parametrize(
    "data",
    [
        encoded(filled("RGBA", (9, 9, 9, 0))),
        encoded(filled("LA", (9, 0))),
        encoded(filled("P", 0), transparency=0),
        encoded(filled("P", 0), "GIF", transparency=0),
        encoded(filled("RGB", (9, 9, 9)), transparency=(9, 9, 9)),
        encoded(filled("I;16", 9), transparency=9),
    ],
)
def test_transparency_is_laid_on_the_background(tmp_path, data):
    assert picture(tmp_path, data).getpixel((0, 0)) == (255, 255, 255)
    assert picture(tmp_path, data, background=[0, 50, 0]).getpixel((0, 0)) == (0, 50, 0)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_orientation_is_applied(tmp_path, kind):
    exif, lying = Image.Exif(), Image.new("RGB", (32, 16))
    exif[0x0112] = 6
    lying.paste("white", (0, 0, 16, 16))
    upright = picture(tmp_path, encoded(lying, kind, exif=exif))
    assert upright.size == (16, 32)
    assert upright.getpixel((8, 4))[0] > 200 >= upright.getpixel((8, 28))[0]


def test_images_are_cropped_and_not_stretched_and_the_enlarged_are_counted(config, tmp_path):
    wide = Image.new("RGB", (90, 10), "red")
    wide.paste("blue", (30, 0, 60, 10))
    assert (
        cropped(wide, (4, 4)).getcolors()
        == cropped(wide.rotate(90, expand=True), (4, 4)).getcolors()
        == [(16, (0, 0, 255))]
    )
    files = {"wide.png": encoded(wide), "small.png": png(size=4), "large.png": png(size=16)}
    training = prepared(changed(config, data__path=folder_of(tmp_path / "data", files), text=None)).dataset.training
    assert [training[stage][0].enlarged for stage in ("base", "sr")] == [1, 2]


WELL_NAMED = {"a.JPG": "JPEG", "a.jpeg": "JPEG", "a.webp": "WEBP", "a.bmp": "BMP", "a.tif": "TIFF", "a.gif": "GIF"}
MISNAMED = {"a.jpg": "PNG", "a.png": "WEBP", "a.jpg_large": "JPEG", "a": "PNG"}


@pytest.mark.parametrize(("name", "kind"), (WELL_NAMED | MISNAMED).items())
def test_every_format_is_read_whatever_its_name(tmp_path, name, kind):
    assert picture(tmp_path, encoded(filled("RGB", "white"), kind), name).getpixel((0, 0)) == (255, 255, 255)


def test_damaged_files_are_skipped_with_their_reasons(tmp_path):
    jpeg = encoded(Image.effect_noise((64, 64), 50), "JPEG")
    damaged = {"cut.jpg": jpeg[:-500], "stub.jpg": jpeg[:20], "empty.jpg": b"", "page.jpg": "<!DOCTYPE html>"}
    root = folder_of(tmp_path, damaged | {"a.png": None, "x.psd": "?"})
    (root / "link.png").symlink_to("gone.png")
    found = read(root, captioned=False)
    assert found.skipped == {
        "cut.jpg": "truncated or damaged",
        "stub.jpg": "truncated or damaged",
        "empty.jpg": "empty file",
        "page.jpg": "a web page, not an image",
        "link.png": "a broken link, or not a regular file",
    }
    assert "1 .psd" in found.notes


def test_clutter_is_ignored(tmp_path):
    clutter = ["._x.jpg", "__MACOSX/a.png", ".ipynb_checkpoints/a.png", "Thumbs.db", ".DS_Store"]
    files = dict.fromkeys(clutter) | {"a.png": None, "a.txt": "x"}
    folder_of(tmp_path, {"a.zip": zip_of(files), "a.tar": tar_of({f"./{name}": c for name, c in files.items()})})
    for path in (folder_of(tmp_path / "folder", files), tmp_path / "a.zip", tmp_path / "a.tar"):
        found = read(path)
        assert (found.captions, found.skipped, found.notes) == ({"a.png": ["x"]}, {}, "")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_captions_are_read_as_they_were_meant(tmp_path, encoding):
    other = " кот 猫 🐈"
    root = folder_of(tmp_path, {"a.png": None, "a.txt": f"café\xa0“x”{other}\r\n".encode(encoding)})
    assert read(root).captions == {"a.png": [f"café “x”{other}"]}


def test_names_match_however_their_accents_and_slashes_are_written(tmp_path):
    decomposed = unicodedata.normalize("NFD", "café")
    listed = jsonl(
        {"file_name": "x\\a.png", "text": "one\u2028line"},
        {"file_name": "./café.png", "Caption": ["two", "three"]},
        {"file_name": str(tmp_path / "set/c.png"), "text": 1.5},
        {"file_name": "d.jpg", "text": "four"},
    )
    files = dict.fromkeys(["set/x/a.png", f"set/{decomposed}.png", "set/c.png", "set/D.JPG", f"{decomposed}.png"])
    assert read(folder_of(tmp_path, files | {"set/metadata.jsonl": listed, "café.txt": "five"})).captions == {
        "set/x/a.png": ["one\u2028line"],
        "set/café.png": ["two", "three"],
        "set/c.png": ["1.5"],
        "set/D.JPG": ["four"],
        "café.png": ["five"],
    }


def test_images_without_a_caption_are_counted_and_skipped_unless_kept(config, tmp_path):
    files = dict.fromkeys(["a.png", "b.png", "c.png", "d.png"]) | {"a.txt": "x", "b.txt": "y", "c.txt": " \n"}
    config = changed(config, data__path=folder_of(tmp_path / "data", files))
    (part,) = prepared(config).dataset.parts
    assert (part.examples, [(item.reason, item.count) for item in part.skipped]) == (2, [("no caption", 2)])
    (part,) = prepared(changed(config, data__keep_uncaptioned=True)).dataset.parts
    assert (part.examples, part.uncaptioned, part.skipped) == (4, 2, [])
    with pytest.raises(UsageError, match=r"2 of the 4 images .* are unusable: no caption .*keep_uncaptioned"):
        prepared(changed(config, data__max_unusable=0.25))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "no image .* has a caption.*`folders` or `filenames`.*text: null"),
        ({"metadata.json1": "{}"}, "Found metadata.json1.*metadata.jsonl"),
        ({"captions/b.txt": "x"}, "Found captions/b.txt"),
        ({"captions.xlsx": "PK"}, "Found captions.xlsx"),
        ({"metadata.jsonl": "\n{oops"}, "line 2 is not valid JSON"),
        ({"metadata.jsonl": jsonl({"id": 1, "text": "x"})}, "no column that names an image .*data.image_column"),
        ({"metadata.jsonl": jsonl({"file_name": "a.png", "label": 1})}, "has no captions .*`label`"),
        ({"metadata.jsonl": jsonl({"file_name": "a.png", "text": {"en": "x"}})}, "line 1, `text` is neither text"),
    ],
)
def test_a_text_run_without_captions_is_refused(tmp_path, files, message):
    with pytest.raises(UsageError, match=message):
        read(folder_of(tmp_path, {"a.png": None} | files))
    assert list(read(tmp_path, captioned=False).examples) == ["a.png"]


@pytest.mark.parametrize(("size", "channels"), [(8, 1), (8, 3), (256, 1), (256, 3), (131, 3)])
def test_prepared_pixels_come_back_exactly(size, channels):
    pixels = np.random.default_rng(0).integers(0, 256, (size, size, channels), dtype=np.uint8)
    assert np.array_equal(decode_pixels(encode_pixels(pixels), (size, size), channels), pixels)
    for window in (np.s_[:1, :1], np.s_[3:8, 2:7], np.s_[size - 7 :, 1:]):
        assert np.array_equal(decode_pixels(encode_pixels(pixels), (size, size), channels, window), pixels[window])


def test_large_images_are_kept_compressed():
    pixels = np.asarray(Image.radial_gradient("L").convert("RGB"))
    assert len(encode_pixels(pixels)) < pixels.nbytes / 4


GOOD = {"a.png": png(1), "a.txt": "x"}


def test_an_image_of_too_many_pixels_is_not_decoded(tmp_path, monkeypatch):
    header = b"IHDR" + struct.pack(">II", 30_000, 30_000) + png()[24:29]
    bomb = png()[:12] + header + struct.pack(">I", zlib.crc32(header)) + png()[33:]
    root = folder_of(tmp_path, GOOD | {"b.png": bomb, "b.txt": "x"})
    assert read(root).skipped == {"b.png": "more than the limit of 178,956,970 pixels"}
    monkeypatch.setattr("PIL.Image.MAX_IMAGE_PIXELS", None)
    assert "limit" in read(root).skipped["b.png"]


def test_a_caption_beyond_the_limit_is_skipped(tmp_path):
    long = {"b.png": None, "b.txt": "x" * 32_769, "c.png": None, "c.txt": "x" * 32_768, "d.png": None}
    found = read(folder_of(tmp_path / "a", long | {"d.txt": "x" * 5_000_000}))
    assert list(found.examples) == ["c.png"]
    assert found.skipped == {
        "b.png": "a caption is longer than the limit of 32,768 characters",
        "d.png": "its .txt file: larger than the limit of 4 MiB",
    }
    table = folder_of(tmp_path / "b", {"b.png": None, "t.csv": "image,text\nb.png," + "x" * 500_000})
    assert "32,768" in read(table).skipped["b.png"]


def test_an_endless_line_is_refused(tmp_path):
    root = folder_of(tmp_path, {"a.zip": zip_of({"a.png": None, "metadata.jsonl": b"1" * (2**24 + 1)})})
    with pytest.raises(UsageError, match="line 1 is longer than the limit"):
        read(root)


def claiming_size(archive, size):
    """Returns the zip with `size` recorded as the size of its last member."""
    at = archive.rindex(b"PK\x01\x02") + 24
    return archive[:at] + struct.pack("<I", size) + archive[at + 4 :]


@pytest.mark.parametrize(
    ("size", "reason"), [(2**31 + 1, "limit of 2 GiB"), (2**30, "limit of 512 MiB"), (9, "damaged")]
)
def test_a_zip_member_is_never_inflated_beyond_the_limit(tmp_path, size, reason):
    root = folder_of(tmp_path, {"a.zip": claiming_size(zip_of(GOOD | {"b.txt": "x", "b.png": bytes(10**6)}), size)})
    found = read(root / "a.zip")
    assert list(found.examples) == ["a.png"]
    assert reason in found.skipped["b.png"]


def test_a_huge_member_of_a_compressed_tar_is_refused_at_its_header(tmp_path):
    info = tarfile.TarInfo("b.png")
    info.size = 2**33
    with pytest.raises(UsageError, match=r"b\.png in a\.tar\.gz is larger than the limit of 2 GiB"):
        read(folder_of(tmp_path, {"a.tar.gz": gzip.compress(info.tobuf() + bytes(10**5))}))


@pytest.mark.parametrize("pack", [zip_of, tar_of])
def test_member_names_write_nothing_outside(config, tmp_path, pack):
    names = ["../../up", f"{tmp_path}/absolute", "a/../../../side", "..\\..\\back"]
    files = GOOD | {f"{name}.{end}": contents for name in names for end, contents in (("png", None), ("txt", "x"))}
    archive = folder_of(tmp_path / "x/y", {f"d.{pack.__name__[:3]}": pack(files)}) / f"d.{pack.__name__[:3]}"
    dump = tmp_path / "x/y/dump"
    report = report_on(changed(config, data__path=archive), dump=dump)
    assert {path.parent for path in tmp_path.rglob("*") if path.is_file()} == {archive.parent, dump}
    assert (report.dumped, {item.reason for item in report.skipped}) == (2, {"its name leads out of the archive"})


def test_links_in_a_tar_are_followed_only_within_it(tmp_path):
    folder_of(tmp_path, GOOD)
    with tarfile.open(tmp_path / "d.tar", "w") as archive:
        archive.add(tmp_path / "a.png", "a.png")
        links = [("hard", tarfile.LNKTYPE, "a.png"), ("soft", tarfile.SYMTYPE, str(tmp_path / "a.png"))]
        for name, kind, target in links:
            info = tarfile.TarInfo(f"{name}.png")
            info.type, info.linkname = kind, target
            archive.addfile(info)
    found = read(tmp_path / "d.tar", captioned=False)
    assert (list(found.examples), list(found.skipped)) == (["a.png", "hard.png"], ["soft.png"])


@pytest.mark.parametrize("start", ["../private/", "x/../../private/", "ABSOLUTE/private/"])
def test_a_path_out_of_the_folder_needs_a_setting(tmp_path, start):
    outside = {"file_name": start.replace("ABSOLUTE", str(tmp_path)) + "a.png", "text": "secret"}
    files = {"private/a.png": png(7, size=32), "data/a.png": png(1)}
    folder_of(tmp_path, files | {"data/metadata.jsonl": jsonl({"file_name": "a.png", "text": "x"}, outside)})
    found = read(tmp_path / "data")
    assert found.pairs == [(1, ["x"])]
    assert ["`data.allow_outside: true`" in reason for reason in found.skipped.values()] == [True]
    assert read(tmp_path / "data", allow_outside=True).pairs == [(1, ["x"]), (7, ["secret"])]

    folder_of(tmp_path, {"alone/metadata.jsonl": jsonl(outside)})
    with pytest.raises(UsageError, match=r"data\.allow_outside"):
        read(tmp_path / "alone")
    assert read(tmp_path / "alone", allow_outside=True).pairs == [(7, ["secret"])]


def test_a_large_image_that_store_format_1_compressed_whole_is_read():
    pixels = np.random.default_rng(0).integers(0, 256, (300, 300, 3), np.uint8)
    planes = pixels.transpose(2, 0, 1).copy()
    planes[::2] -= planes[1]
    stored = pa.compress(np.diff(planes, axis=1, prepend=np.uint8(0)).tobytes(), "zstd", asbytes=True)
    for window in (WHOLE, (slice(130, 290), slice(7, 167))):
        assert np.array_equal(decode_pixels(stored, (300, 300), 3, window), pixels[window])
        assert np.array_equal(decode_pixels(encode_pixels(pixels), (300, 300), 3, window), pixels[window])


def test_a_ppm_is_read(tmp_path):
    """Pillow before 11.2 failed to verify a valid one."""
    root = folder_of(tmp_path, {"a.ppm": encoded(Image.open(io.BytesIO(png(3))), "PPM")})
    found = read(root, captioned=False)
    assert (found.pairs, found.skipped) == ([(3, [])], {})
