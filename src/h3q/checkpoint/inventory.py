"""Accounting for every tensor of a checkpoint from its header and markers. Loader, writer and validator share this."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from h3q.checkpoint.holes import guard_against_holes as guard_against_holes
from h3q.checkpoint.io.stored import Stored
from h3q.checkpoint.layer import Layer as Layer
from h3q.checkpoint.quant_metadata import QuantMetadata, read_quant_metadata
from h3q.checkpoint.source import Checkpoint
from h3q.errors import H3QError, listing
from h3q.formats.layout import FLOATS, MARKER, Format, Shape, Slot

ATTENTION_HINT = re.compile(r"blocks\.\d+\.attn\.comfy_attention\.config")


class Finding(NamedTuple):
    name: str
    problem: str

    def __str__(self) -> str:
        return f"{self.name}: {self.problem}"


@dataclass
class TensorInventory:
    declarations: QuantMetadata
    layers: dict[str, Layer] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)

    @property
    def quantized(self) -> dict[str, Format]:
        return {name: layer.format for name, layer in self.layers.items() if layer.format}

    def sound(self, path: Path) -> dict[str, Layer]:
        if self.findings:
            faults = listing([str(finding) for finding in self.findings], separator="; ")
            raise H3QError(f"{path} is faulty. {faults}. `h3q validate` says more; download or make it again.")
        return self.layers


def take_inventory(checkpoint: Checkpoint) -> TensorInventory:
    arch = checkpoint.architecture
    return inventory_of_tensors(
        read_quant_metadata(checkpoint.tensors, checkpoint.metadata), arch.linears(), arch.other_tensors()
    )


def inventory_of_tensors(
    declared: QuantMetadata, linears: Mapping[str, Shape], other_tensors: Mapping[str, Shape]
) -> TensorInventory:
    """Only ``linears`` may be quantized."""
    result = TensorInventory(declared, findings=[Finding(*problem) for problem in declared.problems.items()])
    unclaimed, others = dict(declared.tensors), dict(other_tensors)
    undeclarable = set()

    def claim(name: str, slot: Slot) -> Stored | None:
        tensor = unclaimed.pop(name, None)
        if tensor is None and not slot.optional:
            result.findings.append(Finding(name, "missing"))
        elif tensor is not None and (tensor.dtype not in slot.dtypes or tensor.shape not in slot.shapes):
            dtype = "float" if slot.dtypes == FLOATS else slot.dtypes[0]
            result.findings.append(Finding(name, f"is {tensor}, not {dtype} {list(slot.shapes[0])}"))
        return tensor

    for name, shape in linears.items():
        faults = len(result.findings)
        bias = claim(f"{name}.bias", Slot(FLOATS, (others.pop(f"{name}.bias"),))) if f"{name}.bias" in others else None
        try:
            fmt, weight = declared.format_of(name), unclaimed.get(f"{name}.weight")
            if fmt is None and weight is not None and weight.dtype not in FLOATS:
                raise H3QError(f"its weight is {weight.dtype}, but no marker says how it was quantized")
            slots = fmt.slots(*shape) if fmt else {"weight": Slot(FLOATS, (shape,))}
        except H3QError as error:
            result.findings.append(Finding(name, str(error)))
            undeclarable.add(name)
            continue
        tensors = {suffix: tensor for suffix, slot in slots.items() if (tensor := claim(f"{name}.{suffix}", slot))}
        if len(result.findings) == faults:
            result.layers[name] = Layer(name, shape, fmt, tensors | ({"bias": bias} if bias else {}))
    for name, shape in others.items():
        claim(name, Slot(FLOATS, (shape,)))

    for name in unclaimed:
        if name.rpartition(".")[0] not in undeclarable and not ATTENTION_HINT.fullmatch(name):
            kind = "an orphan scale" if "scale" in name.rpartition(".")[2] else "a stray tensor"
            result.findings.append(Finding(name, f"{kind}, which nothing would apply"))
    strays = (name for name in declared.markers if name not in linears)
    result.findings += [Finding(f"{name}.{MARKER}", "a stray marker, for no linear layer") for name in strays]
    return result


def validated_layers(checkpoint: Checkpoint) -> dict[str, Layer]:
    """Every linear layer, or an error that names the faulty tensors."""
    layers = take_inventory(checkpoint).sound(checkpoint.path)
    if checkpoint.allow_zeros:
        return layers
    # ``open_checkpoint`` has guarded the float weights, so that whatever is merged into them is covered too.
    quantized = {name: layer for name, layer in layers.items() if layer.format}
    return layers | guard_against_holes(quantized, checkpoint.path)
