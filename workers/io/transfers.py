"""Moves large files in parts. A part that fails is retried alone, so that an outage costs no finished part."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from workers.io.retry import Progress, Retrier

T = TypeVar("T")

PART_BYTES = 8 * 2**20
CONCURRENCY = 10  # botocore keeps this many connections
_MAX_PARTS = 10_000  # the limit of S3


def upload_part_bytes(size: int) -> int:
    return max(PART_BYTES, -(-size // _MAX_PARTS))


def _in_parts(transfer: Callable[[int], T], offsets: range, retry: Retrier, concurrency: int) -> list[T]:
    progress = Progress()
    failed = False

    def with_retries(offset: int) -> T | None:
        nonlocal failed
        try:
            return None if failed else retry(lambda: transfer(offset), progress)
        except BaseException:
            failed = True
            raise

    with ThreadPoolExecutor(concurrency) as threads:
        return list(threads.map(with_retries, offsets))  # type: ignore[arg-type]


def upload_parts(
    source: Path, send: Callable[[int, bytes], T], part_bytes: int, retry: Retrier, concurrency: int = CONCURRENCY
) -> list[T]:
    """Calls `send` with each part's offset and bytes, and returns its results in order."""

    def send_part(offset: int) -> T:
        with source.open("rb") as file:
            file.seek(offset)
            return send(offset, file.read(part_bytes))

    return _in_parts(send_part, range(0, source.stat().st_size, part_bytes), retry, concurrency)


def download_parts(read: Callable[[int, int], bytes], size: int, target: Path, retry: Retrier) -> None:
    """Fills `target` from `read`, which takes a range's start and end."""
    # A web server that ignores ranges answers the first with the whole file.
    first = target.write_bytes(retry(lambda: read(0, min(PART_BYTES, size))) if size else b"")

    def fetch_part(offset: int) -> None:
        data = read(offset, min(offset + PART_BYTES, size))
        with target.open("r+b") as file:
            file.seek(offset)
            file.write(data)

    _in_parts(fetch_part, range(first, size, PART_BYTES), retry, CONCURRENCY)
