"""Reading JSON that nothing vouches for."""

import json
from pathlib import Path
from typing import Any

from h3q.checkpoint.io.downloads import DOWNLOAD_AGAIN, refuse_failed_download
from h3q.checkpoint.io.stored import OpenFile
from h3q.errors import H3QError

MAX_JSON_BYTES = 32 * 2**20  # a full-size header is 0.1 MB; the rest is room for embedded images and workflows


def parse_object(text: str | bytes | bytearray) -> dict[str, Any]:
    """Parse a JSON object. Raises ValueError for anything else, and for a name given twice."""
    try:
        value = json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(value, dict):
        raise ValueError("it is not a JSON object")
    return value


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that holds a JSON object."""
    file = OpenFile(path)
    refuse_failed_download(file)
    if file.size > MAX_JSON_BYTES:
        raise H3QError(f"{path} is over the limit of {MAX_JSON_BYTES >> 20} MiB for a JSON file. {DOWNLOAD_AGAIN}")
    content = file.read(0, file.size)
    try:
        return parse_object(content)
    except ValueError as error:
        raise H3QError(f"{path} is not valid JSON ({error}). {DOWNLOAD_AGAIN}") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) != len(pairs):
        raise ValueError("a name appears twice")
    return fields
