"""Tests which images become examples, and that their pixels are decoded correctly."""

import io
import struct
import sys
import zlib

import numpy as np
import pillow_heif
import pillow_jxl  # noqa: F401 (it lets Pillow write JPEG XL)
import pytest
from PIL import Image, ImageCms

from schemas.errors import UsageError
from tests.support import changed
from tests.workers.data.support import captioned, encoded, folder_of, parquet_of, png, prepared, read, report_on, tar_of
from workers.data.sources import catalog

RAMP = np.tile(np.linspace(0, 1, 16), (16, 1))
PROPHOTO = ([(0.7977, 0.2880, 0), (0.1352, 0.7119, 0), (0.0313, 0.0001, 0.8249)], 1.8)
ADOBE = ([(0.6097, 0.3111, 0.0195), (0.2053, 0.6257, 0.0609), (0.1492, 0.0632, 0.7446)], 2.2)


def pixels(tmp_path, data, **keys):
    (found,) = read(folder_of(tmp_path, {"a.png": data}), captioned=False, **keys).decoded
    return np.asarray(found.image, int)


def profile(primaries, gamma):
    """Returns a minimal ICC profile, which is greyscale if there are no primaries."""

    def xyz(values):
        return b"XYZ " + bytes(4) + struct.pack(">3i", *(round(value * 65536) for value in values))

    white, curve = xyz((0.9642, 1, 0.8249)), b"curv" + bytes(4) + struct.pack(">IH2x", 1, round(gamma * 256))
    tags = {"wtpt": white} | {f"{name}XYZ": xyz(values) for name, values in zip("rgb", primaries, strict=False)}
    tags |= {f"{name}TRC": curve for name in ("rgb" if primaries else "k")}
    end, table = 132 + 12 * len(tags), struct.pack(">I", len(tags))
    for name, contents in tags.items():
        table += name.encode() + struct.pack(">II", end, len(contents))
        end += len(contents)
    kind = b"mntr" + (b"RGB " if primaries else b"GRAY") + b"XYZ "
    header = struct.pack(">I4xI", end, 0x02100000) + kind + bytes(12) + b"acsp" + bytes(28) + white[8:]
    return header.ljust(128, b"\0") + table + b"".join(tags.values())


@pytest.mark.parametrize(("space", "colour"), [(PROPHOTO, (220, 40, 40)), (ADOBE, (30, 180, 60))])
@pytest.mark.parametrize(
    ("kind", "mode"),
    [("JPEG", "RGB"), ("PNG", "RGBA"), ("PNG", "P"), ("TIFF", "RGB"), ("WEBP", "RGB"), ("HEIF", "RGB"), ("JXL", "RGB")],
)
def test_a_colour_profile_is_applied(tmp_path, space, colour, kind, mode):
    pillow_heif.register_heif_opener()
    srgb, own = ImageCms.createProfile("sRGB"), profile(*space)
    stored = ImageCms.profileToProfile(Image.new("RGB", (16, 16), colour), srgb, io.BytesIO(own))
    assert np.abs(np.subtract(stored.getpixel((0, 0)), colour)).max() > 50
    stored = stored.quantize() if mode == "P" else stored.convert(mode)
    if kind == "JXL":  # the plugin writes a profile only when it packs a JPEG
        (tmp_path / "a.jpg").write_bytes(encoded(stored, "JPEG", quality=100, icc_profile=own))
        data = encoded(Image.open(tmp_path / "a.jpg"), kind, lossless_jpeg=True)
    else:
        data = encoded(stored, kind, quality=100, icc_profile=own) if kind != "TIFF" else encoded(stored, kind)
    assert np.abs(pixels(tmp_path / "d", data) - colour).max() <= 10


@pytest.mark.parametrize(
    ("mode", "icc", "expected"),
    [
        ("L", profile([], 1.0), 188),
        ("RGB", ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), 128),
        ("RGB", b"damaged", 128),
        ("L", profile(*ADOBE), 128),
    ],
    ids=["linear grey", "sRGB", "damaged", "of another mode"],
)
def test_other_profiles(tmp_path, mode, icc, expected):
    assert pixels(tmp_path, encoded(Image.new("L", (4, 4), 128).convert(mode), icc_profile=icc)).max() == expected


