"""Work that goes on beside a run's stages, on a thread of its own."""

import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from importlib import import_module
from typing import Generic, TypeVar

import torch

from h3q.libraries import LIBRARY_LOCK as LIBRARY_LOCK

Result = TypeVar("Result")

# Every PyTorch call gives up the GIL. Python's usual 5 ms to get it back from a busy thread would starve the GPU.
_SWITCH_SECONDS = 5e-4
_POLL_SECONDS = 0.05
_LAUNCH_SECONDS = 0.02  # more than the host takes to launch a block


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


class _ImportGate:
    """Holds one thread's imports back while the host launches a block, and lets them go on while it waits for the GPU.

    An import is all Python. Beside it, each of a block's hundreds of PyTorch calls would have to win the GIL back.
    """

    def __init__(self) -> None:
        self.importer: threading.Thread | None = None
        self._host_is_waiting = threading.Event()
        self._launching_until = 0.0

    def wait_for(self, event: torch.cuda.Event) -> None:
        self._host_is_waiting.set()
        try:
            event.synchronize()
        finally:
            self._host_is_waiting.clear()
            self._launching_until = time.monotonic() + _LAUNCH_SECONDS

    def find_spec(self, *request: object) -> None:
        """Find no module. Python asks before it imports each one, which is the moment to pause."""
        if threading.current_thread() is self.importer:
            self._host_is_waiting.wait(self._launching_until - time.monotonic())


_import_gate = _ImportGate()


def wait_between_launches(event: torch.cuda.Event) -> None:
    """Wait for the GPU to reach an event. ``import_between_launches`` goes on meanwhile."""
    _import_gate.wait_for(event)


def import_between_launches(module: str) -> None:
    """Import a module without slowing the thread that launches the GPU's work. Hold ``LIBRARY_LOCK`` to call it."""
    if module in sys.modules:
        return
    _import_gate.importer = threading.current_thread()
    sys.meta_path = [_import_gate, *sys.meta_path]  # a new list, since other threads may be going through the old one
    try:
        import_module(module)
    finally:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not _import_gate]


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
