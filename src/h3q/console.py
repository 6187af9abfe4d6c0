"""Progress and timings on standard error. Notices go to the ``h3q`` logger instead, so they aren't muted here."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from h3q.errors import printable


def size_text(size: float) -> str:
    return decimal(int(size))


class ConsoleReporter:
    def __init__(self, visible: bool = True) -> None:
        self.console = Console(stderr=True, quiet=not visible, markup=False, highlight=False, emoji=False)
        self.seconds: dict[str, float] = {}

    def say(self, text: str) -> None:
        self.console.print(printable(text), soft_wrap=True)

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[name] = time.perf_counter() - start
        self.say(f"{name}: {self.seconds[name]:.1f} s")

    @contextmanager
    def bar(self, name: str, total: float) -> Iterator[Callable[[float], None]]:
        """Yields a function that advances the bar."""
        columns = TextColumn(name, markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
        with Progress(*columns, console=self.console, disable=self.console.quiet, redirect_stdout=False) as progress:
            task = progress.add_task(name, total=total)
            yield lambda amount: progress.advance(task, amount)