def tiff(bits, samples, data, compression=1):
    tags = {256: 16, 257: 16, 258: bits, 259: compression, 262: 1 if samples == 1 else 2, 273: 8, 277: samples}
    tags |= {278: 16, 279: len(data)}
    entries = b"".join(struct.pack("<HHIH2x", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 8 + len(data)) + data + struct.pack("<H", len(tags)) + entries + bytes(4)


def colour_png(values):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = b"IHDR" + struct.pack(">IIBBBBB", 16, 16, 16, 2, 0, 0, 0)
    return png()[:8] + chunk(header) + chunk(b"IDAT" + zlib.compress(rows)) + chunk(b"IEND")


def deep(values, dtype, kind="TIFF"):
    return encoded(Image.fromarray(values.astype(dtype)), kind)


def assert_ramp(found):
    assert np.abs(found - RAMP[..., None] * 255).max() <= 1


_TWELVE_BITS = np.dstack([RAMP * 4095] * 3).round()
_PACKED = b"".join((int(a) << 12 | int(b)).to_bytes(3) for a, b in _TWELVE_BITS[..., 0].reshape(-1, 2))


@pytest.mark.parametrize(
    "data",
    [tiff(12, 1, _PACKED), deep(RAMP * 65535, "uint16", "PNG"), deep(RAMP, "float32"), colour_png(_TWELVE_BITS * 16)],
    ids=["12-bit TIFF", "16 bits", "floats", "16-bit colour"],
)
def test_a_high_bit_depth_image_with_a_clear_range_is_scaled(tmp_path, data):
    assert_ramp(pixels(tmp_path, data))


UNCLEAR = {
    "12 bits in 16": (deep(RAMP * 4095, "uint16", "PNG"), [0, 4095]),
    "14 bits in 16": (deep(RAMP * 16383, "uint16"), [0, 16383]),
    "12 bits in a colour PNG": (colour_png(_TWELVE_BITS), [0, 4095]),
    "12 bits in a colour TIFF": (tiff(16, 3, _TWELVE_BITS.astype("<u2").tobytes()), [0, 4095]),
    "in a compressed one": (tiff(16, 3, zlib.compress(_TWELVE_BITS.astype("<u2").tobytes()), 8), [0, 4095]),
    "8 bits in 32": (deep((RAMP * 255).round(), "int32"), [0, 255]),
    "CT": (deep(RAMP * 3000 - 1000, "int32"), [-1000, 2000]),
    "large floats": (deep(RAMP * 4095, "float32"), [0, 4095]),
    "signed floats": (deep(RAMP * 2 - 1, "float32"), [-1, 1]),
}


@pytest.mark.parametrize(("data", "value_range"), UNCLEAR.values(), ids=UNCLEAR)
def test_a_high_bit_depth_image_with_an_unclear_range_needs_value_range(tmp_path, data, value_range):
    low, high = value_range
    with pytest.raises(UsageError, match=rf"data\.value_range: a\.png has values from {low} to {high}"):
        pixels(tmp_path, data)
    assert_ramp(pixels(tmp_path, data, value_range=value_range))
    assert_ramp(pixels(tmp_path, data, value_range="per_image"))


def test_a_range_clips_a_highlight_and_leaves_other_images_alone(tmp_path):
    data = deep(np.where(RAMP > 0.99, 2.5, RAMP), "float32")
    with pytest.raises(UsageError, match=r"data\.value_range"):
        pixels(tmp_path, data)
    assert_ramp(pixels(tmp_path, data, value_range=[0, 1]))
    assert pixels(tmp_path, png(7), value_range=[0, 1])[0, 0].tolist() == [7, 0, 200]


def test_a_range_spares_files_that_declare_theirs_and_skips_what_it_would_ruin(tmp_path):
    pgm = b"P5 16 16 4095\n" + _TWELVE_BITS[..., 0].astype(">u2").tobytes()
    for data in (pgm, tiff(12, 1, _PACKED)):
        assert_ramp(pixels(tmp_path, data, value_range=[0, 1000]))
    files = {"black.tif": deep(RAMP, "float32"), "white.tif": deep(RAMP * 65535, "uint16")}
    assert read(folder_of(tmp_path, files), captioned=False, value_range=[0, 4095]).skipped.keys() == files.keys()


@pytest.mark.parametrize(("kind", "ending", "module"), [("HEIF", "HEIC", "pillow_heif"), ("JXL", "jxl", "pillow_jxl")])
def test_photos_are_read_once_their_extra_is_installed(config, tmp_path, monkeypatch, kind, ending, module):
    pillow_heif.register_heif_opener()
    photo = encoded(Image.new("RGB", (16, 16), "red"), kind, **({"lossless": True} if kind == "JXL" else {}))
    files = captioned({"a": "red"})
    files |= {f"IMG_{n}.{end}": data for n in range(8) for end, data in ((ending, photo), ("txt", "red"))}
    config = changed(config, data__path=folder_of(tmp_path / "d", files))
    with monkeypatch.context() as without:
        without.setitem(sys.modules, module, None)
        with pytest.raises(UsageError, match=rf"8 of the 9 images .*pip install '\.\[{kind.lower()}\]"):
            prepared(config)
        config = changed(config, data__max_unusable=1)
        assert prepared(config).dataset.examples()["base"] == 1
    made = prepared(config)
    assert (made.dataset.examples()["base"], made.decoded) == (9, 8)
    assert np.abs(pixels(tmp_path / "misnamed", photo) - (255, 0, 0)).max() <= 4


@pytest.mark.parametrize(
    ("image", "masks"),
    [
        ("10_cat/a.png", ["10_cat/a-masklabel.png", "10_cat/a-masklabel1.png"]),
        ("cat/a.jpg", ["cat/a_mask.png", "cat/a.mask.png", "cat/mask_a.png", "cat/A-Seg.png"]),
        ("images/cat/a.jpg", ["masks/cat/a.png", "segmentations/cat/a.png", "masks/cat/a_mask.png"]),
        ("cat/a.jpg", ["cat/masks/a.png"]),
        ("CUB/images/cat/a.jpg", ["segmentations/cat/a.png", "annotations/trimaps/cat/a.png"]),
        ("x/train_images/cat/a.jpg", ["x/train_masks/cat/a.png"]),
    ],
)
@pytest.mark.parametrize("keys", [{}, {"captions": "folders"}, {"captioned": False}])
def test_masks_are_left_out_and_counted(tmp_path, image, masks, keys):
    files = dict.fromkeys([image, *masks]) | {image[:-3] + "txt": "a cat"}
    found = read(folder_of(tmp_path / "a", files), **keys)
    assert (list(found.examples), found.skipped) == ([image], {})
    assert f"left out {len(masks)}," in found.notes
    found = read(folder_of(tmp_path / "b", {"0.tar": tar_of(files), "1.tar": tar_of(files)}), **keys)
    assert (list(found.examples), found.skipped) == ([f"0.tar/{image}", f"1.tar/{image}"], {})


def test_a_caption_goes_to_the_image_and_not_to_its_mask(tmp_path):
    files = {"CUB/images/cat/a.jpg": None, "segmentations/cat/a.png": None, "text/cat/a.txt": "a cat"}
    assert read(folder_of(tmp_path, files)).captions == {"CUB/images/cat/a.jpg": ["a cat"]}


def test_pictures_of_masks_are_examples(tmp_path):
    files = dict.fromkeys(["mask/1.png", "no_mask/1.png", "no/1.png", "gas_mask.png"])
    files |= captioned({"face": "x", "face_mask": "y"})
    assert len(read(folder_of(tmp_path, files), captioned=False).examples) == 6


@pytest.mark.parametrize("layout", ["sidecars", "table", "foreign paths", "parquet"])
def test_a_limit_reads_a_part_of_a_large_source_and_misses_no_caption(config, tmp_path, monkeypatch, layout):
    monkeypatch.setattr(catalog, "_MIN_FILES", 50)
    monkeypatch.setattr(catalog, "_MIN_ROWS", 10)
    files = captioned(dict.fromkeys(range(600), "a dot"))
    if layout == "parquet":
        files = {"a.parquet": parquet_of({"jpg": png(number), "text": "a dot"} for number in range(600))}
    elif layout != "sidecars":
        files = {name: data for name, data in files.items() if name.endswith(".png")}
        start = "C:/set/" if layout == "foreign paths" else ""
        files["metadata.csv"] = "file_name,text\n" + "".join(f"{start}{name},a dot\n" for name in files)
    report = report_on(changed(config, data__path=folder_of(tmp_path / "d", files)), limit=5)
    assert (report.partial, report.skipped) == (True, [])
    assert 5 <= report.train <= 10
