"""Work that goes on beside a run's stages, on a thread of its own."""

import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Generic, TypeVar

import torch

Result = TypeVar("Result")

# Each of a block's 150 PyTorch calls gives up the GIL, and waits this long to get it back from a busy thread. Python's
# usual 5 ms, or even a tenth of that, would starve the GPU.
_SWITCH_SECONDS = 1e-5
_POLL_SECONDS = 0.05


class _QuickSwitching:
    """Shortens Python's switch interval while any background work runs."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._usual = sys.getswitchinterval()

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._usual = sys.getswitchinterval()
                sys.setswitchinterval(min(self._usual, _SWITCH_SECONDS))
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    sys.setswitchinterval(self._usual)


_quick_switching = _QuickSwitching()


def in_background(work: Callable[[], Result], *, abandon_at_exit: bool = False) -> Future[Result]:
    """Start some work on a new thread. Python's exit waits for it, since ending it inside PyTorch would crash."""
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            with _quick_switching.held():
                result = work()
        except BaseException as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(result)

    threading.Thread(target=run, name="h3q background", daemon=abandon_at_exit).start()
    return outcome


class _Cancelled(Exception):
    """Raised inside a read whose result is no longer wanted."""


class ReadAhead(Generic[Result]):
    """Weights that are being loaded before the stage that needs them.

    ``load`` is given a function to call after each layer. It runs on a CUDA stream of its own, so the running stage
    neither waits for its copies nor has its memory broken up by them.
    """

    def __init__(self, device: torch.device, load: Callable[[Callable[[float], None]], Result]) -> None:
        is_cancelled = self._is_cancelled = threading.Event()

        def check(layers: float) -> None:
            if is_cancelled.is_set():
                raise _Cancelled

        def work() -> Result:
            with _on_side_stream(device):
                return load(check)

        self._outcome = in_background(work)

    def result(self, on_waiting: Callable[[], None]) -> Result:
        """Wait for the weights, or raise what loading them did. ``on_waiting`` may raise to stop waiting."""
        while not wait([self._outcome], _POLL_SECONDS).done:
            on_waiting()
        return self._outcome.result()

    def wait(self) -> None:
        """Wait until the read has ended, however it did."""
        wait([self._outcome])

    def cancel(self) -> None:
        """Stop within a layer, and free what an unfinished read has loaded."""
        self._is_cancelled.set()
        error = self._outcome.exception()
        if error:
            traceback.clear_frames(error.__traceback__)


@contextmanager
def _on_side_stream(device: torch.device) -> Iterator[None]:
    """Queue this thread's work on a new stream, and wait for it at the end."""
    if device.type != "cuda":
        yield
        return
    stream = torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.default_stream(device))  # which may still use memory that an earlier read has freed
    try:
        with torch.cuda.device(device), torch.cuda.stream(stream):
            yield
    finally:
        stream.synchronize()
