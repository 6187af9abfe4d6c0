"""Tensors that stay in their files until asked for. They are read, never mapped, since mapping crashes Windows."""

from __future__ import annotations

import math
import os
import stat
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

MAX_RANK = 8
MAX_COUNT = 2**48  # of a tensor's values or bytes
_MOST_READ_BYTES = 2**30  # in one system call


class Dtype(NamedTuple):
    """One of safetensors' types."""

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
    """Return PyTorch's dtype for one of safetensors' names."""
    import torch

    dtype: torch.dtype = getattr(torch, DTYPES[name].torch_name)
    return dtype


def dtype_name(dtype: torch.dtype) -> str:
    """Return safetensors' name for one of PyTorch's dtypes."""
    return next(name for name in DTYPES if torch_dtype(name) == dtype)


def is_file(path: Path) -> bool:
    """Return whether a path is a regular file. Unlike ``Path.is_file``, this never raises."""
    return os.path.isfile(path)  # noqa: PTH113


def is_folder(path: Path) -> bool:
    """Return whether a path is a folder. Unlike ``Path.is_dir``, this never raises."""
    return os.path.isdir(path)  # noqa: PTH112


class Source(Protocol):
    """Anything that holds bytes, such as a file."""

    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill a buffer with the bytes from an offset on."""


class OpenFile:
    """A file held open for as long as a tensor refers to it, so renaming or deleting it does no harm."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._absolute_path = path.absolute()
        try:
            if not stat.S_ISREG(path.stat().st_mode):
                raise H3QError(f"{path} is not a regular file. Check the path.")
            self._file = path.open("rb")
        except (FileNotFoundError, NotADirectoryError, UnicodeError):
            raise H3QError(f"{path} does not exist. Check the path.") from None
        except OSError as error:
            raise H3QError(f"{path} can't be opened: {error.strerror}. Check the path and its permissions.") from error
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
        """Fill a buffer with the bytes from an offset on, or raise an error if the file has changed."""
        try:
            while len(buffer):
                count = self._read_some(offset, buffer)
                if not count:
                    break
                offset += count
                buffer = buffer[count:]
        except OSError as error:
            raise H3QError(f"{self.path} can't be read: {error.strerror}. Check its disk.") from error
        if len(buffer) or self._state() != self._opened_as:
            raise H3QError(f"{self.path} changed while it was in use. Let whatever writes it finish, then start again.")

    def _read_some(self, offset: int, buffer: memoryview) -> int:
        if sys.platform != "win32":  # threads can read at once
            return os.preadv(self._file.fileno(), [buffer[:_MOST_READ_BYTES]], offset)
        with self._lock:
            self._file.seek(offset)
            return self._file.readinto(buffer)

    def read(self, offset: int, size: int) -> bytes:
        """Return up to ``size`` bytes from an offset on."""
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
    """A range of a source's bytes."""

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
        """Return a tensor whose bytes are made when first read, and then kept."""
        return Stored(dtype, shape, (Span(Memory(make), 0, Stored(dtype, shape).nbytes),))

    @staticmethod
    def stacked(parts: Sequence[Stored]) -> Stored:
        """Join tensors of one dtype along their first axis."""
        first = parts[0]
        shape = (sum(part.shape[0] for part in parts), *first.shape[1:])
        spans = tuple(span for part in parts for span in part.spans)
        return Stored(first.dtype, shape, spans, first.packing)

    @property
    def count(self) -> int:
        """The number of values."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The number of bytes."""
        block = self.packing or Packing(1, DTYPES[self.dtype].size)
        return self.count // block.values * block.size

    def portable(self) -> Stored:
        """Return the same bytes in a dtype that any device holds: FP8 as bytes, and GGUF as a row for each block."""
        if self.packing:
            return Stored("U8", (self.count // self.packing.values, self.packing.size), self.spans)
        return Stored("U8", self.shape, self.spans) if self.dtype.startswith("F8") else self

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"

    def rows(self, start: int, stop: int) -> Stored:
        """Return a range of the first axis. In a packed tensor, both ends must fall between blocks."""
        first_byte = start * self.nbytes // self.shape[0]
        end_byte = stop * self.nbytes // self.shape[0]
        return Stored(self.dtype, (stop - start, *self.shape[1:]), self._cut(first_byte, end_byte), self.packing)

    def pieces(self, most_bytes: int = 2**25) -> Iterable[Stored]:
        """Yield the tensor as flat pieces of bounded size."""
        itemsize = DTYPES[self.dtype].size
        for start in range(0, self.nbytes, most_bytes):
            stop = min(start + most_bytes, self.nbytes)
            yield Stored(self.dtype, ((stop - start) // itemsize,), self._cut(start, stop))

    def _cut(self, start: int, stop: int) -> tuple[Span, ...]:
        """Return the spans that hold a range of the tensor's bytes."""
        spans = []
        position = 0
        for source, offset, size in self.spans:
            low = max(start - position, 0)
            high = min(stop - position, size)
            if low < high:
                spans.append(Span(source, offset + low, high - low))
            position += size
        return tuple(spans)

    def read_into(self, buffer: memoryview) -> None:
        """Fill a buffer with the tensor's bytes."""
        for source, offset, size in self.spans:
            source.read_into(offset, buffer[:size])
            buffer = buffer[size:]

    def read(self) -> bytearray:
        """Return the tensor's bytes."""
        data = bytearray(self.nbytes)
        self.read_into(memoryview(data))
        return data

    def load(self, device: torch.device | str = "cpu") -> torch.Tensor:
        """Read the tensor onto a device."""
        import torch

        tensor = torch.empty(self.shape, dtype=torch_dtype(self.dtype), device="cpu")
        if self.nbytes:
            self.read_into(bytes_of(tensor))
        return tensor.to(device)


class Header(NamedTuple):
    """What a file's header lists."""

    tensors: dict[str, Stored]
    metadata: dict[str, str]
    data_start: int


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """Return a tensor's bytes: a view of them if it is contiguous and on the CPU."""
    import torch

    return tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data
