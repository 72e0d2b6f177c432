"""Files far beyond real use, and names that lead where they should not."""

import gzip
import struct
import tarfile
import zlib

import pytest

from schemas.errors import UsageError
from tests.support import changed
from tests.workers.data.support import folder_of, jsonl, png, read, report_on, tar_of, zip_of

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
