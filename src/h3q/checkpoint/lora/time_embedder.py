"""Fetching just the time embedder of a published unpruned transformer, by HTTP range."""

import logging
import time
from pathlib import Path
from typing import Any

from h3q.checkpoint.io.container import parse_object, read_file, writing_safetensors
from h3q.checkpoint.io.stored import Stored
from h3q.checkpoint.published import COMFY_REPO, COMFY_REVISION
from h3q.checkpoint.time_curve import TIME_EMBEDDER
from h3q.console import size_text
from h3q.errors import H3QError, one_line
from h3q.formats.layout import FLOATS
from h3q.outputs import atomic_write

log = logging.getLogger(__name__)

TENSORS = tuple(f"{layer}.{kind}" for layer in TIME_EMBEDDER for kind in ("weight", "bias"))

MAX_BYTES = 128 * 2**20  # the published tensors take 63 MB
_MAX_HEADER_BYTES = 4 * 2**20
_SILENCE_SECONDS = 20.0
_TOTAL_SECONDS = 1800.0


class Unavailable(Exception):
    """The time embedder can't be had. The message is a clause that says why."""


def published_time_embedder(variant: str) -> Path:
    """Return a safetensors file that holds the time embedder of "fl2va" or "ref2va", fetching it the first time."""
    from huggingface_hub import constants, try_to_load_from_cache

    filename = f"diffusion_models/minimax_h3_{variant}_bf16.safetensors"
    whole_model = try_to_load_from_cache(COMFY_REPO, filename, revision=COMFY_REVISION)
    if isinstance(whole_model, str):
        return Path(whole_model)
    path = Path(constants.HF_ASSETS_CACHE) / "h3q" / COMFY_REVISION / f"{variant}_time_embedder.safetensors"
    if _is_complete(path):
        return path
    if constants.HF_HUB_OFFLINE:
        raise Unavailable("HF_HUB_OFFLINE is set")
    try:
        _download(filename, path)
    except Unavailable:
        raise
    except Exception as error:  # which HTTP library raises depends on huggingface_hub's version
        raise Unavailable(one_line(error)) from error
    return path


def _is_complete(path: Path) -> bool:
    try:
        return set(TENSORS) <= read_file(path).tensors.keys()
    except H3QError:
        return False


def _download(filename: str, path: Path) -> None:
    remote = _RemoteFile(filename)
    header_bytes = int.from_bytes(remote.read(0, 8), "little")
    if not 0 < header_bytes <= _MAX_HEADER_BYTES:
        raise Unavailable("the hub's file has no safetensors header")
    header = parse_object(remote.read(8, header_bytes))
    located = {name: _locate(name, header.get(name)) for name in TENSORS}
    tensors = {name: tensor for name, (tensor, _) in located.items()}
    size = sum(tensor.nbytes for tensor in tensors.values())
    if size > MAX_BYTES:
        raise Unavailable(f"the hub's time embedder is over the limit of {size_text(MAX_BYTES)}")

    log.warning(
        "fetching the time embedder (%s) of %s from %s, once, for a LoRA", size_text(size), filename, COMFY_REPO
    )
    with atomic_write(path, force=True) as partial, writing_safetensors(partial, tensors, {}) as append:
        for name, (tensor, offset) in located.items():
            append(name, remote.read(8 + header_bytes + offset, tensor.nbytes))


def _locate(name: str, entry: Any) -> tuple[Stored, int]:
    """Return a header entry's dtype and shape, and its offset after the header."""
    if isinstance(entry, dict) and entry.get("dtype") in FLOATS:
        start, stop = entry["data_offsets"]
        tensor = Stored(entry["dtype"], tuple(entry["shape"]))
        sizes_are_sound = all(type(size) is int and size > 0 for size in tensor.shape)
        if sizes_are_sound and 0 <= start == stop - tensor.nbytes:
            return tensor, start
    raise Unavailable(f"the hub's file has no usable {name}")


class _RemoteFile:
    """A file of the published repository, read in ranges through huggingface_hub's session, proxies and token."""

    def __init__(self, filename: str) -> None:
        from huggingface_hub import hf_hub_url

        self._url = hf_hub_url(COMFY_REPO, filename, revision=COMFY_REVISION)
        self._deadline = time.monotonic() + _TOTAL_SECONDS

    def read(self, start: int, size: int) -> bytearray:
        """Return exactly these bytes. A server that would send the whole file is left at once."""
        from huggingface_hub import get_session
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        byte_range = f"{start}-{start + size - 1}"
        headers = build_hf_headers(library_name="h3q") | {"Range": f"bytes={byte_range}", "Accept-Encoding": "identity"}
        request = get_session().stream(
            "GET", self._url, headers=headers, timeout=_SILENCE_SECONDS, follow_redirects=True
        )
        data = bytearray()
        with request as response:
            content_range = response.headers.get("Content-Range", "")
            if response.status_code != 206 or not content_range.startswith(f"bytes {byte_range}/"):
                raise Unavailable(f"the hub answered a range request with status {response.status_code}")
            for chunk in response.iter_raw():
                data += chunk
                if len(data) > size:
                    break
                if time.monotonic() > self._deadline:
                    raise Unavailable("the hub is too slow")
        if len(data) != size:
            raise Unavailable("the hub sent a range of the wrong length")
        return data
