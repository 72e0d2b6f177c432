"""Opens the path or URL of a store or of a data source."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from schemas.jobs import WorkerConfig
from workers.io.cloud import AzureFiles, GcsFiles, S3Files
from workers.io.connection import Connection
from workers.io.local import LocalFiles
from workers.io.object_store import Files
from workers.io.page_cache import PageCache
from workers.io.retry import DATA_SOURCE, STORE, Subject
from workers.io.source_fs import RemoteVolume, Volume

_BY_PROTOCOL: dict[str, type[Files]] = {"file": LocalFiles, "s3": S3Files, "gs": GcsFiles, "abfs": AzureFiles}


def open_files(url: str, options: Mapping[str, Any], timeout: float, subject: Subject = STORE) -> Files:
    """`timeout` is the number of seconds for which a failed operation is retried."""
    if "://" not in url:
        return LocalFiles(Connection(url, {}, timeout, subject))
    # A cached listing would hide what other writers have published.
    options = {**options, "use_listings_cache": False}
    if url.startswith(("s3://", "s3a://")):
        # Large files go in parts of our own. To split others, s3fs would ask for each one's size before reading it.
        options["max_concurrency"] = 1
    connection = Connection(url, options, timeout, subject)
    return next((kind for name, kind in _BY_PROTOCOL.items() if connection.has_protocol(name)), Files)(connection)


def open_volume(url: str, worker_config: WorkerConfig) -> tuple[Volume, str]:
    """Returns the volume of a URL, and the URL's path within that volume."""
    if "://" not in url:
        return Volume(), Path(url).as_posix()
    # A listing kept from an earlier call would hide new files. The Hub and archives cannot do without theirs.
    keeps_listings = "hf://" in url or "::" in url
    fresh = {"skip_instance_cache": True} if keeps_listings else {"use_listings_cache": False}
    connection = Connection(url, worker_config.data_options_for(url) | fresh, worker_config.retry_for, DATA_SOURCE)
    if connection.is_local:
        return Volume(), connection.root
    if connection.has_protocol("hf"):
        from workers.io.hub_source import HubVolume

        cache = functools.partial(PageCache, worker_config.cache, worker_config.cache_size)
        return HubVolume(url, connection, cache), connection.root
    return RemoteVolume(url, connection), connection.root
