"""Progress and timings on standard error. Notices go to the ``h3q`` logger instead, so they aren't muted here."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from h3q.errors import printable

_ESTIMATE_SECONDS = 300  # the time left is worked out from this much recent progress


def size_text(size: float) -> str:
    """Format a number of bytes, such as ``1.5 GB``."""
    return decimal(int(size))


class ConsoleReporter:
    """Prints lines and draws bars, unless it is invisible."""

    def __init__(self, visible: bool = True) -> None:
        self.console = Console(stderr=True, quiet=not visible, markup=False, highlight=False, emoji=False)

    def say(self, text: str) -> None:
        """Print one line."""
        self.console.print(printable(text), soft_wrap=True)

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Time a block, and print how long it took."""
        start = time.perf_counter()
        yield
        self.say(f"{name}: {time.perf_counter() - start:.1f} s")

    def new_bars(self) -> Progress:
        """Return a display of bars with the time left. It is drawn while it is used as a context."""
        return Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(),
            console=self.console,
            disable=self.console.quiet,
            redirect_stdout=False,
            speed_estimate_period=_ESTIMATE_SECONDS,
        )

    @contextmanager
    def bar(self, name: str, total: float) -> Iterator[Callable[[float], None]]:
        """Draw one bar, and yield a function that advances it."""
        with self.new_bars() as bars:
            task = bars.add_task(name, total=total)
            yield lambda amount: bars.advance(task, amount)
