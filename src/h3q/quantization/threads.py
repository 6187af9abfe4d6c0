"""Spreading pieces of a file over a few threads, so that reading, arithmetic and writing overlap."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Protocol, TypeVar

import torch

_MOST_THREADS = 6
_ITEMS_AHEAD_PER_THREAD = 2

Item = TypeVar("Item")
Result = TypeVar("Result")


class Map(Protocol):
    """A function like the built-in ``map``."""

    def __call__(self, function: Callable[[Item], Result], items: Iterable[Item], /) -> Iterator[Result]: ...


@contextmanager
def threaded_map() -> Iterator[Map]:
    """Yield a ``map`` that keeps its order and works only a few items ahead, so that memory stays bounded."""
    torch_threads = torch.get_num_threads()
    threads = min(_MOST_THREADS, torch_threads)
    # A piece that fits one core's cache goes faster on that core than split over several.
    pool = ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,))

    def ordered_map(function: Callable[[Item], Result], items: Iterable[Item], /) -> Iterator[Result]:
        waiting: deque[Future[Result]] = deque()
        for item in items:
            waiting.append(pool.submit(function, item))
            if len(waiting) > _ITEMS_AHEAD_PER_THREAD * threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()

    try:
        yield ordered_map
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(torch_threads)  # the workers' setting may have reached the whole process
