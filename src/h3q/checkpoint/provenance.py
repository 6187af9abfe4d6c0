"""What h3q records in the metadata of a file that it writes."""

import json
from dataclasses import dataclass
from typing import Any

from h3q.checkpoint.io.container import parse_object
from h3q.errors import H3QError

KEY = "h3q"
VERSION = 2
QKV_ORDERS = ("native", "official")


@dataclass(frozen=True)
class Provenance:
    """How a file was made. The defaults stand for a file that h3q didn't write."""

    qkv_order: str | None = None  # None if the source's order was only assumed
    kept: tuple[str, ...] = ()  # block linears left dense on purpose
    pruned_by_h3q: bool | None = None  # whether h3q made the AdaLN table; None if version 1 left it unsaid
    loras: tuple[str, ...] = ()  # the file names of merged LoRAs
    merged: tuple[str, ...] = ()  # the tensors that those LoRAs changed or added
    version: int = 0  # of the record that was read; 0 if there was none

    @property
    def written_by_h3q(self) -> bool:
        """Whether the file has a record at all."""
        return self.version > 0

    def as_metadata(self) -> dict[str, str]:
        """Return the metadata entry that holds this record."""
        fields = {
            "version": VERSION,
            "qkv_order": self.qkv_order,
            "kept": self.kept,
            "pruned_by_h3q": self.pruned_by_h3q,
            "loras": self.loras,
            "merged": self.merged,
        }
        return {KEY: json.dumps(fields)}


def read_provenance(metadata: dict[str, str]) -> Provenance:
    """Return a file's record. An error's message lacks the file's name and the remedy."""
    if KEY not in metadata:
        return Provenance(pruned_by_h3q=False)
    try:
        fields = parse_object(metadata[KEY])
    except ValueError:
        fields = {}
    version = fields.get("version")
    if type(version) is not int or version < 1:
        version = 1
    if version > VERSION:
        raise H3QError(f"it was written by a newer h3q, in version {version} of the format, so h3q needs upgrading")

    qkv_order = fields.get("qkv_order")
    pruned_by_h3q = fields.get("pruned_by_h3q")
    kept = fields.get("kept")
    loras = fields.get("loras", [])
    merged = fields.get("merged", [])
    well_formed = (
        qkv_order in (None, *QKV_ORDERS)
        and (pruned_by_h3q is None or isinstance(pruned_by_h3q, bool))
        and all(map(_is_list_of_text, (kept, loras, merged)))
    )
    if not well_formed:
        raise H3QError(f"its {KEY} metadata is damaged")
    return Provenance(qkv_order, tuple(kept or ()), pruned_by_h3q, tuple(loras), tuple(merged), version)


def _is_list_of_text(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)
