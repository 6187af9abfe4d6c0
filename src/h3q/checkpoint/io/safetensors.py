"""The safetensors format: a header that is checked before anything trusts it, and a streaming writer.

The safetensors library maps whole files to read and needs every tensor in memory to write, so it does neither here.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from h3q.checkpoint.io.downloads import DOWNLOAD_AGAIN
from h3q.checkpoint.io.json_file import MAX_JSON_BYTES, parse_object
from h3q.checkpoint.io.stored import DTYPES, MAX_COUNT, MAX_RANK, Header, OpenFile, Span, Stored
from h3q.errors import H3QError, listing

_LENGTH_BYTES = 8


def read_header(file: OpenFile) -> Header:
    """Read a safetensors file's tensors and metadata. Raises ValueError for a damaged header."""
    length = _header_length(file)
    data_start = _LENGTH_BYTES + length
    entries = parse_object(file.read(_LENGTH_BYTES, length))
    metadata = entries.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise ValueError("its metadata is not all text")
    tensors = {name: _parse_entry(name, entry, file, data_start) for name, entry in entries.items()}
    return Header(tensors, metadata, data_start)


def build_header(tensors: Mapping[str, Stored], metadata: Mapping[str, str]) -> tuple[bytes, dict[str, int]]:
    """Return a header as the safetensors library writes it, with its length in front, and each tensor's offset."""
    entries: dict[str, Any] = {}
    if metadata:
        entries["__metadata__"] = dict(sorted(metadata.items()))
    dtype_order = list(DTYPES)
    offsets = {}
    end = 0
    for name in sorted(tensors, key=lambda name: (dtype_order.index(tensors[name].dtype), name)):
        tensor = tensors[name]
        offsets[name] = end
        end += tensor.nbytes
        entries[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": (offsets[name], end)}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text, offsets


@contextmanager
def writing_safetensors(
    path: Path, tensors: Mapping[str, Stored], metadata: Mapping[str, str]
) -> Iterator[Callable[[str, memoryview | bytearray], None]]:
    """Write a file through ``append(name, data)``. The header goes in last, so an interrupted file never opens."""
    header, offsets = build_header(tensors, metadata)
    written = dict.fromkeys(tensors, 0)
    with path.open("wb") as file:

        def append(name: str, data: memoryview | bytearray) -> None:
            file.seek(len(header) + offsets[name] + written[name])
            written[name] += file.write(data)

        yield append
        if wrong := [name for name, tensor in tensors.items() if written[name] != tensor.nbytes]:
            raise RuntimeError(f"wrong number of bytes written for {listing(wrong)}")
        file.seek(0)
        file.write(header)


def _header_length(file: OpenFile) -> int:
    path = file.path
    start = file.read(0, _LENGTH_BYTES + 1)
    if len(start) <= _LENGTH_BYTES:
        raise H3QError(f"{path} is cut off: it has only {file.size} bytes. {DOWNLOAD_AGAIN}")
    if not start.endswith(b"{"):
        raise H3QError(f"{path} is not safetensors or GGUF: it has no header. Check that it is the right download.")
    length = int.from_bytes(start[:_LENGTH_BYTES], "little")
    if length > MAX_JSON_BYTES:
        limit = f"the limit is {MAX_JSON_BYTES >> 20} MiB"
        raise H3QError(f"{path} claims a header of {length:,} bytes; {limit}. {DOWNLOAD_AGAIN}")
    if _LENGTH_BYTES + length > file.size:
        raise H3QError(f"{path} is cut off inside its header, at {file.size:,} bytes. {DOWNLOAD_AGAIN}")
    return length


def _parse_entry(name: str, entry: Any, file: OpenFile, data_start: int) -> Stored:
    shape = _sizes(name, entry, "shape")
    offsets = _sizes(name, entry, "data_offsets")
    dtype = entry.get("dtype")
    if not isinstance(dtype, str) or dtype not in DTYPES:
        raise ValueError(f"{name[:200]} has the unknown dtype {str(dtype)[:40]}")
    size = Stored(dtype, shape).nbytes
    if len(offsets) != 2 or offsets[1] - offsets[0] != size:
        raise ValueError(f"{name[:200]} is {dtype} {list(shape)}, which doesn't fit its offsets {list(offsets)}")
    return Stored(dtype, shape, (Span(file, data_start + offsets[0], size),))


def _sizes(name: str, entry: Any, key: str) -> tuple[int, ...]:
    value = entry.get(key) if isinstance(entry, dict) else None
    if isinstance(value, list) and len(value) <= MAX_RANK and all(type(n) is int and 0 <= n < MAX_COUNT for n in value):
        return tuple(value)
    raise ValueError(f"{name[:200]} has an absurd or missing {key}")
