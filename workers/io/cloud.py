"""Implements what the store's file operations do differently on S3, Google Cloud Storage and Azure."""

import abc
import contextlib
from collections.abc import Callable, Iterator
from http import HTTPStatus
from pathlib import Path
from typing import Any

from fsspec.asyn import sync

from workers.io.faults import http_status
from workers.io.object_store import Files
from workers.io.transfers import PART_BYTES, upload_part_bytes, upload_parts

_BINARY = "application/octet-stream"
_GCS_PART_BYTES = 64 * 2**20  # its parts go one after another, so they are larger


class _CloudFiles(Files, abc.ABC):
    """A store without folders, whose server creates an object only if it is absent."""

    def can_fence(self, existing: str) -> bool:
        return True

    def keeps_deleted_files(self, existing: str) -> str | None:
        with contextlib.suppress(Exception):  # a run needs no permission to read the bucket's settings
            return self._retention_setting(existing)
        return None

    @abc.abstractmethod
    def _retention_setting(self, existing: str) -> str | None: ...

    @abc.abstractmethod
    def _upload_in_parts(self, source: Path, path: str) -> None: ...

    def _upload(self, source: Path, path: str) -> None:
        if source.stat().st_size < 2 * PART_BYTES:
            super()._upload(source, path)
        else:
            self._upload_in_parts(source, path)

    def _subfolders(self, folder: str, prefix: str) -> list[str]:
        # Versioned and hierarchical buckets go on listing a folder that has been emptied, so this lists files.
        paths = (path.split("/") for path in self._find(folder, prefix))
        return [parts[0] for parts in paths if len(parts) > 1]

    def _find(self, folder: str, prefix: str) -> list[str]:
        own = f"{self._full(folder)}/"
        found = self._fs.find(self._full(folder), prefix=prefix)
        return [path.removeprefix(own) for path in found if path.startswith(own) and not path.endswith("/")]

    def _make_parent(self, path: str) -> None:
        pass  # `makedirs` would create a mistyped bucket

    def _delete_folder(self, folder: str) -> None:
        for name in self._find(folder, ""):
            with contextlib.suppress(FileNotFoundError):
                self._delete(f"{folder}/{name}")

    def _await(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Runs a coroutine of the library's on the event loop that its connections belong to."""
        return sync(self._fs.loop, function, *arguments, **options)


class S3Files(_CloudFiles):
    def _copied_directly(self, source: Files, path: str, link: bool) -> bool:
        if not (isinstance(source, S3Files) and source._fs.storage_options == self._fs.storage_options):
            return False
        self._fs.cp_file(source._full(path), self._full(path))
        return True

    def can_fence(self, existing: str) -> bool:
        """Some S3 servers ignore the condition and some reject it, so this tries to create `existing` again."""
        if (data := self.read(existing)) is None:
            return False

        def probe() -> bool:
            try:
                self._fs.pipe_file(self._full(existing), data, mode="create")
            except Exception as error:
                if (status := http_status(error)) in (HTTPStatus.CONFLICT, HTTPStatus.PRECONDITION_FAILED):
                    return True
                if status != HTTPStatus.NOT_IMPLEMENTED:
                    raise
            return False

        return self._retry(probe)

    def _retention_setting(self, existing: str) -> str | None:
        bucket, key, _ = self._fs.split_path(self._full(existing))
        if self._fs.call_s3("head_object", Bucket=bucket, Key=key).get("VersionId", "null") == "null":
            return None
        with contextlib.suppress(OSError):  # there are no rules, or no permission to read them
            for rule in self._fs.call_s3("get_bucket_lifecycle_configuration", Bucket=bucket)["Rules"]:
                prefix = (rule.get("Filter") or rule).get("Prefix", "")
                if rule["Status"] == "Enabled" and "NoncurrentVersionExpiration" in rule and key.startswith(prefix):
                    return None
        return "versioning"

    def _upload_in_parts(self, source: Path, path: str) -> None:
        bucket, key, _ = self._fs.split_path(self._full(path))
        size = source.stat().st_size
        part_bytes = upload_part_bytes(size)

        def call(method: str, **arguments: Any) -> Any:
            return self._fs.call_s3(method, Bucket=bucket, Key=key, **arguments)

        upload = call("create_multipart_upload")["UploadId"]

        def send(offset: int, data: bytes) -> dict[str, Any]:
            number = offset // part_bytes + 1
            reply = call("upload_part", UploadId=upload, PartNumber=number, Body=data)
            return {"PartNumber": number, "ETag": reply["ETag"]}

        def complete() -> None:
            try:
                call("complete_multipart_upload", UploadId=upload, MultipartUpload={"Parts": parts})
            except FileNotFoundError:  # the upload is no more if an earlier try has succeeded, and its reply was lost
                if call("head_object")["ContentLength"] != size:
                    raise

        try:
            parts = upload_parts(source, send, part_bytes, self._retry)
            self._retry(complete)
        except Exception:
            with contextlib.suppress(Exception):  # the store may be down, and the error that led here says more
                call("abort_multipart_upload", UploadId=upload)
            raise


class GcsFiles(_CloudFiles):
    def _retention_setting(self, existing: str) -> str | None:
        bucket = self._fs.call("GET", "b/{}", self._fs.split_path(self._root)[0], json_out=True)
        rules = bucket.get("lifecycle", {}).get("rule", [])
        if bucket.get("versioning", {}).get("enabled") and not any(r["action"]["type"] == "Delete" for r in rules):
            return "versioning"
        seconds = int(bucket.get("softDeletePolicy", {}).get("retentionDurationSeconds", 0))
        return f"soft delete for {seconds / 86400:g} days" if seconds else None

    def _upload_in_parts(self, source: Path, path: str) -> None:
        from gcsfs.core import initiate_upload, upload_chunk

        bucket, key, _ = self._fs.split_path(self._full(path))
        size = source.stat().st_size
        session = self._await(initiate_upload, self._fs, bucket, key)
        if not isinstance(session, str):  # a zonal bucket takes a stream, of which no part can be repeated
            self._await(session.close)
            self._fs.put_file(str(source), self._full(path))
            return

        def send(offset: int, data: bytes) -> None:
            self._await(upload_chunk, self._fs, session, data, offset, size, _BINARY)

        upload_parts(source, send, _GCS_PART_BYTES, self._retry, concurrency=1)


@contextlib.contextmanager
def _missing_container_as_not_found() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if http_status(error) == HTTPStatus.NOT_FOUND:
            raise FileNotFoundError(str(error)) from None
        raise


class AzureFiles(_CloudFiles):
    def _retention_setting(self, existing: str) -> str | None:
        if self._await(self._blob(existing).get_blob_properties).version_id:
            return "versioning"
        policy = self._await(self._fs.service_client.get_service_properties)["delete_retention_policy"]
        return f"soft delete for {policy.days} days" if policy.enabled else None

    def _create(self, path: str, data: bytes) -> None:
        with _missing_container_as_not_found():
            super()._create(path, data)

    def _write(self, path: str, data: bytes) -> None:
        with _missing_container_as_not_found():
            super()._write(path, data)

    def _blob(self, path: str) -> Any:
        container, name, _ = self._fs.split_path(self._full(path))
        return self._fs.service_client.get_blob_client(container, name)

    def _upload_in_parts(self, source: Path, path: str) -> None:
        def send(offset: int, data: bytes) -> str:
            block = f"{offset:016d}"
            self._await(self._blob(path).stage_block, block, data)
            return block

        blocks = upload_parts(source, send, upload_part_bytes(source.stat().st_size), self._retry)
        self._retry(lambda: self._await(self._blob(path).commit_block_list, blocks))
