"""The GGUF container. Types and block sizes are the gguf package's, but its reader maps the whole file."""

import math
import struct
from dataclasses import dataclass
from typing import Any

import gguf

from h3q.arithmetic import round_up
from h3q.checkpoint.io.stored import DTYPES, OpenFile, Packing, Span, Stored

MAX_HEADER_BYTES = 32 * 2**20
MAX_ENTRIES = 500_000  # fields, tensors and strings together; a tokenizer's vocabulary and merges are 300,000
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_SHAPE_FIELD = "comfy.gguf.orig_shape."


@dataclass
class _Cursor:
    data: bytes
    place: int = 4
    entries: int = 0

    def take(self, code: str, count: int = 1) -> tuple[Any, ...]:
        size = struct.calcsize(f"<{code}") * count
        if self.place + size > len(self.data):
            raise ValueError(f"it is cut off, or over the limit of {MAX_HEADER_BYTES >> 20} MiB")
        self.place += size
        return struct.unpack_from(f"<{count}{code}", self.data, self.place - size)

    def count(self) -> int:
        count: int = self.take("Q")[0]
        self.entries += count
        if self.entries > MAX_ENTRIES:
            raise ValueError(f"it claims more than {MAX_ENTRIES:,} entries")
        return count

    def text(self) -> str:
        return bytes(self.take("s", self.take("Q")[0])[0]).decode()

    def values(self, kind: int, count: int) -> tuple[Any, ...]:
        if kind == gguf.GGUFValueType.STRING:
            return tuple(self.text() for _ in range(count))
        if kind not in _SCALARS:
            raise ValueError(f"a field has the unknown or nested type {kind}")
        return self.take(_SCALARS[kind], count)

    def field(self) -> Any:
        (kind,) = self.take("I")
        if kind == gguf.GGUFValueType.ARRAY:
            return self.values(self.take("I")[0], self.count())
        return self.values(kind, 1)[0]


def read_header(file: OpenFile) -> tuple[dict[str, Stored], dict[str, str]]:
    """The tensors and the text fields. Raises ValueError for a damaged header."""
    cursor = _Cursor(file.read(0, MAX_HEADER_BYTES))
    if (version := cursor.take("I")[0]) not in (2, 3):
        raise ValueError(f"its GGUF version is {version}, not 2 or 3 in little-endian order")
    tensor_count, field_count = cursor.count(), cursor.count()
    fields = {cursor.text(): cursor.field() for _ in range(field_count)}
    entries: dict[str, Any] = {}
    for _ in range(tensor_count):
        name, (rank,) = cursor.text(), cursor.take("I")
        if rank > 8 or name in entries:
            raise ValueError(f"{name[:200]} appears twice or has {rank} dimensions")
        entries[name] = cursor.take("Q", rank)[::-1], gguf.GGMLQuantizationType(*cursor.take("I")), *cursor.take("Q")
    alignment = fields.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1:
        raise ValueError("its alignment is impossible")
    start = round_up(cursor.place, alignment)

    tensors = {}
    for name, (stored_shape, kind, offset) in entries.items():
        shape, count = fields.get(_SHAPE_FIELD + name, stored_shape), math.prod(stored_shape)
        values, size = gguf.GGML_QUANT_SIZES[kind]
        sizes_fit = isinstance(shape, tuple) and len(shape) <= 8 and all(type(n) is int and n >= 0 for n in shape)
        if not sizes_fit or math.prod(shape) != count or count % values or count >= 2**48:
            raise ValueError(f"{name[:200]} has an absurd shape for {kind.name}")
        span = Span(file, start + offset, count // values * size)
        tensors[name] = Stored(kind.name, shape, (span,), None if kind.name in DTYPES else Packing(values, size))
    return tensors, {name: value for name, value in fields.items() if isinstance(value, str)}
