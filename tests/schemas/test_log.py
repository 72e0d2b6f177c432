import threading

import pytest

from schemas.log import log_to, logger, muted


def in_a_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


def test_a_warning_without_a_destination_is_a_python_warning():
    with pytest.warns(UserWarning) as caught:
        logger.info("a note")
        logger.warning("100%s of the text is kept")
    assert [str(warning.message) for warning in caught] == ["100%s of the text is kept"]


def test_each_thread_keeps_its_own_destination_and_the_others_use_the_newest():
    first, second = [], []
    opened, done = threading.Event(), threading.Event()

    def other_run():
        with log_to(lambda record: second.append(record.getMessage())):
            opened.set()
            done.wait()

    with log_to(lambda record: first.append(record.getMessage())):
        other = threading.Thread(target=other_run)
        other.start()
        opened.wait()
        logger.info("own")
        done.set()
        other.join()
        with muted():
            logger.warning("dropped")
            in_a_thread(lambda: logger.info("from a helper thread"))
    assert (first, second) == (["own", "from a helper thread"], [])
