"""Which layers a file says are quantized, by marker tensors, in its header, or in the legacy FP8 form."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from h3q.checkpoint.io.container import parse_object
from h3q.checkpoint.io.stored import Stored
from h3q.checkpoint.kinds import PREFIXES
from h3q.errors import H3QError
from h3q.formats.layout import COMFY_NAMES, MARKER, Format, parse_marker

HEADER_KEY = "_quantization_metadata"
MAX_MARKER_BYTES = 4096
_LEGACY_FLAG = "scaled_fp8"
_LEGACY_NAMES = {"scale_weight": "weight_scale", "scale_input": "input_scale"}


@dataclass
class QuantMetadata:
    tensors: dict[str, Stored]  # without markers, and with legacy scales under today's names
    markers: dict[str, Any] = field(default_factory=dict)  # by layer: a marker tensor, or its fields
    problems: dict[str, str] = field(default_factory=dict)
    form: str = "markers"  # or "header" or "legacy"

    def format_of(self, layer: str) -> Format | None:
        """Raises an error whose message lacks the layer's name."""
        if layer in self.markers:
            return parse_marker(self.fields_of(layer))
        weight = self.tensors.get(f"{layer}.weight")
        return Format(weight.dtype) if weight and weight.packing else None

    def fields_of(self, layer: str) -> Any:
        marker = self.markers[layer]
        if not isinstance(marker, Stored):
            return marker
        if marker.dtype != "U8" or len(marker.shape) != 1 or marker.nbytes > MAX_MARKER_BYTES:
            raise H3QError(f"its marker is {marker}, not up to {MAX_MARKER_BYTES} bytes of JSON")
        try:
            return parse_object(data := marker.read())
        except H3QError:
            raise
        except ValueError:
            cause = "is not valid JSON" if any(data) else "is all zeros, as in an unfinished download"
            raise H3QError(f"its marker {cause}") from None


def read_quant_metadata(
    tensors: dict[str, Stored], metadata: dict[str, str], rename: Callable[[str], list[str]] | None = None
) -> QuantMetadata:
    """``rename`` gives a declared layer's names in ``tensors``; by default it drops a transformer's prefix."""
    found = QuantMetadata({name: tensor for name, tensor in tensors.items() if not name.endswith(f".{MARKER}")})
    found.markers = {name.removesuffix(f".{MARKER}"): tensors[name] for name in tensors if name not in found.tensors}
    if HEADER_KEY in metadata:
        found.form = "header"
        try:
            for layer, fields in parse_object(metadata[HEADER_KEY])["layers"].items():
                prefix = next((prefix for prefix in PREFIXES if prefix and layer.startswith(prefix)), "")
                for name in rename(layer) if rename else [layer.removeprefix(prefix)]:
                    found.markers[name] = fields  # the header overrides a marker tensor
        except (ValueError, KeyError, AttributeError):
            found.problems[HEADER_KEY] = "is not a JSON object with a table of layers"
    elif flag := found.tensors.pop(_LEGACY_FLAG, None):
        found.form = "legacy"
        for name in list(found.tensors):
            layer, _, suffix = name.rpartition(".")
            if suffix in _LEGACY_NAMES and f"{layer}.{_LEGACY_NAMES[suffix]}" not in tensors:
                found.tensors[f"{layer}.{_LEGACY_NAMES[suffix]}"] = found.tensors.pop(name)
            if suffix == "scale_weight":
                found.markers[layer] = {"format": COMFY_NAMES["fp8"], "full_precision_matrix_mult": flag.count == 2}
    return found
