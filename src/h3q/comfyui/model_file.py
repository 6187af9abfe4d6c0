"""What a model's file says that ComfyUI doesn't keep: how it was trained, and the order of its QKV rows."""

import logging
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from h3q.checkpoint.qkv_order import OFFICIAL
from h3q.checkpoint.recipe import Vsa, pick_recipe
from h3q.checkpoint.source import open_checkpoint
from h3q.errors import H3QError, explaining_os_errors, printable
from h3q.file_status import FileStatus, status_if_any

log = logging.getLogger(__name__)


class ModelFile(NamedTuple):
    """The facts in a model's file."""

    trained: Vsa | None = None  # the sparse attention that it was trained for
    notes: tuple[str, ...] = ()


def describe_model_file(patcher: Any) -> ModelFile:
    """Return the facts in the file that a patcher was loaded from. There are none if its loader didn't record it."""
    recorded = getattr(patcher, "cached_patcher_init", None)  # the loading function, then its arguments
    if not recorded or not recorded[1] or not isinstance(recorded[1][0], str):
        return ModelFile()
    path = Path(recorded[1][0])
    status = status_if_any(path)
    return _read(path, status) if status else ModelFile()


@lru_cache(maxsize=16)
def _read(path: Path, version: FileStatus) -> ModelFile:
    """Read the header, and a sample of the weights if nothing states their QKV order, once for each version.

    ComfyUI has already loaded the file, so nothing here may stop the model from running.
    """
    notes = []
    try:
        with explaining_os_errors():
            checkpoint = open_checkpoint(path, allow_zeros=True)
        if checkpoint.qkv_note:
            log.warning("h3q: %s", printable(checkpoint.qkv_note))
        if checkpoint.qkv_order == OFFICIAL:
            notes.append(
                f"{path.name} has its QKV rows grouped by head, which ComfyUI misreads, so expect noise. "
                "Convert it with h3q quantize."
            )
        elif checkpoint.qkv_order_assumed:
            notes.append(
                f"Nothing settles the QKV order of {path.name}. If the result is noise, convert it with "
                "h3q quantize --qkv-order official."
            )
        recipe = pick_recipe(checkpoint)
    except H3QError as error:
        return ModelFile(notes=(*notes, f"h3q can't tell how the model was trained: {error}"))
    return ModelFile(recipe.vsa if recipe else None, tuple(notes))
