"""Work that reports through a callback, read as a generator."""

import threading

import pytest

from h3q.generators import finish, from_callback


def current_thread(report):
    report("working")
    return threading.current_thread()


def test_work_in_turn_runs_on_one_thread():
    """cuDNN's plans belong to a thread, so a new one for each stage would make them again for every clip."""
    threads = {finish(from_callback(current_thread)) for _ in range(5)}
    assert len(threads) == 1
    assert threading.current_thread() not in threads


def test_work_at_once_runs_on_two():
    paused = from_callback(current_thread)
    assert next(paused) == "working"
    assert finish(from_callback(current_thread)) is not finish(paused)


def test_closing_unwinds_the_work_before_it_returns():
    done = []

    def work(report):
        try:
            report(1)
            done.append("went on")
        finally:
            done.append("unwound")

    generator = from_callback(work)
    next(generator)
    generator.close()
    assert done == ["unwound"]


def test_an_error_reaches_the_reader():
    with pytest.raises(ZeroDivisionError):
        finish(from_callback(lambda report: 1 / 0))
