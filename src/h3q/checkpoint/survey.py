"""Accounting for every tensor of a checkpoint from its header and markers. Loader and writer share this."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from h3q.checkpoint.container import parse_object
from h3q.checkpoint.source import Checkpoint
from h3q.checkpoint.stored import Stored
from h3q.errors import H3QError, listing
from h3q.formats.layout import FLOATS, MARKER, Format, Shape, Slot, parse_marker

MAX_MARKER_BYTES = 4096
ATTENTION_HINT = re.compile(r"blocks\.\d+\.attn\.comfy_attention\.config")


class Finding(NamedTuple):
    name: str
    problem: str

    def __str__(self) -> str:
        return f"{self.name}: {self.problem}"


@dataclass(frozen=True)
class Layer:
    """A linear layer whose tensors are all there and well formed."""

    name: str
    shape: Shape
    format: Format | None  # None for a float weight
    tensors: dict[str, Stored]  # by suffix, without the marker


@dataclass
class Survey:
    layers: dict[str, Layer] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)


def survey(checkpoint: Checkpoint) -> Survey:
    result, unclaimed = Survey(), dict(checkpoint.tensors)

    def claim(name: str, slot: Slot) -> Stored | None:
        tensor = unclaimed.pop(name, None)
        if tensor is None and not slot.optional:
            result.findings.append(Finding(name, "missing"))
        elif tensor is not None and (tensor.dtype not in slot.dtypes or tensor.shape not in slot.shapes):
            dtype = "float" if slot.dtypes == FLOATS else slot.dtypes[0]
            result.findings.append(Finding(name, f"is {tensor}, not {dtype} {list(slot.shapes[0])}"))
        return tensor

    for name, shape in checkpoint.architecture.other_tensors().items():
        claim(name, Slot(FLOATS, (shape,)))
    for name, shape in checkpoint.architecture.linears().items():
        faults = len(result.findings)
        try:
            fmt = _declared(unclaimed.pop(f"{name}.{MARKER}", None), unclaimed.get(f"{name}.weight"))
            slots = fmt.slots(*shape) if fmt else {"weight": Slot(FLOATS, (shape,))}
        except H3QError as error:
            result.findings.append(Finding(name, str(error)))
            unclaimed = {key: tensor for key, tensor in unclaimed.items() if not key.startswith(f"{name}.")}
            continue
        tensors = {suffix: tensor for suffix, slot in slots.items() if (tensor := claim(f"{name}.{suffix}", slot))}
        if bias := checkpoint.tensors.get(f"{name}.bias"):
            tensors["bias"] = bias
        if len(result.findings) == faults:
            result.layers[name] = Layer(name, shape, fmt, tensors)
    for name in unclaimed:
        if not ATTENTION_HINT.fullmatch(name):
            result.findings.append(Finding(name, "a stray tensor, which nothing would apply"))
    return result


def _declared(marker: Stored | None, weight: Stored | None) -> Format | None:
    if marker is None:
        if weight is not None and weight.dtype not in FLOATS:
            raise H3QError(f"its weight is {weight.dtype}, but no marker says how it was quantized")
        return None
    if marker.dtype != "U8" or len(marker.shape) != 1 or marker.nbytes > MAX_MARKER_BYTES:
        raise H3QError(f"its marker is {marker}, not up to {MAX_MARKER_BYTES} bytes of JSON")
    try:
        fields = parse_object(marker.read())
    except ValueError:
        raise H3QError("its marker is not valid JSON") from None
    return parse_marker(fields)


def sound_layers(checkpoint: Checkpoint) -> dict[str, Layer]:
    """Every linear layer, or an error that names the faulty tensors."""
    result = survey(checkpoint)
    if result.findings:
        faults = listing([str(finding) for finding in result.findings], separator="; ")
        raise H3QError(f"{checkpoint.path} is faulty. {faults}. Download it again, or quantize it again from BF16.")
    return result.layers
