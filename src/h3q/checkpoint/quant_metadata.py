"""Which layers a file says are quantized: by marker tensors, in its header, or in one of the older forms."""

import json
import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from h3q.checkpoint.io.json_file import parse_object
from h3q.checkpoint.io.stored import Stored
from h3q.checkpoint.kinds import PREFIXES
from h3q.errors import H3QError
from h3q.formats.layout import COMFY_NAMES, FINE_SCALES, FP8_FORMATS, MARKER, Format, parse_marker

HEADER_KEY = "_quantization_metadata"
GGUF_KEY_PREFIX = "comfy.gguf.quant."  # then a weight's name
MAX_MARKER_BYTES = 4096

_LEGACY_FLAG = "scaled_fp8"
_LEGACY_NAMES = {"scale_weight": "weight_scale", "scale_input": "input_scale"}
_INT8_FAST_FLAG = "int8_quantized"  # in the metadata
_FP8_SCALE_NAMES = ("weight_scale", "weight_scale_inv", "scale_weight")
_FP8_CODE_OF_16 = {"F8_E4M3": 0x58, "F8_E5M2": 0x4C}
_UNIT_SCALE = Stored.computed("F32", (), lambda: struct.pack("<f", 1.0))

Rename = Callable[[str], list[str]]


@dataclass
class QuantMetadata:
    """A file's tensors, and how it declares each quantized layer."""

    tensors: dict[str, Stored]  # without markers, and with legacy scales under today's names
    markers: dict[str, Any] = field(default_factory=dict)  # by layer: a marker tensor, or its fields
    problems: dict[str, str] = field(default_factory=dict)

    def format_of(self, layer: str) -> Format | None:
        """Return a layer's format, or None for a float one. An error's message lacks the layer's name."""
        if layer in self.markers:
            return parse_marker(self.fields_of(layer))
        weight = self.tensors.get(f"{layer}.weight")
        return Format(weight.dtype) if weight and weight.packing else None

    def fields_of(self, layer: str) -> Any:
        """Return what a layer's marker says. An error's message lacks the layer's name."""
        marker = self.markers[layer]
        if not isinstance(marker, Stored):
            return marker
        if marker.dtype != "U8" or len(marker.shape) != 1 or marker.nbytes > MAX_MARKER_BYTES:
            raise H3QError(f"its marker is {marker}, not up to {MAX_MARKER_BYTES} bytes of JSON")
        data = marker.read()
        try:
            return parse_object(data)
        except ValueError:
            cause = "is not valid JSON" if any(data) else "is all zeros, as in an unfinished download"
            raise H3QError(f"its marker {cause}") from None

    def with_marker_tensors(self) -> dict[str, Stored]:
        """Return the tensors with a marker tensor for every declared layer, whichever way it was declared."""
        tensors = dict(self.tensors)
        for layer, marker in self.markers.items():
            if not isinstance(marker, Stored):
                marker = marker_tensor(json.dumps(marker).encode())
            tensors[f"{layer}.{MARKER}"] = marker
        return tensors


def marker_tensor(text: bytes) -> Stored:
    """Return a marker's JSON as a tensor."""
    return Stored.computed("U8", (len(text),), lambda: text)


def read_quant_metadata(
    tensors: dict[str, Stored], metadata: dict[str, str], rename: Rename | None = None
) -> QuantMetadata:
    """Separate a file's declarations from its tensors.

    ``rename`` gives the names in ``tensors`` of a layer that the metadata declares. By default it drops a transformer's
    prefix.
    """
    rename = rename or _without_prefix
    declared = QuantMetadata({})
    for name, tensor in tensors.items():
        if name.endswith(f".{MARKER}"):
            declared.markers[name.removesuffix(f".{MARKER}")] = tensor
        else:
            declared.tensors[name] = tensor
    if HEADER_KEY in metadata:
        _declare_from_header(declared, metadata[HEADER_KEY], rename)
    elif _LEGACY_FLAG in declared.tensors:
        _declare_legacy_fp8(declared)
    _declare_from_gguf_fields(declared, metadata, rename)
    if metadata.get(_INT8_FAST_FLAG, "").lower() == "true" and not declared.markers:
        _declare_unrotated_int8(declared)
    return declared


