"""The receipt: a validation's outcome in a JSON file, with the hashes of what was checked."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from h3q.checkpoint.io.container import read_json
from h3q.checkpoint.io.stored import Span, Stored, is_file, is_folder
from h3q.checkpoint.side_files import files_belonging_to
from h3q.console import ConsoleReporter
from h3q.errors import H3QError
from h3q.outputs import atomic_write, check_output
from h3q.validation.result import SCHEMA
from h3q.validation.result import Validation as Validation
from h3q.validation.subject import Subject

_FOLDER_DEPTHS = ("*", "*/*", "*/*/*", "*/*/*/*")  # down to FL2VA/video_vae/source/model.safetensors


def check_receipt_path(path: Path, inputs: Iterable[Path], *, force: bool) -> None:
    """Refuse a receipt that would replace an input, any file in an input's folder, or without ``force`` anything else.

    An earlier receipt is replaced, since leaving it would vouch for a file that may have changed.
    """
    if not is_file(path):
        check_output(path, force=force)
        return
    is_receipt = _is_receipt(path)
    protected = []
    for given in inputs:
        protected += files_belonging_to(given)
        if is_folder(given) and not is_receipt:
            with suppress(OSError):
                protected += [file for depth in _FOLDER_DEPTHS for file in given.glob(depth) if is_file(file)]
    is_empty = path.stat().st_size == 0  # as mktemp leaves it
    check_output(path, force=force or is_receipt or is_empty, inputs=protected)


def write_receipt(path: Path, result: Validation) -> None:
    """Write a receipt to a path that ``check_receipt_path`` has accepted."""
    with atomic_write(path, force=True) as partial:
        partial.write_text(json.dumps(result.as_receipt(), indent=2, allow_nan=False) + "\n", encoding="utf-8")


def file_entry(subject: Subject, reporter: ConsoleReporter, *, hashed: bool) -> dict[str, Any]:
    """Describe a checkpoint for the receipt. Shards are hashed end to end, in the order of their names."""
    sha256 = None
    if hashed:
        spans = tuple(Span(file, 0, file.size) for file in subject.container.open_files)
        contents = Stored("U8", (sum(span.size for span in spans),), spans)
        digest = hashlib.sha256()
        with reporter.bar("hashing", contents.nbytes) as advance:
            for piece in contents.pieces():
                digest.update(piece.read())
                advance(piece.nbytes)
        sha256 = digest.hexdigest()
    return {"path": str(subject.path), "sha256": sha256, "tensor_count": len(subject.container.tensors)}


def _is_receipt(path: Path) -> bool:
    try:
        return read_json(path).get("schema") == SCHEMA
    except H3QError:
        return False
