"""Tests how long operations are retried, on a clock that only sleeping and the operations advance."""

import time

import pytest

from schemas.errors import StoreError
from workers.io.retry import Progress, Retrier

pytestmark = pytest.mark.filterwarnings("ignore:.*did not answer")


@pytest.fixture
def clock(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(time, "sleep", lambda seconds: now.__setitem__(0, now[0] + seconds))
    return now


def test_a_part_is_retried_for_as_long_as_other_parts_arrive(clock):
    retry, progress = Retrier("s3://b/run", 180, []), Progress()

    def slow_part():
        time.sleep(100)
        if clock[0] < 2000:
            retry(lambda: "another part", progress)
        raise TimeoutError

    with pytest.raises(StoreError, match="did not answer"):
        retry(slow_part, progress)
    assert 180 <= clock[0] - progress.time < 300
    assert progress.time > 1850
