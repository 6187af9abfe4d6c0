"""What h3q notes in the metadata of a file that it writes."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from h3q.checkpoint.io.container import parse_object
from h3q.errors import H3QError

KEY = "h3q"
VERSION = 1
QKV_ORDERS = ("native", "official")


@dataclass(frozen=True)
class Provenance:
    qkv_order: str | None = None
    kept: tuple[str, ...] = ()  # block linears left dense on purpose

    def as_metadata(self) -> dict[str, str]:
        return {KEY: json.dumps({"version": VERSION, "qkv_order": self.qkv_order, "kept": self.kept})}


def read_provenance(metadata: dict[str, str]) -> Provenance:
    """Raises an error whose message lacks the file's name and the remedy."""
    if KEY not in metadata:
        return Provenance()
    try:
        fields = parse_object(metadata[KEY])
    except ValueError:
        fields = {}
    if type(version := fields.get("version")) is int and version > VERSION:
        raise H3QError(f"it was written by a newer h3q, in version {version} of the format, so h3q needs upgrading")
    kept = fields.get("kept")
    if fields.get("qkv_order") not in QKV_ORDERS or not isinstance(kept, list) or {type(n) for n in kept} - {str}:
        raise H3QError(f"its {KEY} metadata is damaged")
    return Provenance(fields["qkv_order"], tuple(kept))


def matching(layers: Iterable[str], patterns: str | Sequence[str]) -> set[str]:
    """The layers that ``--keep`` names.

    A pattern is a glob over whole dot-separated parts, so ``blocks.1`` is not ``blocks.10``; or a regular expression,
    if it has a character that only those use.
    """
    layers, found = list(layers), set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if set(pattern) & set(r"\^$(|+"):
            try:
                names = {name for name in layers if re.search(pattern, name) or re.search(pattern, f"{name}.weight")}
            except re.error as error:
                raise H3QError(f"--keep {pattern} is not a regular expression ({error}). Correct it.") from None
        else:
            names = {name for name in layers if fnmatchcase(f".{name}.weight.", f"*.{pattern.strip('.')}.*")}
        if not names:
            raise H3QError(f"--keep {pattern} matches no block linear. Give a pattern such as blocks.0 or *.fc2.")
        found |= names
    return found
