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


def test_an_outage_is_waited_for_once_however_many_ask_and_a_later_one_afresh(clock):
    def seconds_until_it_gives_up(timeout):
        def fail():
            raise ConnectionError

        began = clock[0]
        with pytest.raises(StoreError):
            Retrier("s3://b/down", timeout, [])(fail)
        return clock[0] - began

    impatient = seconds_until_it_gives_up(10)
    assert 180 <= impatient + seconds_until_it_gives_up(180) < 200
    assert seconds_until_it_gives_up(180) == 0
    time.sleep(3600)
    assert seconds_until_it_gives_up(180) >= 180
    Retrier("s3://b/down", 180, [])(lambda: "an answer")
    assert seconds_until_it_gives_up(180) >= 180
