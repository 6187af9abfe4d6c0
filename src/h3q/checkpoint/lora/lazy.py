"""Tensors that are computed when they are read, so that planning reads no weights and memory stays bounded."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from h3q.checkpoint.io.stored import Source, Span, Stored, bytes_of, torch_dtype
from h3q.formats.layout import Shape


def from_source(dtype: str, shape: Shape, source: Source) -> Stored:
    """Return a tensor that is the whole of a source of bytes."""
    return Stored(dtype, shape, (Span(source, 0, Stored(dtype, shape).nbytes),))


def kept(dtype: str, shape: Shape, compute: Callable[[], Tensor]) -> Stored:
    """Return a small tensor that is computed once, when first read."""
    return Stored.computed(dtype, shape, lambda: bytes(bytes_of(compute().to(torch_dtype(dtype)))))


def zeros(dtype: str, shape: Shape) -> Stored:
    """Return a tensor of zeros that takes no memory."""
    return from_source(dtype, shape, _Zeros())


class _Zeros:
    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = bytes(len(buffer))


class LatestOnly:
    """A cache of one tensor, for tensors that are read one after another, each perhaps in pieces on many threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._compute: Callable[[], Tensor] | None = None
        self._value: Tensor | None = None

    def get(self, compute: Callable[[], Tensor]) -> Tensor:
        """Return ``compute()``, calling it unless it was also the last one asked for."""
        with self._lock:
            if self._compute is not compute or self._value is None:
                self._value = None  # freed before the next is made
                self._compute = compute
                self._value = compute()
            return self._value

    def stored(self, dtype: str, shape: Shape, compute: Callable[[], Tensor]) -> Stored:
        """Return a tensor that is computed through this cache."""
        return from_source(dtype, shape, _Cached(self, lambda: compute().to(torch_dtype(dtype)).contiguous()))


@dataclass(frozen=True)
class _Cached:
    cache: LatestOnly
    compute: Callable[[], Tensor]

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = bytes_of(self.cache.get(self.compute))[offset : offset + len(buffer)]
