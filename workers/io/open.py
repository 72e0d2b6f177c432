"""Opens a path or URL with fsspec. `timeout` is the number of seconds for which a failed operation is retried."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from schemas.errors import UsageError
from schemas.urls import secrets_in_urls
from workers.io.credentials import hidden, secrets_in
from workers.io.local import LocalFiles
from workers.io.object_store import Files
from workers.io.retry import STORE, Retrier, Subject

# Their libraries would take the keys for the name of the bucket, and repeat them in every error.
_NO_LOGIN_IN_THE_URL = ("s3", "s3a", "gs", "gcs")


def open_files(url: str, options: Mapping[str, Any], timeout: float, subject: Subject = STORE) -> Files:
    if "://" not in url:
        root = Path(url).absolute().as_posix()
        return LocalFiles(LocalFileSystem(), root, Retrier(root, timeout, [], subject))
    # A cached listing would hide what other writers have published.
    fs, root, retry = open_file_system(url, {**options, "use_listings_cache": False}, timeout, subject)
    return (LocalFiles if isinstance(fs, LocalFileSystem) else Files)(fs, root, retry)


def open_file_system(
    url: str, options: Mapping[str, Any], timeout: float, subject: Subject
) -> tuple[Any, str, Retrier]:
    protocol = url.partition("://")[0]
    if protocol in _NO_LOGIN_IN_THE_URL and "@" in url and secrets_in_urls(url):
        raise UsageError(
            f"{subject.key}: {protocol}:// takes no keys in its URL. "
            f"Give them in `{subject.options}` or the environment."
        )
    secrets = []
    try:
        secrets = secrets_in(url, options)
        fs, root = fsspec.url_to_fs(url, **options)
    except ImportError as error:
        raise UsageError(f"{subject.key}: {protocol}:// needs a package that is not installed. {error}.") from None
    except Exception as error:  # some file systems connect and log in here
        raise UsageError(
            f"{subject.key}: cannot open a {protocol}:// URL ({hidden(str(error), secrets)}). "
            f"Check the URL and `{subject.options}`."
        ) from None
    return fs, root, Retrier(fs.unstrip_protocol(root), timeout, secrets, subject)
