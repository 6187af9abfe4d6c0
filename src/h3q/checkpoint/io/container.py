"""The safetensors container: a header that is checked before anything trusts it, shard indexes, and a streaming writer.

The safetensors library maps whole files to read and needs every tensor in memory to write, so it does neither here.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

from h3q.checkpoint.io.stored import DTYPES, OpenFile, Span, Stored
from h3q.errors import H3QError, listing

MAX_JSON_BYTES = 32 * 2**20  # a full-size header is 0.1 MB; the rest is room for embedded pictures and workflows
MAX_RANK = 8
_AGAIN = "Download or copy it again."


@dataclass
class Container:
    tensors: dict[str, Stored] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)
    files: list[Path] = field(default_factory=list)
    sharded: bool = False
    gguf: bool = False


def parse_object(text: str | bytes | bytearray) -> dict[str, Any]:
    """A JSON object. Raises ValueError for anything else, and for a name given twice."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) != len(pairs):
            raise ValueError("a name appears twice")
        return found

    try:
        value = json.loads(text, object_pairs_hook=unique)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(value, dict):
        raise ValueError("it is not a JSON object")
    return value


def read_json(path: Path) -> dict[str, Any]:
    file = OpenFile(path)
    _refuse_impostor(file)
    if file.size > MAX_JSON_BYTES:
        raise H3QError(f"{path} is over the limit of {MAX_JSON_BYTES >> 20} MiB for a JSON file. {_AGAIN}")
    try:
        return parse_object(file.read(0, file.size))
    except ValueError as error:
        raise H3QError(f"{path} is not valid JSON ({error}). {_AGAIN}") from error


def read_file(path: Path) -> Container:
    """A safetensors or GGUF file, whatever its name."""
    file = OpenFile(path)
    _refuse_impostor(file)
    return _read_gguf(file) if file.read(0, 4) == b"GGUF" else _read_safetensors(file)


def _read_gguf(file: OpenFile) -> Container:
    from h3q.checkpoint.io.gguf_file import read_header

    try:
        tensors, metadata = read_header(file)
        end = _check_spans(tensors, 0, gaps=True)
    except ValueError as error:
        raise H3QError(f"{file.path} has a damaged header: {error}. {_AGAIN}") from error
    _check_length(file, end)
    return Container(tensors, metadata, [file.path], gguf=True)


def _check_spans(tensors: dict[str, Stored], end: int, *, gaps: bool) -> int:
    """Where the last tensor ends."""
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].spans[0][1:]):
        offset = tensor.spans[0].offset
        if offset < end or (offset > end and not gaps):
            raise ValueError(f"{name[:200]} overlaps another tensor or follows a gap")
        end = offset + tensor.nbytes
    return end


def _check_length(file: OpenFile, end: int) -> None:
    if file.size < end:
        raise H3QError(f"{file.path} is cut off: it has {file.size:,} of the {end:,} bytes in its header. {_AGAIN}")


def _read_safetensors(file: OpenFile) -> Container:
    path = file.path
    start = file.read(0, 9)
    if len(start) < 9:
        raise H3QError(f"{path} is cut off: it has only {file.size} bytes. {_AGAIN}")
    if start[8:] != b"{":
        raise H3QError(f"{path} is not safetensors or GGUF: it has no header. Check that it is the right download.")
    length = int.from_bytes(start[:8], "little")
    if length > MAX_JSON_BYTES:
        raise H3QError(f"{path} claims a header of {length:,} bytes; the limit is {MAX_JSON_BYTES >> 20} MiB. {_AGAIN}")
    if 8 + length > file.size:
        raise H3QError(f"{path} is cut off inside its header, at {file.size:,} bytes. {_AGAIN}")
    try:
        header = parse_object(file.read(8, length))
        metadata = header.pop("__metadata__", None) or {}
        if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
            raise ValueError("its metadata is not all text")
        tensors = {name: _entry(name, entry, file, 8 + length) for name, entry in header.items()}
        end = _check_spans(tensors, 8 + length, gaps=False)
    except ValueError as error:
        raise H3QError(f"{path} has a damaged header: {error}. {_AGAIN}") from error
    _check_length(file, end)
    if file.size > end:
        raise H3QError(f"{path} has {file.size - end:,} bytes more than its header lists. {_AGAIN}")
    return Container(tensors, metadata, [path])


