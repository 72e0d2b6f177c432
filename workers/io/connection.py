"""Opens a URL's file system with fsspec, and opens it again when its credentials are refused."""

import contextlib
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import fsspec

from schemas.errors import UsageError
from schemas.urls import secrets_in_urls
from workers.io.credentials import hidden, secrets_in
from workers.io.retry import Retrier, Subject

# Their libraries would take the keys for the name of the bucket, and repeat them in every error.
_NO_LOGIN_IN_THE_URL = ("s3", "s3a", "gs", "gcs")

# It logs a traceback for each error that it raises, which Python prints if no handler takes it.
logging.getLogger("gcsfs").addHandler(logging.NullHandler())


class Connection:
    """A file system, the URL's path in it, and the `Retrier` for its operations.

    A retry may replace `fs`, so an operation must look it up each time that it is tried.
    """

    def __init__(self, url: str, options: Mapping[str, Any], timeout: float, subject: Subject) -> None:
        protocol = url.partition("://")[0]
        if protocol in _NO_LOGIN_IN_THE_URL and "@" in url and secrets_in_urls(url):
            raise UsageError(
                f"{subject.key}: {protocol}:// takes no keys in its URL. "
                f"Give them in `{subject.options}` or the environment."
            )
        self._url, self._options = url, options
        secrets = []
        try:
            secrets = secrets_in(url, options)
            if "://" in url:
                self.fs, self.root = fsspec.url_to_fs(url, **options)
            else:  # fsspec would take `::` in a path for a chain of URLs
                self.fs, self.root = fsspec.filesystem("file"), Path(url).absolute().as_posix()
        except ImportError as error:
            raise UsageError(f"{subject.key}: {protocol}:// needs a package that is not installed. {error}.") from None
        except Exception as error:  # some file systems connect and log in here
            raise UsageError(
                f"{subject.key}: cannot open a {protocol}:// URL ({hidden(str(error), secrets)}). "
                f"Check the URL and `{subject.options}`."
            ) from None
        self.is_local = self.has_protocol("file")
        self.location: str = self.root if self.is_local else self.fs.unstrip_protocol(self.root)
        if self.has_protocol("abfs") and "?" not in url:  # adlfs would write another protocol, and drop the account
            self.location = url
        self.retry = Retrier(self.location, timeout, secrets, subject, None if self.is_local else self._reconnect)

    def has_protocol(self, protocol: str) -> bool:
        known = self.fs.protocol
        return protocol in ([known] if isinstance(known, str) else known)

    def _reconnect(self) -> None:
        """The libraries read a file of credentials only once, and fsspec would hand out the same instance again."""
        self.fs.clear_instance_cache()
        with contextlib.suppress(Exception):  # the file may be half written, and the refusal says more
            self.fs, _ = fsspec.url_to_fs(self._url, **self._options)
