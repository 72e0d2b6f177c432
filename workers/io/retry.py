"""Retries a file system's transient errors, and explains its permanent ones."""

import functools
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import tenacity

from schemas.errors import StoreError
from schemas.log import logger
from workers.io.credentials import hidden
from workers.io.faults import Fault, fault_of, requested_pause

T = TypeVar("T")

_WARNING_INTERVAL_SECONDS = 60
_THROTTLED_SECONDS = 660  # the Hub counts requests in windows of five minutes
_OUTAGE_GAP_SECONDS = 60  # after so long without a try, a failure counts as a new outage
_BACKOFF = tenacity.wait_exponential(multiplier=0.1, max=15)
_ABOUT_CREDENTIALS = ("anonymous", "expired", "denied")

_WHAT_HAPPENED: dict[Fault, str] = {
    "full": "ran out of space",
    "gated": "is gated",
    "anonymous": "refused access, as no credentials were found",
    "expired": "refused access, as the credentials have expired or are not valid",
    "denied": "refused access",
    "throttled": "has reached its limit of requests",
    "transient": "did not answer",
    "permanent": "failed",
}
_HUB_LOGIN = "run `hf auth login` or set HF_TOKEN"
_LOGINS = {
    "s3": "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
    "gs": "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS",
    **dict.fromkeys(["az", "abfs", "abfss"], "Run `az login`, or set AZURE_STORAGE_CONNECTION_STRING"),
}


class Subject(NamedTuple):
    """Names what a file system holds, and its config keys, for error messages."""

    key: str
    noun: str
    options: str
    reassurance: str = ""
    is_written: bool = True


STORE = Subject("store", "The store", "storage_options", " Earlier checkpoints are intact.")
DATA_SOURCE = Subject("data.path", "The data source", "data.storage_options", is_written=False)
PREPARED_PLACE = Subject("data.prepared", "The place for prepared data", "data.storage_options")


class Progress:
    """The time at which a transfer last completed a part. Its other parts count their timeout from then."""

    def __init__(self) -> None:
        self.time = -float("inf")


class _Outage(NamedTuple):
    began: float
    last_seen: float


# All threads count from when a location last answered, so the clean-up after an outage does not wait all over again.
_outages: dict[str, _Outage] = {}


