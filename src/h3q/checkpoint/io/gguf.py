"""The GGUF format. Types and block sizes are the gguf package's, but its reader would map the whole file."""

import math
import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

import gguf

from h3q.arithmetic import round_up
from h3q.checkpoint.io.stored import DTYPES, MAX_COUNT, MAX_RANK, Header, OpenFile, Packing, Span, Stored

MAX_HEADER_BYTES = 32 * 2**20
MAX_ENTRIES = 500_000  # fields, tensors and strings together; a tokenizer's vocabulary and merges are 300,000
_SHAPE_FIELD = "comfy.gguf.orig_shape."  # ComfyUI-GGUF reshapes a tensor whose rows don't fill whole blocks

_Type = gguf.GGUFValueType
_STRUCT_CODES: dict[int, str] = {
    _Type.UINT8: "B",
    _Type.INT8: "b",
    _Type.UINT16: "H",
    _Type.INT16: "h",
    _Type.UINT32: "I",
    _Type.INT32: "i",
    _Type.UINT64: "Q",
    _Type.INT64: "q",
    _Type.FLOAT32: "f",
    _Type.FLOAT64: "d",
    _Type.BOOL: "?",
}


class _TensorEntry(NamedTuple):
    shape: tuple[int, ...]
    kind: gguf.GGMLQuantizationType
    offset: int  # from the start of the data


@dataclass
class _Parser:
    """Reads a header's values in turn, within the limits on its size."""

    data: bytes
    position: int = len(b"GGUF")
    entries: int = 0

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        size = struct.calcsize(f"<{code}") * count
        if self.position + size > len(self.data):
            raise ValueError(f"it is cut off, or over the limit of {MAX_HEADER_BYTES >> 20} MiB")
        values = struct.unpack_from(f"<{count}{code}", self.data, self.position)
        self.position += size
        return values

    def uint32(self) -> int:
        return int(self.numbers("I", 1)[0])

    def uint64(self) -> int:
        return int(self.numbers("Q", 1)[0])

    def count(self) -> int:
        count = self.uint64()
        self.entries += count
        if self.entries > MAX_ENTRIES:
            raise ValueError(f"it claims more than {MAX_ENTRIES:,} entries")
        return count

    def text(self) -> str:
        (data,) = self.numbers("s", self.uint64())
        return bytes(data).decode()

    def values(self, kind: int, count: int) -> tuple[Any, ...]:
        if kind == _Type.STRING:
            return tuple(self.text() for _ in range(count))
        if kind not in _STRUCT_CODES:
            raise ValueError(f"a field has the unknown or nested type {kind}")
        return self.numbers(_STRUCT_CODES[kind], count)

    def field(self) -> Any:
        kind = self.uint32()
        if kind != _Type.ARRAY:
            return self.values(kind, 1)[0]
        element_kind = self.uint32()
        return self.values(element_kind, self.count())

    def tensor_entry(self, name: str) -> _TensorEntry:
        rank = self.uint32()
        if rank > MAX_RANK:
            raise ValueError(f"{name[:200]} has {rank} dimensions")
        shape = self.numbers("Q", rank)[::-1]  # GGUF lists the innermost axis first
        kind = gguf.GGMLQuantizationType(self.uint32())
        return _TensorEntry(shape, kind, self.uint64())


def read_header(file: OpenFile) -> Header:
    """Read a GGUF file's tensors and text fields. Raises ValueError for a damaged header."""
    parser = _Parser(file.read(0, MAX_HEADER_BYTES))
    version = parser.uint32()
    if version not in (2, 3):
        raise ValueError(f"its GGUF version is {version}, not 2 or 3 in little-endian order")
    tensor_count = parser.count()
    field_count = parser.count()
    fields = {parser.text(): parser.field() for _ in range(field_count)}
    entries: dict[str, _TensorEntry] = {}
    for _ in range(tensor_count):
        name = parser.text()
        if name in entries:
            raise ValueError(f"{name[:200]} appears twice")
        entries[name] = parser.tensor_entry(name)

    alignment = fields.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1:
        raise ValueError("its alignment is impossible")
    data_start = round_up(parser.position, alignment)
    tensors = {}
    for name, entry in entries.items():
        shape = fields.get(_SHAPE_FIELD + name, entry.shape)
        tensors[name] = _stored(name, entry, shape, file, data_start)
    metadata = {name: value for name, value in fields.items() if isinstance(value, str)}
    return Header(tensors, metadata, data_start)


def _stored(name: str, entry: _TensorEntry, shape: Any, file: OpenFile, data_start: int) -> Stored:
    count = math.prod(entry.shape)
    block = Packing(*gguf.GGML_QUANT_SIZES[entry.kind])
    is_shape = isinstance(shape, tuple) and len(shape) <= MAX_RANK and all(type(n) is int and n >= 0 for n in shape)
    if not is_shape or math.prod(shape) != count or count % block.values or count >= MAX_COUNT:
        raise ValueError(f"{name[:200]} has an absurd shape for {entry.kind.name}")
    span = Span(file, data_start + entry.offset, count // block.values * block.size)
    packing = None if entry.kind.name in DTYPES else block
    return Stored(entry.kind.name, shape, (span,), packing)
