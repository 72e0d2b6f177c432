import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from schemas.errors import UsageError
from workers.io.page_cache import PageCache


def taken(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.page"))


def test_workers_that_share_it_stay_within_one_limit(tmp_path):
    def fill(worker):
        cache, most = PageCache(str(tmp_path), 1000), 0
        for number in range(50):
            cache.add(f"{worker}:{number}", bytes(90))
            with cache._lock:
                most = max(most, taken(tmp_path))
        return most

    with ThreadPoolExecutor(3) as pool:
        assert 900 < max(pool.map(fill, range(3))) <= 1000


def test_what_was_read_last_stays(tmp_path):
    cache = PageCache(str(tmp_path), 1000)
    for number in range(10):
        cache.add(str(number), bytes([number]) * 100)
        os.utime(cache._path(str(number)), (number, number))
    assert cache.read("0", 10, 2) == b"\0\0"
    cache.add("new", bytes(100))
    assert [key for key in ["0", "1", "9", "new"] if cache.read(key, 0, 1)] == ["0", "9", "new"]


def test_a_lower_limit_holds_immediately_and_no_page_breaks_it(tmp_path):
    PageCache(str(tmp_path), 1000).add("a", bytes(900))
    PageCache(str(tmp_path), 100).add("b", bytes(101))
    assert taken(tmp_path) == 0


def test_a_folder_that_cannot_be_used_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match=r"data\.cache: cannot use"):
        PageCache(str(tmp_path / "file/cache"), None)


def test_files_of_the_users_in_the_folder_are_left_alone(tmp_path):
    mine = {tmp_path / name: b"mine" for name in ("lock", "used", "staged", "wiki.page")}
    for path, contents in mine.items():
        path.write_bytes(contents)
    for key in "ab":
        PageCache(str(tmp_path), 100).add(key, bytes(100))
    assert {path: path.read_bytes() for path in mine} == mine
