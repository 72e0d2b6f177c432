"""Tests what reading a data set costs on the Hugging Face Hub, which limits requests, and how it is refused."""

import random
import time

import pytest
from PIL import Image

from schemas.errors import StoreError
from tests.support import base_only
from tests.web import serving_hub
from tests.workers.data.support import encoded, folder_of, parquet_of, png, prepared, read, tar_of, zip_of

URL = "hf://datasets/me/birds"


def noise(count, side=96):
    rng = random.Random(0)
    pictures = (encoded(Image.frombytes("RGB", (side, side), rng.randbytes(3 * side**2))) for _ in range(count))
    return {f"{number:04d}.png": picture for number, picture in enumerate(pictures)}


def with_captions(files):
    return {
        name: data
        for png_name, picture in files.items()
        for name, data in ((png_name, picture), (f"{png_name[:-4]}.txt", "a bird"))
    }


def shuffled(files):
    return dict(random.Random(0).sample(list(files.items()), len(files)))


def in_two(files):
    items = list(files.items())
    return [dict(items[: len(items) // 2]), dict(items[len(items) // 2 :])]


LAYOUTS = {
    "zip": lambda files: {"a.zip": zip_of(shuffled(with_captions(files)))},
    "tar": lambda files: {"a.tar": tar_of(with_captions(files))},
    "tar.gz": lambda files: {"a.tar.gz": tar_of(with_captions(files), "w:gz")},
    "webdataset": lambda files: {f"{n}.tar": tar_of(with_captions(half)) for n, half in enumerate(in_two(files))},
    "parquet": lambda files: {
        "a.parquet": parquet_of([{"image": {"bytes": b}, "text": "a bird"} for b in files.values()], row_group_size=20)
    },
    "files": with_captions,
}


def options_for(hub, tmp_path):
    return {"storage_options": {"endpoint": hub.endpoint, "token": False}, "cache": str(tmp_path / "cache")}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_preparing_fetches_each_byte_about_once(config, tmp_path, layout):
    files = LAYOUTS[layout](noise(120))
    with serving_hub(folder_of(tmp_path / "hub", files), "me/birds") as hub:
        result = prepared(base_only(config, data={"path": URL, "validation": 0} | options_for(hub, tmp_path)))
    assert result.decoded == 120
    assert 0.95 < hub.bytes_sent / sum(map(len, files.values())) <= 1.2
    assert hub.api_calls <= 3
    assert hub.downloads <= (240 if layout == "files" else 6)


def test_many_folders_and_tasks_take_few_api_calls(tmp_path, monkeypatch):
    monkeypatch.setattr("workers.data.sources.entries._MAX_ENTRIES", 10)
    files = {f"train/class-{number % 50}/{number}.png": png(number % 6) for number in range(300)}
    with serving_hub(folder_of(tmp_path / "hub", files), "me/birds") as hub:
        assert len(read(URL, captioned=False, **options_for(hub, tmp_path)).decoded) == 300
    assert hub.api_calls <= 12


def test_an_archive_that_changes_or_a_damaged_cache_gives_the_hubs_bytes(tmp_path):
    def archive(number):
        return folder_of(tmp_path / "hub", {"a.tar": tar_of({"a.png": png(number), "a.txt": f"bird {number}"})})

    with serving_hub(archive(1), "me/birds") as hub:
        options = options_for(hub, tmp_path)
        assert read(URL, **options).pairs == [(1, ["bird 1"])]
        archive(2)
        assert read(URL, **options).pairs == [(2, ["bird 2"])]
        for page in (tmp_path / "cache").rglob("*.page"):
            page.write_bytes(page.read_bytes().replace(b"bird", b"fish"))
        assert read(URL, **options).pairs == [(2, ["bird 2"])]


def test_an_archive_larger_than_the_cache_is_read_member_by_member(tmp_path):
    files = LAYOUTS["zip"](noise(120))
    with serving_hub(folder_of(tmp_path / "hub", files), "me/birds") as hub:
        assert len(read(URL, cache_size=2**21, **options_for(hub, tmp_path)).decoded) == 120
    assert hub.bytes_sent <= 1.2 * len(files["a.zip"])


@pytest.mark.parametrize("limited", ["/tree/", "/resolve/"])
def test_the_rate_limit_is_waited_out_although_it_outlasts_retry_for(tmp_path, monkeypatch, recwarn, limited):
    slept, real_clock = [], time.monotonic
    monkeypatch.setattr(time, "sleep", slept.append)
    monkeypatch.setattr(time, "monotonic", lambda: real_clock() + sum(slept))
    with serving_hub(folder_of(tmp_path / "hub", with_captions({"a.png": png()})), "me/birds") as hub:
        hub.refusal = lambda path: limited in path and sum(slept) < 280 and (429, {"RateLimit": '"api";r=0;t=280'})
        assert len(read(URL, **options_for(hub, tmp_path)).decoded) == 1
    assert len(slept) == 1


@pytest.mark.parametrize(
    ("refused", "reply", "message"),
    [
        ("/resolve/", (401, {"X-Error-Code": "GatedRepo"}), "is gated .* Accept its terms"),
        ("/resolve/", (403, {"X-Error-Code": "GatedRepo"}), "is gated .* Accept its terms"),
        ("/", (401, {"X-Error-Code": "GatedRepo"}), "is gated .* Accept its terms"),
        ("/", (401, {"X-Error-Code": "RepoNotFound"}), "refused access .* If it is private, run `hf auth login`"),
    ],
)
def test_a_gated_or_private_data_set_is_named_at_once(tmp_path, monkeypatch, refused, reply, message):
    monkeypatch.setattr("tenacity.nap.time", None)
    with serving_hub(folder_of(tmp_path / "hub", with_captions({"a.png": png()})), "me/birds") as hub:
        hub.refusal = lambda path: refused in path and reply
        with pytest.raises(StoreError, match=message):
            read(URL, **options_for(hub, tmp_path))
