"""The steps that opening a text encoder and opening a VAE share: finding its tensors, and accounting for each."""

import math
import re
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from h3q.arithmetic import ceil_div
from h3q.checkpoint import kinds
from h3q.checkpoint.inventory import TensorInventory, inventory_of_tensors
from h3q.checkpoint.io.container import Container
from h3q.checkpoint.io.stored import Stored
from h3q.checkpoint.layouts.derived import FP8_DTYPES, as_float
from h3q.checkpoint.quant_metadata import QuantMetadata, read_quant_metadata
from h3q.errors import H3QError
from h3q.formats.fp8 import BLOCK_SIDE
from h3q.formats.layout import COMFY_NAMES, FLOATS, Shape

REMEDIES = {
    kinds.TEXT: "Use Qwen3-VL-32B, such as qwen3vl_32b_minimax_h3_nvfp4_awq.safetensors.",
    kinds.VIDEO: "Use a file such as minimax_h3_video_vae_fp16.safetensors.",
    kinds.AUDIO: "Use a file such as minimax_h3_audio_vae_fp32.safetensors.",
}
_UNIT_SCALE = Stored.computed("F32", (), lambda: struct.pack("<f", 1.0))


@dataclass
class ExpectedShapes:
    """The shapes of a model's tensors."""

    linears: dict[str, Shape]  # of the weights that may stay quantized, by layer
    others: dict[str, Shape]

    @staticmethod
    def of(model: nn.Module) -> "ExpectedShapes":
        """Read the shapes off a model, which needs no weights for it."""
        others = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
        linears = {}
        for name, module in model.named_modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                linears[name] = others.pop(f"{name}.weight")
        return ExpectedShapes(linears, others)

    def by_tensor(self) -> dict[str, Shape]:
        """Return every tensor's shape, by the tensor's own name."""
        return {f"{layer}.weight": shape for layer, shape in self.linears.items()} | self.others


@dataclass(frozen=True)
class ComponentFile:
    """One component in a file that may hold others too."""

    container: Container
    kind: str
    prefixes: Mapping[str, str]  # of every component in the file

    @staticmethod
    def find(path: Path, container: Container, kind: str) -> "ComponentFile":
        """Find a component in a file, or refuse the file by the name of what it does hold."""
        if re.search(r"-\d+-of-\d+\.(safetensors|gguf)$", path.name) and not re.search(r"-of-0*1\.", path.name):
            raise H3QError(f"{path} is one shard of several. Give the folder with their index, or a single file.")
        prefixes = kinds.component_prefixes(container.tensors)
        if kind in prefixes:
            return ComponentFile(container, kind, prefixes)
        found = kinds.identify(container.tensors)
        remedy = REMEDIES[kind]
        if (found, kind) == (kinds.VISION_TOWER, kinds.TEXT):
            remedy = "Give it as --llm-vision, and the language model as --llm."
        raise H3QError(f"{path} holds {f'the {found}' if found else 'something else'}, not H3's {kind}. {remedy}")

    def own_name(self, name: str) -> str | None:
        """Return a name without the component's prefix, or None if it belongs to something else in the file."""
        prefix = self.prefixes[self.kind]
        owner = kinds.owner_of(name, self.prefixes)
        if owner is not None and self.prefixes[owner] != prefix:
            return None
        if name.rpartition(".")[2] == "logit_scale":  # ComfyUI saves one beside any text encoder, and never uses it
            return None
        return name.removeprefix(prefix)

    def tensors(self, rename: Callable[[str], str] = lambda name: name) -> dict[str, Stored]:
        """Return the component's tensors without their prefix, and renamed."""
        tensors: dict[str, Stored] = {}
        for stored_name, tensor in self.container.tensors.items():
            name = self.own_name(stored_name)
            if name is None:
                continue
            name = rename(name)
            if name in tensors:  # left for the inventory to refuse
                name = f"{stored_name} (a second copy of {name})"
            tensors[name] = tensor
        return tensors

    def declarations(self, tensors: dict[str, Stored], rename: Callable[[str], str | None]) -> QuantMetadata:
        """Read how ``tensors`` are quantized. ``rename`` gives a stored tensor's name there, or None if it has none."""

        def rename_layer(layer: str) -> list[str]:
            name = self.own_name(f"{layer}.weight")
            name = name and rename(name)
            return [name.removesuffix(".weight")] if name else []

        return read_quant_metadata(tensors, self.container.metadata, rename_layer)


def take_component_inventory(declared: QuantMetadata, expected: ExpectedShapes) -> TensorInventory:
    """Account for every tensor. This first brings the tensors in ``declared`` into the forms that the model takes."""
    tensors = declared.tensors
    for name, shape in expected.by_tensor().items():
        if name in tensors and _is_folded(tensors[name].shape, shape):
            tensors[name] = replace(tensors[name], shape=shape)
    for name in expected.others.keys() & tensors.keys():
        tensors[name] = as_float(tensors[name])

    scales = _declare_plain_fp8(declared, expected.linears)
    inventory = inventory_of_tensors(declared, expected.linears, expected.others)
    for name, scale in scales.items():
        tensors[f"{name}.weight_scale"] = scale
        if name in inventory.layers:
            inventory.layers[name].tensors["weight_scale"] = scale
    return inventory


def _is_folded(stored: Shape, wanted: Shape) -> bool:
    """Return whether a shape is another with its leading axes merged, as GGUF writers do to fit four axes."""
    if not 0 < len(stored) < len(wanted):
        return False
    merged = len(wanted) - len(stored) + 1
    return stored == (math.prod(wanted[:merged]), *wanted[merged:])


def _declare_plain_fp8(declared: QuantMetadata, linears: Mapping[str, Shape]) -> dict[str, Stored]:
    """Declare the FP8 weights that have no ComfyUI marker, and return the scales of those that have one, by layer.

    Such a weight is either a plain cast, or in transformers' form, with a scale for the weight, each row or each block.
    A marker only allows one scale, so the inventory is shown a scale of 1 in their place.
    """
    uses_markers = bool(declared.markers)
    scales = {}
    for layer, shape in linears.items():
        weight = declared.tensors.get(f"{layer}.weight")
        if weight is None or weight.dtype not in FP8_DTYPES or layer in declared.markers:
            continue
        names = [f"{layer}.{suffix}" for suffix in ("weight_scale", "weight_scale_inv", "scale_weight")]
        names = [name for name in names if name in declared.tensors]
        if names:
            # Among marked layers, this one has lost its marker, and ComfyUI would ignore its scale.
            if uses_markers or len(names) > 1 or not _is_fp8_scale(declared.tensors[names[0]], shape):
                continue
            scales[layer] = declared.tensors.pop(names[0])
        format_name = "fp8" if weight.dtype == "F8_E4M3" else "fp8_e5m2"
        declared.markers[layer] = {"format": COMFY_NAMES[format_name], "full_precision_matrix_mult": True}
        declared.tensors[f"{layer}.weight_scale"] = _UNIT_SCALE
    return scales


def _is_fp8_scale(scale: Stored, weight_shape: Shape) -> bool:
    rows, columns = weight_shape
    blocks = (ceil_div(rows, BLOCK_SIDE), ceil_div(columns, BLOCK_SIDE))
    return scale.dtype in FLOATS and scale.shape in ((), (1,), (1, 1), (rows, 1), blocks)