def declare_unmarked_fp8(declared: QuantMetadata, layers: Iterable[str]) -> None:
    """Declare the FP8 weights that have no marker: plain casts, and the scaled forms that SGLang reads.

    A weight that has only lost its marker or its scale is left undeclared, for the inventory to refuse.
    """
    uses_markers = bool(declared.markers)
    for layer in layers:
        weight = declared.tensors.get(f"{layer}.weight")
        if weight is None or weight.dtype not in FP8_FORMATS or layer in declared.markers:
            continue
        fields: dict[str, Any] = {"format": COMFY_NAMES[FP8_FORMATS[weight.dtype]], "full_precision_matrix_mult": True}
        scale_names = [f"{layer}.{suffix}" for suffix in _FP8_SCALE_NAMES if f"{layer}.{suffix}" in declared.tensors]
        if not scale_names and not _looks_scaled(weight):
            scale = _UNIT_SCALE
        elif len(scale_names) == 1 and not uses_markers:
            scale = declared.tensors.pop(scale_names[0])
            fields[FINE_SCALES] = True
            if scale.dtype in ("U8", "F8_E8M0"):  # nothing says whether its scales are swizzled
                fields["format"] = "unmarked MXFP8"
            if scale.shape == weight.shape[:1]:
                scale = replace(scale, shape=(scale.count, 1))
        else:
            continue
        declared.tensors[f"{layer}.weight_scale"] = scale
        declared.markers[layer] = fields


def _looks_scaled(weight: Stored) -> bool:
    """Return whether FP8 codes were stretched over their type's range, which no plain weight reaches."""
    sample = next(iter(weight.pieces(4096)), weight).read()
    large = sum((code & 0x7F) >= _FP8_CODE_OF_16[weight.dtype] for code in sample)
    return large > len(sample) // 100


def _without_prefix(layer: str) -> list[str]:
    prefix = next((prefix for prefix in PREFIXES if prefix and layer.startswith(prefix)), "")
    return [layer.removeprefix(prefix)]


def _declare_from_header(declared: QuantMetadata, text: str, rename: Rename) -> None:
    try:
        layers = parse_object(text).get("layers")
    except ValueError:
        layers = None
    if not isinstance(layers, dict):
        declared.problems[HEADER_KEY] = "is not a JSON object with a table of layers"
        return
    for layer, fields in layers.items():
        for name in rename(layer):
            declared.markers[name] = fields  # the header overrides a marker tensor


def _declare_legacy_fp8(declared: QuantMetadata) -> None:
    tensors = declared.tensors
    full_precision = tensors.pop(_LEGACY_FLAG).count == 2
    for name in list(tensors):
        layer, _, suffix = name.rpartition(".")
        if suffix in _LEGACY_NAMES and f"{layer}.{_LEGACY_NAMES[suffix]}" not in tensors:
            tensors[f"{layer}.{_LEGACY_NAMES[suffix]}"] = tensors.pop(name)
        if suffix == "scale_weight":
            weight = tensors.get(f"{layer}.weight")
            format_name = FP8_FORMATS.get(weight.dtype if weight else "", "fp8")
            declared.markers[layer] = {"format": COMFY_NAMES[format_name], "full_precision_matrix_mult": full_precision}


def _declare_from_gguf_fields(declared: QuantMetadata, metadata: dict[str, str], rename: Rename) -> None:
    """Declare the layers of a Q8_CR file, which is ComfyUI's INT8 in a GGUF container."""
    for key, text in metadata.items():
        if not key.startswith(GGUF_KEY_PREFIX):
            continue
        try:
            fields = parse_object(text)
        except ValueError:
            declared.problems[key] = "is not a JSON object"
            continue
        if not fields.get("weight_rotated"):  # early converters stated a rotation that they didn't apply
            fields["convrot"] = False
        for layer in rename(key.removeprefix(GGUF_KEY_PREFIX).removesuffix(".weight")):
            declared.markers[layer] = fields
            scale = declared.tensors.get(f"{layer}.weight_scale")
            if scale and scale.shape == (1, scale.count):
                declared.tensors[f"{layer}.weight_scale"] = replace(scale, shape=(scale.count, 1))


def _declare_unrotated_int8(declared: QuantMetadata) -> None:
    """Declare the layers of an early INT8-Fast file, from before it had rotations or markers."""
    for name, tensor in declared.tensors.items():
        if name.endswith(".weight") and tensor.dtype == "I8":
            declared.markers[name.removesuffix(".weight")] = {"format": COMFY_NAMES["int8"]}
