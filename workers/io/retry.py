"""Retries a file system's transient errors, and explains its permanent ones."""

import errno
import re
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import tenacity

from schemas.errors import StoreError
from schemas.log import logger
from workers.io.credentials import hidden

T = TypeVar("T")

# These are valid answers, which callers handle.
_EXPECTED_ERRORS = (FileNotFoundError, FileExistsError, NotADirectoryError)
# A bare "quota exceeded" does not count: GCS also says that of rate limits, which are transient.
_FULL = re.compile(
    r"No space left|(disk|bucket) quota exceeded|minimum free drive threshold|StorageFull", re.IGNORECASE
)
_DENIED = re.compile(r"^Forbidden|NoCredentials|PartialCredentials|Authentication|Authorization|Invalid Credentials")
_PERMANENT_ERRNOS = {errno.EROFS, errno.EFBIG, errno.EINVAL, errno.EISDIR, errno.ENAMETOOLONG}
_WARNING_INTERVAL_SECONDS = 60


class Subject(NamedTuple):
    """Names what a file system holds, and its config keys, for error messages."""

    key: str
    noun: str
    options: str
    reassurance: str = ""


STORE = Subject("store", "The store", "storage_options", " Earlier checkpoints are intact.")
DATA_SOURCE = Subject("data.path", "The data source", "data.storage_options")
PREPARED_PLACE = Subject("data.prepared", "The place for prepared data", "data.storage_options")


def _is_full(error: BaseException) -> bool:
    return getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or bool(_FULL.search(str(error)))


def _is_denied(error: BaseException) -> bool:
    return isinstance(error, PermissionError) or any(map(_DENIED.search, (str(error), type(error).__name__)))


def _is_transient(error: BaseException) -> bool:
    """The cloud libraries' network errors share no base class, so any error not known to be permanent counts."""
    if not isinstance(error, Exception) or isinstance(error, (*_EXPECTED_ERRORS, StoreError, ValueError, TypeError)):
        return False
    return not (_is_full(error) or _is_denied(error) or getattr(error, "errno", None) in _PERMANENT_ERRNOS)


class Retrier:
    """Calls an operation, retries it with backoff for up to `timeout` seconds, and then raises `StoreError`."""

    def __init__(self, location: str, timeout: float, secrets: list[str], subject: Subject = STORE) -> None:
        self._subject = subject
        self._location = location
        self._timeout = timeout
        self._secrets = secrets
        self._warned = -float("inf")
        self._gave_up = False

    def __call__(self, operation: Callable[[], T]) -> T:
        # Once an outage has outlasted the timeout, the clean-up after it does not wait all over again.
        timeout = 0 if self._gave_up else self._timeout
        self._gave_up = False
        try:
            # tenacity is kept off the usual path: its reference cycles hold on to the callers' tensors.
            try:
                return operation()
            except Exception as error:
                if not (timeout and _is_transient(error)):
                    raise
                self._warn(error)
            return tenacity.Retrying(
                retry=tenacity.retry_if_exception(_is_transient),
                wait=tenacity.wait_exponential(multiplier=0.1, max=15),
                stop=tenacity.stop_after_delay(timeout),
                before_sleep=lambda state: self._warn(state.outcome.exception() if state.outcome else None),
                reraise=True,
            )(operation)
        except (*_EXPECTED_ERRORS, StoreError):
            raise
        except Exception as error:
            self._gave_up = _is_transient(error)
            raise StoreError(self._explain(error)) from None  # the cause's own text may hold a secret

    def _cause(self, error: BaseException | None) -> str:
        return hidden(f"{type(error).__name__}: {error}", self._secrets).splitlines()[0][:300]

    def _warn(self, error: BaseException | None) -> None:
        if time.monotonic() - self._warned > _WARNING_INTERVAL_SECONDS:
            self._warned = time.monotonic()
            cause = self._cause(error)
            logger.warning(f"{self._subject.noun} did not answer ({cause}). Retrying for up to {self._timeout:g} s.")

    def _explain(self, error: Exception) -> str:
        _, noun, options, reassurance = self._subject
        if _is_full(error):
            what, remedy = "ran out of space", "Free some there or in TMPDIR, or lower `keep.last` and run `cascade gc`"
        elif _is_denied(error):
            what, remedy = "refused access", f"Check the permissions, the credentials and `{options}`"
        elif _is_transient(error):
            what, remedy = "did not answer", "Check its address and the network, or raise `retry_for`"
        else:
            what, remedy = "failed", f"Check its URL and `{options}`"
        return f"{noun} {self._location} {what} ({self._cause(error)}).{reassurance} {remedy}."
