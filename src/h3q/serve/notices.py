"""Passing the package's notices on to the job that caused them."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from h3q.errors import printable
from h3q.pipeline.resume import announce_saved_latents

_MOST_NOTICES = 50


class NoticeCollector(logging.Handler):
    """Sorts the ``h3q`` logger's warnings by thread, since requests are checked while a job runs."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._by_thread: dict[int | None, list[str]] = {}

    def emit(self, record: logging.LogRecord) -> None:
        notices = self._by_thread.get(threading.get_ident(), self._by_thread.get(None))
        if notices is not None and record.levelno == logging.WARNING and len(notices) < _MOST_NOTICES:
            notices.append(printable(record.getMessage()))

    @contextmanager
    def collecting(self, *, other_threads: bool = False) -> Iterator[list[str]]:
        """Yield a list that gets this thread's notices, or with ``other_threads`` all that nobody else collects."""
        key = None if other_threads else threading.get_ident()
        self._by_thread[key] = []
        try:
            yield self._by_thread[key]
        finally:
            del self._by_thread[key]

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Listen to the ``h3q`` logger, and silence its advice to use ``--resume``, which the server does itself."""
        logger = logging.getLogger("h3q")
        advising = logging.getLogger(announce_saved_latents.__module__)
        logger.addHandler(self)
        advising.addFilter(_is_not_advice)
        try:
            yield
        finally:
            logger.removeHandler(self)
            advising.removeFilter(_is_not_advice)


def _is_not_advice(record: logging.LogRecord) -> bool:
    return record.funcName != announce_saved_latents.__name__
