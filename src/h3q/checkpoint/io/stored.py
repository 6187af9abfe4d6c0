"""Tensors that stay in their files until asked for. They are read, never mapped, since mapping crashes Windows."""

from __future__ import annotations

import math
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from h3q.errors import H3QError

if TYPE_CHECKING:
    import torch

    from h3q.formats.layout import Shape


class Dtype(NamedTuple):
    torch_name: str
    size: int


# In the order in which the safetensors library lays a file out.
DTYPES = {
    "U64": Dtype("uint64", 8),
    "I64": Dtype("int64", 8),
    "F64": Dtype("float64", 8),
    "F32": Dtype("float32", 4),
    "U32": Dtype("uint32", 4),
    "I32": Dtype("int32", 4),
    "BF16": Dtype("bfloat16", 2),
    "F16": Dtype("float16", 2),
    "U16": Dtype("uint16", 2),
    "I16": Dtype("int16", 2),
    "F8_E8M0": Dtype("float8_e8m0fnu", 1),
    "F8_E4M3": Dtype("float8_e4m3fn", 1),
    "F8_E5M2": Dtype("float8_e5m2", 1),
    "I8": Dtype("int8", 1),
    "U8": Dtype("uint8", 1),
    "BOOL": Dtype("bool", 1),
}


def torch_dtype(name: str) -> torch.dtype:
    import torch

    dtype: torch.dtype = getattr(torch, DTYPES[name].torch_name)
    return dtype


def dtype_name(dtype: torch.dtype) -> str:
    return next(name for name in DTYPES if torch_dtype(name) == dtype)


class Source(Protocol):
    def read_into(self, offset: int, buffer: memoryview) -> None: ...


class OpenFile:
    """A file held open for as long as a tensor refers to it, so renaming or deleting it does no harm."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._absolute_path = path.absolute()
        if not path.is_file():
            cause = "is not a regular file" if path.exists() else "does not exist"
            raise H3QError(f"{path} {cause}. Check the path.")
        try:
            self._file = path.open("rb")
        except OSError as error:
            raise H3QError(f"{path} can't be opened: {error.strerror}. Check its permissions.") from error
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._opened_as = self._state()
        self.size = self._opened_as[0]

    def _state(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def is_stale(self) -> bool:
        """Return whether the file has changed since it was opened, or its path now holds another file or none."""
        try:
            same_file = os.path.samestat(self._absolute_path.stat(), os.fstat(self._file.fileno()))
            return not same_file or self._state() != self._opened_as
        except OSError:
            return True

    def read_into(self, offset: int, buffer: memoryview) -> None:
        try:
            while len(buffer) and (count := self._read_some(offset, buffer)):
                offset, buffer = offset + count, buffer[count:]
        except OSError as error:
            raise H3QError(f"{self.path} can't be read: {error.strerror}. Check its disk.") from error
        if len(buffer) or self._state() != self._opened_as:
            raise H3QError(f"{self.path} changed while it was in use. Let whatever writes it finish, then start again.")

    def _read_some(self, offset: int, buffer: memoryview) -> int:
        if sys.platform != "win32":  # threads can read at once
            return os.preadv(self._file.fileno(), [buffer[: 2**30]], offset)
        with self._lock:
            self._file.seek(offset)
            return self._file.readinto(buffer)

    def read(self, offset: int, size: int) -> bytes:
        buffer = bytearray(min(size, self.size - offset))
        self.read_into(offset, memoryview(buffer))
        return bytes(buffer)


@dataclass
class Memory:
    """Bytes that no file holds, made when first read."""

    make: Callable[[], bytes]

    @cached_property
    def data(self) -> bytes:
        return self.make()

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = self.data[offset : offset + len(buffer)]


class Span(NamedTuple):
    source: Source
    offset: int
    size: int


class Packing(NamedTuple):
    """One block of a GGUF type."""

    values: int
    size: int


@dataclass(frozen=True)
class Stored:
    """A tensor whose bytes are spans of files. No H3 layout is transposed, so reordering spans converts it."""

    dtype: str
    shape: Shape
    spans: tuple[Span, ...] = ()
    packing: Packing | None = None

    @staticmethod
    def computed(dtype: str, shape: Shape, make: Callable[[], bytes]) -> Stored:
        return Stored(dtype, shape, (Span(Memory(make), 0, Stored(dtype, shape).nbytes),))

    @staticmethod
    def stacked(parts: Sequence[Stored]) -> Stored:
        shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
        return Stored(parts[0].dtype, shape, tuple(span for part in parts for span in part.spans), parts[0].packing)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        values, size = self.packing or (1, DTYPES[self.dtype].size)
        return self.count // values * size

    def portable(self) -> Stored:
        """The same bytes in a dtype that every device can hold: 8-bit floats as bytes, GGUF as a row for each block."""
        if self.packing:
            return Stored("U8", (self.count // self.packing.values, self.packing.size), self.spans)
        return Stored("U8", self.shape, self.spans) if self.dtype.startswith("F8") else self

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"

    def rows(self, start: int, stop: int) -> Stored:
        row = self.nbytes // self.shape[0]
        return Stored(self.dtype, (stop - start, *self.shape[1:]), self._cut(start * row, stop * row), self.packing)

    def pieces(self, most_bytes: int = 2**25) -> Iterable[Stored]:
        """Flat pieces of bounded size."""
        size = DTYPES[self.dtype].size
        for start in range(0, self.nbytes, most_bytes):
            stop = min(start + most_bytes, self.nbytes)
            yield Stored(self.dtype, ((stop - start) // size,), self._cut(start, stop))

    def _cut(self, start: int, stop: int) -> tuple[Span, ...]:
        spans = []
        for source, offset, size in self.spans:
            low, high = max(start, 0), min(stop, size)
            if low < high:
                spans.append(Span(source, offset + low, high - low))
            start, stop = start - size, stop - size
        return tuple(spans)

    def read_into(self, buffer: memoryview) -> None:
        for source, offset, size in self.spans:
            source.read_into(offset, buffer[:size])
            buffer = buffer[size:]

    def read(self) -> bytearray:
        data = bytearray(self.nbytes)
        self.read_into(memoryview(data))
        return data

    def load(self, device: torch.device | str = "cpu") -> torch.Tensor:
        import torch

        tensor = torch.empty(self.shape, dtype=torch_dtype(self.dtype), device="cpu")
        if self.nbytes:
            self.read_into(bytes_of(tensor))
        return tensor.to(device)


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The bytes of a tensor; a view of them if it is contiguous and on the CPU."""
    import torch

    return tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data
