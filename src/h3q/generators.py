"""Helpers for generators that report their progress as they work, and return a result at the end."""

import os
import queue
import sys
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future, wait
from contextlib import closing
from typing import Any, TypeVar

Item = TypeVar("Item")
Mapped = TypeVar("Mapped")
Result = TypeVar("Result")

_POLL_SECONDS = 0.2  # Windows doesn't deliver Ctrl-C to a wait that has no timeout


def finish(generator: Generator[Any, None, Result]) -> Result:
    """Run a generator to its end, and return its result."""
    while True:
        try:
            next(generator)
        except StopIteration as end:
            result: Result = end.value
            return result


def map_items(
    function: Callable[[Item], Mapped], generator: Generator[Item, None, Result]
) -> Generator[Mapped, None, Result]:
    """Yield a function of each of a generator's items, and return the generator's result."""
    with closing(generator):
        while True:
            try:
                item = next(generator)
            except StopIteration as end:
                result: Result = end.value
                return result
            yield function(item)


class _Workers:
    """Threads that are used again, since PyTorch keeps cuDNN's plans for each thread, and they are slow to make.

    They are daemons, unlike an executor's, so that a generator that is left open doesn't stop Python's exit.
    """

    def __init__(self) -> None:
        self._idle: list[queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]]] = []  # each idle thread's inbox
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=self._idle.clear)

    def submit(self, work: Callable[[], Result]) -> Future[Result]:
        """Start some work on the thread that was used last, or on a new one if all are busy."""
        try:
            inbox = self._idle.pop()
        except IndexError:
            inbox = queue.SimpleQueue()
            threading.Thread(target=self._serve, args=(inbox,), daemon=True).start()
        outcome: Future[Result] = Future()
        inbox.put((work, outcome))
        return outcome

    def _serve(self, inbox: Any) -> None:
        while True:
            self._run(inbox, *inbox.get())

    def _run(self, inbox: Any, work: Callable[[], Any], outcome: Future[Any]) -> None:
        """Do one piece of work. The thread counts as idle before anyone learns the outcome, so it gets the next."""
        try:
            result = work()
        except BaseException as error:
            self._idle.append(inbox)
            outcome.set_exception(error)
        else:
            self._idle.append(inbox)
            outcome.set_result(result)


_workers = _Workers()


class _Abandoned(BaseException):
    """Raised inside work whose generator has been closed."""


def from_callback(work: Callable[[Callable[[Item], None]], Result]) -> Generator[Item, None, Result]:
    """Turn work that reports through a callback into a generator of what it reports.

    The work runs on another thread, and each call of the callback waits until the generator is advanced. If the
    generator is closed instead, that call raises, and the closing waits until the work has unwound.
    """
    reports: queue.SimpleQueue[tuple[Item] | None] = queue.SimpleQueue()
    may_go_on = threading.Semaphore(0)
    abandoned = threading.Event()

    def report(item: Item) -> None:
        if not abandoned.is_set():
            reports.put((item,))
            may_go_on.acquire()
        if abandoned.is_set():
            raise _Abandoned

    outcome = _workers.submit(lambda: work(report))
    outcome.add_done_callback(lambda _: reports.put(None))
    try:
        while True:
            try:
                reported = reports.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue
            if reported is None:
                return outcome.result()
            yield reported[0]
            may_go_on.release()
    finally:
        abandoned.set()
        if not sys.is_finalizing():
            may_go_on.release()
            wait([outcome])
