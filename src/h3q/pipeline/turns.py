"""A stage's turn on the device."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from h3q.console import ConsoleReporter
from h3q.errors import H3QError


@contextmanager
def turn(report: ConsoleReporter, name: str, device: torch.device) -> Iterator[None]:
    """Timed, and leaving the allocator's cache empty for the next."""
    with report.stage(name):
        try:
            yield
        except torch.OutOfMemoryError as error:
            remedy = "Close other programs on it, or give a lower --max-vram"
            raise H3QError(f"{device} ran out of memory in the {name} stage. {remedy}.") from error
        if device.type == "cuda":
            gc.collect()
            torch.cuda.synchronize(device)
            torch.cuda.empty_cache()
