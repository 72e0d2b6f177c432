"""Tells what kind of fault a file system's error is. The cloud libraries share no error classes."""

import errno
import re
from http import HTTPStatus
from typing import Literal

from schemas.errors import CascadeError

Fault = Literal["full", "gated", "anonymous", "expired", "denied", "throttled", "transient", "permanent"]

# A bare "quota exceeded" does not count: GCS also says that of rate limits, which are transient.
_FULL = re.compile(
    r"No space left|(disk|bucket) quota exceeded|minimum free drive threshold|StorageFull", re.IGNORECASE
)
_ANONYMOUS = re.compile(
    r"(No|Partial|Default)CredentialsError|Anonymous caller|NoAuthenticationInformation|DefaultAzureCredential failed"
)
_EXPIRED = re.compile(
    r"ExpiredToken|InvalidToken|InvalidAccessKeyId|TokenRefreshRequired|TokenRetrievalError|SSOToken(Load)?Error"
    r"|credentials are still expired|Invalid Credentials|refreshing credentials|RefreshError|InvalidAuthenticationInfo"
    r"|Signed expiry time|\(400\) when calling the HeadObject"  # the reply to a HEAD has no body that could say why
)
_DENIED = re.compile(r"OSError: Forbidden|Authentication|Authorization|AzureSigningError")
_PERMANENT_ERRNOS = {errno.EROFS, errno.EFBIG, errno.EINVAL, errno.EISDIR, errno.ENAMETOOLONG}


def http_status(error: BaseException) -> int | None:
    """Returns the status of the reply behind an error of s3fs, gcsfs, adlfs, aiohttp or the Hub."""
    for each in filter(None, [error, error.__cause__]):
        response = getattr(each, "response", None)
        if isinstance(response, dict):
            return response.get("ResponseMetadata", {}).get("HTTPStatusCode")  # type: ignore[no-any-return]
        status = getattr(response, "status_code", None) or getattr(each, "status", None) or getattr(each, "code", None)
        if isinstance(status, int):
            return status
    return None


def fault_of(error: BaseException) -> Fault | None:
    """Returns None for an answer that the caller handles. Any error not known to be permanent is transient."""
    if not isinstance(error, Exception) or isinstance(error, CascadeError):
        return None
    # s3fs keeps the server's code only in the cause.
    text = " ".join(f"{type(each).__name__}: {each}" for each in filter(None, [error, error.__cause__]))
    status = http_status(error)
    if "GatedRepoError:" in text:
        return "gated"
    if isinstance(error, FileNotFoundError | FileExistsError | NotADirectoryError):
        # The Hub's and the web's file systems call a refusal "not found". A 403 may really be that, as on S3.
        return "denied" if status == HTTPStatus.UNAUTHORIZED else None
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or _FULL.search(text):
        return "full"
    if _ANONYMOUS.search(text):
        return "anonymous"
    if _EXPIRED.search(text):
        return "expired"
    is_refusal = status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
    if is_refusal or isinstance(error, PermissionError) or _DENIED.search(text):
        return "denied"
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return "throttled"
    if isinstance(error, ValueError | TypeError) or getattr(error, "errno", None) in _PERMANENT_ERRNOS:
        return "permanent"
    return "transient"


def requested_pause(error: BaseException) -> int:
    """Returns the seconds that a server has asked to be left alone, in `Retry-After` or the Hub's `RateLimit`."""
    headers = getattr(getattr(error, "response", error), "headers", None) or {}
    match = re.fullmatch(r"(\d+)", headers.get("Retry-After", "")) or re.search(
        r"t=(\d+)", headers.get("RateLimit", "")
    )
    return int(match[1]) if match else 0
