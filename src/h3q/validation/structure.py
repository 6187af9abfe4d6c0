"""Checks beyond loading: that the right layers are quantized, in the right format, and that the metadata agrees."""

import re
from collections.abc import Iterator

from h3q.checkpoint.architecture import BLOCK_LINEAR
from h3q.checkpoint.inventory import Finding, TensorInventory
from h3q.checkpoint.source import Checkpoint
from h3q.errors import listing
from h3q.formats.layout import has_large_inputs

# Published files also quantize these, each set whole or not at all.
_OPTIONAL_SETS = (re.compile(r"blocks\.\d+\.adaln_proj\.linear"), re.compile(r"token_refiner\.blocks\..*"))


def expected_quantized(checkpoint: Checkpoint, inventory: TensorInventory, kept: set[str]) -> set[str]:
    linears = checkpoint.architecture.linears()
    expected = {name for name in linears if BLOCK_LINEAR.fullmatch(name)} - kept
    for pattern in _OPTIONAL_SETS:
        members = {name for name in linears if pattern.fullmatch(name)}
        if 2 * len(members & inventory.quantized.keys()) > len(members):
            expected |= members
    return expected


def check_layer_set(inventory: TensorInventory, expected: set[str] | None, format: str | None) -> Iterator[Finding]:
    """``expected`` is None where any layers may be quantized."""
    for name, layer in inventory.layers.items():
        if expected is not None and name in expected and not layer.format:
            yield Finding(name, "is dense, but should be quantized; pass --keep if that is meant")
        elif expected is not None and name not in expected and layer.format:
            yield Finding(name, f"is {layer.format.name}, but should be dense")
        elif format and layer.format and format != ("gguf" if layer.format.is_gguf else layer.format.name):
            yield Finding(name, f"is {layer.format.name}, not {format}")


def check_config(checkpoint: Checkpoint) -> Iterator[Finding]:
    """ComfyUI lays the config over what it detects, so a wrong entry builds the wrong model."""
    heads, stated = checkpoint.architecture.pdd_steps, checkpoint.config
    if heads > 1 and "pdd_steps" not in stated and checkpoint.layout == "native":
        yield Finding("config", f"has lost pdd_steps, which must be {heads} for ComfyUI to load these PDD heads")
    for name, value in ({"pdd_steps": 1} | checkpoint.architecture.detected()).items():
        if stated.get(name, value) != value:
            yield Finding("config", f"gives {name} as {str(stated[name])[:40]}, but the tensors say {value}")


def cautions(inventory: TensorInventory) -> Iterator[str]:
    """What runs well in h3q, but not everywhere."""
    clipped, flat = [], []
    for name, fmt in inventory.quantized.items():
        tensors = inventory.layers[name].tensors
        if fmt.name == "fp8" and has_large_inputs(name) and not fmt.full_precision and "input_scale" not in tensors:
            clipped.append(name)
        if fmt.name == "int8" and len(tensors["weight_scale"].shape) == 1 and tensors["weight_scale"].count > 1:
            flat.append(name)
    if clipped:
        yield f"with no input_scale, ComfyUI clips FP8 inputs at 448; H3 goes far past that in {listing(clipped, 2)}"
    if flat:
        yield f"ComfyUI can't merge a LoRA into INT8 layers whose scale is [N] rather than [N, 1]: {listing(flat, 2)}"