class Retrier:
    """Calls an operation, and retries it with backoff. After `timeout` seconds without progress it raises `StoreError`.

    When access is refused, it calls `reconnect`, which reads the credentials again, since they may have been rotated.
    """

    def __init__(
        self,
        location: str,
        timeout: float,
        secrets: list[str],
        subject: Subject = STORE,
        reconnect: Callable[[], None] | None = None,
    ) -> None:
        self._subject = subject
        self._location = location
        self._timeout = timeout
        self._secrets = secrets
        self._reconnect = reconnect
        self._warned = -float("inf")
        self._has_answered = False

    def __call__(self, operation: Callable[[], T], progress: Progress | None = None) -> T:
        progress = progress or Progress()
        attempt = functools.partial(self._attempt, operation, progress)
        try:
            # tenacity is kept off the usual path: its reference cycles hold on to the callers' tensors.
            try:
                return attempt()
            except Exception as error:
                may_be_rotated = self._reconnect and fault_of(error) in _ABOUT_CREDENTIALS
                has_time = not self._is_out_of_time(error, time.monotonic(), progress)
                if not (self._timeout and (may_be_rotated or has_time)):
                    raise
                self._before_retry(error, first=True)
            return self._retrying(progress)(attempt)
        except Exception as error:
            if (fault := fault_of(error)) is None:
                raise
            # The cause's own text may hold a secret.
            raise StoreError(self._explain(error, fault)) from None

    def _attempt(self, operation: Callable[[], T], progress: Progress) -> T:
        try:
            result = operation()
        except Exception as error:
            now, outage = time.monotonic(), _outages.get(self._location)
            if self._patience(error):
                is_the_same = outage and now - outage.last_seen < _OUTAGE_GAP_SECONDS
                _outages[self._location] = _Outage(outage.began if outage and is_the_same else now, now)
            elif isinstance(error, FileNotFoundError):  # that is an answer too
                _outages.pop(self._location, None)
            raise
        _outages.pop(self._location, None)
        self._has_answered = True
        progress.time = time.monotonic()
        return result

    def _is_out_of_time(self, error: BaseException, first_failure: float, progress: Progress) -> bool:
        outage = _outages.get(self._location)
        began = min(first_failure, outage.began) if outage else first_failure
        return time.monotonic() - max(began, progress.time) >= self._patience(error)

    def _patience(self, error: BaseException) -> float:
        """Returns how long this error is retried. Credentials that have worked before may be about to be renewed."""
        fault = fault_of(error)
        if fault == "throttled":
            return max(self._timeout, _THROTTLED_SECONDS)
        is_worth_waiting = fault == "transient" or (fault in ("anonymous", "expired") and self._has_answered)
        return self._timeout if is_worth_waiting else 0

    def _retrying(self, progress: Progress) -> tenacity.Retrying:
        def error(state: tenacity.RetryCallState) -> BaseException:
            found = state.outcome.exception() if state.outcome else None
            assert found is not None
            return found

        def pause(state: tenacity.RetryCallState) -> float:
            asked = requested_pause(error(state)) if fault_of(error(state)) == "throttled" else 0
            return min(asked, _THROTTLED_SECONDS) + _BACKOFF(state)

        return tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda found: bool(self._patience(found))),
            wait=pause,
            stop=lambda state: self._is_out_of_time(error(state), state.start_time, progress),
            before_sleep=lambda state: self._before_retry(error(state), first=False),
            reraise=True,
        )

    def _before_retry(self, error: BaseException, *, first: bool) -> None:
        fault = fault_of(error)
        assert fault is not None
        if self._reconnect and fault in _ABOUT_CREDENTIALS:
            self._reconnect()
            if first:  # if they were rotated in time, there is nothing to say
                return
        if time.monotonic() - self._warned > _WARNING_INTERVAL_SECONDS:
            self._warned = time.monotonic()
            action = "Waiting for new ones" if fault in _ABOUT_CREDENTIALS else "Retrying"
            logger.warning(
                f"{self._subject.noun} {_WHAT_HAPPENED[fault]} ({self._cause(error)}). "
                f"{action} for up to {self._patience(error):g} s."
            )

    def _cause(self, error: BaseException) -> str:
        return hidden(f"{type(error).__name__}: {error}", self._secrets).splitlines()[0][:300]

    def _explain(self, error: Exception, fault: Fault) -> str:
        subject = self._subject
        happened = f"{subject.noun} {self._location} {_WHAT_HAPPENED[fault]} ({self._cause(error)})."
        reassurance = "" if fault in _ABOUT_CREDENTIALS and not self._has_answered else subject.reassurance
        return f"{happened}{reassurance} {self._remedy(fault)}."

    def _remedy(self, fault: Fault) -> str:
        protocol = self._location.partition("://")[0]
        options = f"`{self._subject.options}`"
        if fault == "denied" and protocol == "hf":
            return f"Check its name. If it is private, {_HUB_LOGIN}"
        if fault == "denied" and protocol == "s3":
            to_write = ", and to train also s3:PutObject, s3:DeleteObject and s3:AbortMultipartUpload"
            reading = f"Check the credentials and {options}. They must allow s3:ListBucket and s3:GetObject"
            return f"{reading}{to_write}" if self._subject.is_written else reading
        return {
            "full": "Free some there or in TMPDIR, or lower `keep.last` and run `cascade gc`",
            "gated": f"Accept its terms on its page of the Hugging Face Hub, and {_HUB_LOGIN}",
            "anonymous": f"{_LOGINS.get(protocol, 'Log in')}, or give them in {options}",
            "expired": "Renew them, and run the same command again",
            "denied": f"Check the permissions, the credentials and {options}",
            "throttled": "Run the same command again later",
            "transient": "Check its address and the network, or raise `retry_for`",
            "permanent": f"Check its URL and {options}",
        }[fault]
