"""Helpers for generators that report their progress as they work, and return a result at the end."""

import queue
import sys
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future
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

    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(work(report))
        except BaseException as error:
            outcome.set_exception(error)
        reports.put(None)

    worker = threading.Thread(target=run, daemon=True)  # a generator that is left open mustn't stop Python's exit
    worker.start()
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
            worker.join()