def _refuse_impostor(file: OpenFile) -> None:
    """Name the things that a failed download leaves in a file's place."""
    path, start = file.path, file.read(0, 64)
    if not start:
        raise H3QError(f"{path} is empty. {_AGAIN}")
    if not any(start):
        raise H3QError(f"{path} starts with zeros, as an unfinished download does. {_AGAIN}")
    if start.startswith(b"version https://git-lfs"):
        raise H3QError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`, or download the file.")
    if b"\0" in start[:8] and start[8:9] == b"{":
        return  # a header's length, which could begin with any of the bytes below
    if start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"<"):
        raise H3QError(f"{path} is an HTML page, not a model. Download the file itself, logged in if the site asks.")
    if start.startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")):
        raise H3QError(f"{path} is a zip archive or a pickle, which h3q never opens. Get the safetensors version.")


def _entry(name: str, entry: Any, file: OpenFile, data_start: int) -> Stored:
    def sizes(key: str) -> tuple[int, ...]:
        value = entry.get(key) if isinstance(entry, dict) else None
        if isinstance(value, list) and len(value) <= MAX_RANK and all(type(n) is int and 0 <= n < 2**48 for n in value):
            return tuple(value)
        raise ValueError(f"{name[:200]} has an absurd or missing {key}")

    shape, offsets, dtype = sizes("shape"), sizes("data_offsets"), entry.get("dtype")
    if not isinstance(dtype, str) or dtype not in DTYPES:
        raise ValueError(f"{name[:200]} has the unknown dtype {str(dtype)[:40]}")
    size = Stored(dtype, shape).nbytes
    if len(offsets) != 2 or offsets[1] - offsets[0] != size:
        raise ValueError(f"{name[:200]} is {dtype} {list(shape)}, which doesn't fit its offsets {list(offsets)}")
    return Stored(dtype, shape, (Span(file, data_start + offsets[0], size),))


def read_index(path: Path) -> dict[str, str]:
    """Tensor name to shard, a file in the index's folder."""
    shards = read_json(path).get("weight_map")
    if not isinstance(shards, dict) or not shards or not all(isinstance(shard, str) for shard in shards.values()):
        raise H3QError(f"{path} is not a shard index: it has no weight_map. Give the checkpoint's folder or file.")
    for shard in set(shards.values()):
        # Windows' rules catch both kinds of slash. Links are fine: a hub cache is made of them.
        if (name := PureWindowsPath(shard)).anchor or ".." in name.parts or "\0" in shard:
            raise H3QError(f"{path} names the shard {shard[:200]}, which is outside its folder. Don't use this index.")
    return shards


def read_container(
    path: Path, wanted: Callable[[str], bool] = lambda name: True, *, others_if_present: bool = False
) -> Container:
    """A file, a shard index, or a folder that holds one of those. Shards with no wanted tensor may be absent."""
    if path.is_dir():
        found = sorted(path.glob("*.safetensors.index*.json")) or sorted(path.glob("*.safetensors"))
        if len(found) != 1:
            holds = f"holds {listing([file.name for file in found])}" if found else "holds no safetensors weights"
            raise H3QError(
                f"{path} {holds}. Give one checkpoint file, or a folder with all its shards and their index."
            )
        path = found[0]
    if path.suffix != ".json":
        return read_file(path)
    index, whole = read_index(path), Container(files=[path], sharded=True)
    present = {shard for shard in set(index.values()) if others_if_present and (path.parent / shard).exists()}
    for shard in sorted(present | {shard for name, shard in index.items() if wanted(name)}):
        if not (path.parent / shard).exists():
            raise H3QError(f"{path} names the shard {shard[:200]}, which is missing. Download it into that folder.")
        part = read_file(path.parent / shard)
        if twice := sorted(part.tensors.keys() & whole.tensors.keys()):
            raise H3QError(f"{part.files[0]} repeats {listing(twice)} from another shard. Download the set again.")
        whole.tensors |= part.tensors
        whole.metadata |= part.metadata
        whole.files += part.files
    if lost := [name for name in index if wanted(name) and name not in whole.tensors]:
        raise H3QError(f"{path} lists {listing(lost)}, which no shard holds. Download the set again.")
    return whole


def build_header(tensors: Mapping[str, Stored], metadata: Mapping[str, str]) -> tuple[bytes, dict[str, int]]:
    """A header as the safetensors library orders it, with its length in front, and each tensor's offset after it."""
    entries: dict[str, Any] = {"__metadata__": dict(sorted(metadata.items()))} if metadata else {}
    offsets, end, order = {}, 0, list(DTYPES)
    for name, tensor in sorted(tensors.items(), key=lambda item: (order.index(item[1].dtype), item[0])):
        offsets[name], end = end, end + tensor.nbytes
        entries[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": (offsets[name], end)}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, offsets


@contextmanager
def writing_safetensors(
    path: Path, tensors: Mapping[str, Stored], metadata: Mapping[str, str]
) -> Iterator[Callable[[str, memoryview | bytearray], None]]:
    """Yield ``append(name, data)``. The header goes in last, so that an interrupted file never opens."""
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
