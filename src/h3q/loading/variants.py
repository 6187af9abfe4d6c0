"""Telling FL2VA weights from Ref2VA weights, which have the same tensor names and shapes."""

import os
import re
from pathlib import Path

from h3q.checkpoint.io.container import read_json
from h3q.checkpoint.published_curves import match_published_curve
from h3q.checkpoint.source import Checkpoint
from h3q.errors import H3QError

VARIANT_NAMES = {"fl2va": "FL2VA", "ref2va": "Ref2VA"}  # also MiniMax's names for their folders

_SIGNS = {"fl2va": r"fl2v", "ref2va": r"ref2v|omniref|transformer_ref"}
_MAX_LABEL_LENGTH = 200  # longer metadata is a workflow or a description, which may mention either


def variant_of(checkpoint: Checkpoint) -> str | None:
    """Return "fl2va" or "ref2va", or None if nothing tells.

    A published time curve decides. Failing that, the file's name does, then its metadata, then its folder.
    """
    path = checkpoint.path
    labels = " ".join(value for value in checkpoint.metadata.values() if len(value) < _MAX_LABEL_LENGTH)
    return (
        match_published_curve(checkpoint.tensors, checkpoint.metadata)
        or _mentioned_in(path.name)
        or _mentioned_in(labels)
        or variant_of_folder(path if path.is_dir() else path.parent)
    )


def variant_of_folder(folder: Path) -> str | None:
    """Return the variant that a folder's name, or its place in a model folder, stands for."""
    folder = Path(os.path.normpath(folder.absolute()))
    if folder.name == "transformer_ref":
        return "ref2va"
    if folder.name != "transformer":
        return folder.name.lower() if folder.name.lower() in VARIANT_NAMES else None
    model = folder.parent
    if (model / "transformer_ref").is_dir():
        return "fl2va"
    return _stated_partition(model) or _mentioned_in(model.name)


def _stated_partition(model: Path) -> str | None:
    """Return the variant that MiniMax's ``model_index.json`` states, which survives renaming its folder."""
    try:
        return _mentioned_in(read_json(model / "model_index.json")["_minimax_h3"]["partition"])
    except (H3QError, KeyError, TypeError):
        return None


def _mentioned_in(text: str) -> str | None:
    found = [variant for variant, sign in _SIGNS.items() if re.search(sign, text, re.IGNORECASE)]
    return found[0] if len(found) == 1 else None
