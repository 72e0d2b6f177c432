import io

import numpy as np
import pytest
from PIL import Image

from schemas.config import DataConfig
from workers.data.images import UnreadableImage, read_image, square
from workers.data.tables import decode_pixels, encode_pixels

DATA = DataConfig(path=".")


@pytest.mark.parametrize(
    ("image", "name", "colour"),
    [
        (Image.new("L", (4, 4), 77), "grey.png", (77, 77, 77)),
        (Image.new("1", (4, 4), 1), "bits.png", (255, 255, 255)),
        (Image.new("RGB", (4, 4), "red").convert("P"), "palette.gif", (255, 0, 0)),
        (Image.new("CMYK", (4, 4), (255, 0, 0, 0)), "print.tif", (0, 255, 255)),
        (Image.new("I;16", (4, 4), 32768), "deep.png", (128, 128, 128)),
        (Image.new("F", (4, 4), 0.5), "float.tif", (128, 128, 128)),
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "clear.png", (255, 255, 255)),
    ],
)
def test_every_mode_gives_the_colour_that_people_see(tmp_path, image, name, colour):
    image.save(tmp_path / name)
    assert read_image(tmp_path / name, DATA).getpixel((0, 0)) == colour


def test_exif_orientation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (8, 4)).save(tmp_path / "turned.jpg", exif=exif)
    assert read_image(tmp_path / "turned.jpg", DATA).size == (4, 8)


def test_a_wide_image_is_cropped_and_not_stretched():
    image = Image.new("RGB", (90, 10), "red")
    image.paste("blue", (30, 0, 60, 10))
    assert square(image, 4).getcolors() == [(16, (0, 0, 255))]


def test_damaged_files_say_why(tmp_path):
    whole = io.BytesIO()
    Image.effect_noise((64, 64), 50).save(whole, "JPEG")
    for contents, reason in ((b"", "empty"), (b"<html>", "not an image"), (whole.getvalue()[:-500], "truncated")):
        (tmp_path / "x.jpg").write_bytes(contents)
        with pytest.raises(UnreadableImage, match=reason):
            read_image(tmp_path / "x.jpg", DATA)


@pytest.mark.parametrize(("size", "channels"), [(8, 1), (8, 3), (256, 1), (256, 3)])
def test_prepared_pixels_come_back_exactly(size, channels):
    pixels = np.random.default_rng(0).integers(0, 256, (size, size, channels), dtype=np.uint8)
    assert np.array_equal(decode_pixels(encode_pixels(Image.fromarray(pixels.squeeze())), size), pixels)
