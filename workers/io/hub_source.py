"""Reads a source on the Hugging Face Hub, which limits how many requests a user may make in five minutes."""

import collections
import functools
import posixpath
import zlib
from collections.abc import Callable, Iterator
from urllib.parse import quote

from huggingface_hub import constants, get_session, hf_hub_url, parse_hf_uri
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from workers.io.connection import Connection
from workers.io.page_cache import PageCache
from workers.io.source_fs import RemoteVolume, Stat

_PAGE_BYTES = 2**20
_CHECKSUM_BYTES = 4
_FOLDERS_LISTED_SINGLY = 8


class HubVolume(RemoteVolume):
    """Fetches files in pages that a machine's processes share, so that each byte is usually fetched once.

    Only listing calls the Hub's API. Its own file system lists a file's folder again before it reads from the file.
    """

    def __init__(self, url: str, connection: Connection, open_cache: Callable[[], PageCache]) -> None:
        super().__init__(url, connection)
        self._open_cache = open_cache
        self._listed = collections.Counter[str]()

    @functools.cached_property
    def _cache(self) -> PageCache:
        return self._open_cache()

    def children(self, folder: str, wanted: Callable[[str], bool]) -> Iterator[Stat]:
        parent = posixpath.dirname(folder)
        self._listed[parent] += 1
        if self._listed[parent] == _FOLDERS_LISTED_SINGLY:  # one listing then fills the cache for a thousand files
            self._retry(lambda: self._fs.find(parent, refresh=True))
        return super().children(folder, wanted)

    def _read_range(self, file: Stat, start: int, end: int) -> bytes:
        # Pages of a file that does not fit could be evicted before their other members are read.
        if file.size > self._cache.limit // 2:
            return self._fetch(file, start, end)
        numbers = range(start // _PAGE_BYTES, -(-min(end, file.size) // _PAGE_BYTES))
        pages: list[bytes] = []
        while len(pages) < len(numbers):
            rest = numbers[len(pages) :]
            pages += [page] if (page := self._cached(file, rest[0])) else self._fetch_pages(file, rest)
        offset = start % _PAGE_BYTES
        return b"".join(pages)[offset : offset + end - start]

    def _key(self, file: Stat, number: int) -> str:
        return f"{self._fs.endpoint}/{file.path} {file.size} {file.stamp} {number}"

    def _cached(self, file: Stat, number: int) -> bytes | None:
        stored = self._cache.read(self._key(file, number), 0, _CHECKSUM_BYTES + _PAGE_BYTES) or b""
        page = stored[_CHECKSUM_BYTES:]
        return page if page and stored[:_CHECKSUM_BYTES] == _checksum(page) else None

    def _fetch_pages(self, file: Stat, numbers: range) -> list[bytes]:
        """Returns at least the first of these pages. Those that follow it and are missing come in the same request."""
        with self._cache.filling(self._key(file, numbers[0])):
            if page := self._cached(file, numbers[0]):  # another process has just fetched it
                return [page]
            stop = next((number for number in numbers[1:] if self._cached(file, number)), numbers.stop)
            data = self._fetch(file, numbers[0] * _PAGE_BYTES, stop * _PAGE_BYTES)
            pages = [data[offset : offset + _PAGE_BYTES] for offset in range(0, len(data), _PAGE_BYTES)]
            for number, page in zip(numbers, pages, strict=False):
                self._cache.add(self._key(file, number), _checksum(page) + page)
        return pages

    def _fetch(self, file: Stat, start: int, end: int) -> bytes:
        end = min(end, file.size)
        if start >= end:
            return b""
        headers = build_hf_headers(token=self._fs.token) | {"Range": f"bytes={start}-{end - 1}"}
        reply = get_session().get(self._address(file), headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
        if reply.status_code == 404:
            raise FileNotFoundError(file.path)
        hf_raise_for_status(reply)
        if len(reply.content) != end - start:
            raise ValueError(f"{file.path} has changed since it was listed")
        return reply.content

    def _address(self, file: Stat) -> str:
        uri = parse_hf_uri(f"hf://{file.path}")
        endpoint = self._fs.endpoint
        if uri.is_bucket:
            return f"{endpoint}/buckets/{uri.id}/resolve/{quote(uri.path_in_repo)}"
        return hf_hub_url(uri.id, uri.path_in_repo, repo_type=uri.type, revision=uri.revision, endpoint=endpoint)


def _checksum(page: bytes) -> bytes:
    return zlib.crc32(page).to_bytes(_CHECKSUM_BYTES)
