"""Opening a checkpoint's files, whatever their format, as one set of stored tensors."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from h3q.checkpoint.foreign import refuse_foreign_format, refuse_foreign_suffix
from h3q.checkpoint.io import safetensors
from h3q.checkpoint.io.downloads import DOWNLOAD_AGAIN, refuse_failed_download
from h3q.checkpoint.io.json_file import MAX_JSON_BYTES as MAX_JSON_BYTES
from h3q.checkpoint.io.json_file import parse_object as parse_object
from h3q.checkpoint.io.json_file import read_json as read_json
from h3q.checkpoint.io.safetensors import build_header as build_header
from h3q.checkpoint.io.safetensors import writing_safetensors as writing_safetensors
from h3q.checkpoint.io.shards import read_index as read_index
from h3q.checkpoint.io.shards import weights_in
from h3q.checkpoint.io.stored import Header, OpenFile, Stored, is_file, is_folder
from h3q.errors import H3QError, listing


@dataclass
class Container:
    """The tensors of a file or a set of shards, under the names that they are stored by."""

    tensors: dict[str, Stored] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)
    files: list[Path] = field(default_factory=list)  # any index, then the weights
    sharded: bool = False
    gguf: bool = False
    open_files: list[OpenFile] = field(default_factory=list)  # the weights
    trailing_bytes: dict[Path, int] = field(default_factory=dict)  # after a safetensors file's last tensor

    def is_stale(self) -> bool:
        """Return whether any file of weights has been changed, replaced or removed since it was opened."""
        return any(file.is_stale() for file in self.open_files)


def read_container(
    path: Path, wanted: Callable[[str], bool] = lambda name: True, *, others_if_present: bool = False
) -> Container:
    """Open a model's file, its shard index, or a folder that holds one of those.

    Shards with no ``wanted`` tensor may be absent, and are opened only with ``others_if_present``. A model in a format
    that needs another runtime is refused by that format's name.
    """
    files = weights_in(path) if is_folder(path) else [path]
    if len(files) > 1:
        container = _read_shards(files)
    elif files[0].suffix == ".json":
        container = _read_indexed_shards(files[0], wanted, others_if_present)
    else:
        container = read_file(files[0])
    refuse_foreign_format(path, container.tensors, container.metadata)
    return container


def read_file(path: Path) -> Container:
    """Open a safetensors or GGUF file, whatever its name."""
    file = OpenFile(path)
    refuse_failed_download(file)
    is_gguf = file.read(0, 4) == b"GGUF"
    try:
        header = _read_header(file, is_gguf)
        end = _end_of_data(header, allow_gaps=is_gguf)
    except H3QError:
        refuse_foreign_suffix(path)
        raise
    except ValueError as error:
        raise H3QError(f"{path} has a damaged header: {error}. {DOWNLOAD_AGAIN}") from error
    if header.tensors and file.size < end:
        raise H3QError(f"{path} is cut off: it has {file.size:,} of the {end:,} bytes in its header. {DOWNLOAD_AGAIN}")
    container = Container(header.tensors, header.metadata, [path], gguf=is_gguf, open_files=[file])
    if file.size > end and not is_gguf:
        container.trailing_bytes[path] = file.size - end
    return container


def _read_header(file: OpenFile, is_gguf: bool) -> Header:
    if not is_gguf:
        return safetensors.read_header(file)
    from h3q.checkpoint.io import gguf  # its library imports NumPy

    return gguf.read_header(file)


def _end_of_data(header: Header, *, allow_gaps: bool) -> int:
    """Return where the last tensor ends. Raises ValueError if the tensors don't follow one another."""
    end = header.data_start
    for name, tensor in sorted(header.tensors.items(), key=lambda item: (item[1].spans[0].offset, item[1].nbytes)):
        offset = tensor.spans[0].offset
        if offset < end or (offset > end and not allow_gaps):
            raise ValueError(f"{name[:200]} overlaps another tensor or follows a gap")
        end = offset + tensor.nbytes
    return end


def _read_indexed_shards(path: Path, wanted: Callable[[str], bool], others_if_present: bool) -> Container:
    index = read_index(path)
    shards = {shard for name, shard in index.items() if wanted(name)}
    for shard in sorted(shards):
        if not is_file(path.parent / shard):
            raise H3QError(f"{path} names the shard {shard[:200]}, which is missing. Download it into that folder.")
    if others_if_present:
        shards |= {shard for shard in set(index.values()) if is_file(path.parent / shard)}
    container = _read_shards([path.parent / shard for shard in sorted(shards)])
    container.files.insert(0, path)
    if lost := [name for name in index if wanted(name) and name not in container.tensors]:
        raise H3QError(f"{path} lists {listing(lost)}, which no shard holds. Download the set again.")
    return container


def _read_shards(paths: list[Path]) -> Container:
    whole = Container(sharded=True)
    for path in paths:
        shard = read_file(path)
        if repeated := sorted(shard.tensors.keys() & whole.tensors.keys()):
            raise H3QError(f"{path} repeats {listing(repeated)} from another shard. Download the set again.")
        whole.tensors |= shard.tensors
        whole.metadata |= shard.metadata
        whole.files += shard.files
        whole.open_files += shard.open_files
        whole.trailing_bytes |= shard.trailing_bytes
    return whole
