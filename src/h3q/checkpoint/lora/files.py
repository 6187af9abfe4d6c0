"""Opening an adapter: its weights, dequantized if need be, and the settings that its trainer saved beside them."""

import re
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from h3q.checkpoint.inventory import Layer, inventory_of_tensors
from h3q.checkpoint.io.container import read_container, read_json
from h3q.checkpoint.io.stored import Stored
from h3q.checkpoint.lora.lazy import LatestOnly
from h3q.checkpoint.quant_metadata import QuantMetadata, read_quant_metadata
from h3q.errors import H3QError
from h3q.formats import codec
from h3q.formats.layout import Format

_GENERIC_NAME = re.compile(r"(adapter_model|adapter|pytorch_lora_weights)\.safetensors")
_PICKLES = ("*.bin", "*.pt", "*.pth", "*.ckpt")
_EIGHT_BITS = ("I8", "F8_E4M3", "F8_E5M2")


@dataclass
class AdapterFile:
    """An adapter's tensors under its own keys."""

    path: Path  # of the weights
    tensors: dict[str, Stored]
    metadata: dict[str, str]
    owns_folder: bool  # whether the folder is this adapter's alone, so that its name and side files describe it
    files: list[Path] = field(default_factory=list)  # every file read so far

    @property
    def name(self) -> str:
        """A name that tells this adapter from others, for messages."""
        if self.owns_folder:
            return f"{self.path.absolute().parent.name}/{self.path.name}"
        return self.path.name

    def side_file(self, name: str) -> dict[str, Any]:
        """Return the fields of a JSON file beside the weights, or none if it isn't there."""
        path = self.path.with_name(name)
        if not path.exists():
            return {}
        if path not in self.files:
            self.files.append(path)
        return read_json(path)


def open_adapter(path: Path) -> AdapterFile:
    """Open a safetensors or GGUF file, or a folder that holds one adapter, as PEFT and diffusers save it."""
    is_folder = path.is_dir()
    container = read_container(_weights_in(path) if is_folder else path)
    weights = container.files[0]
    owns_folder = is_folder or bool(_GENERIC_NAME.fullmatch(weights.name))
    tensors = _dequantized(weights, container.tensors, container.metadata)
    return AdapterFile(weights, tensors, container.metadata, owns_folder, list(container.files))


def _weights_in(folder: Path) -> Path:
    """Return the adapter's file, or the folder itself for the usual search and its errors."""
    candidates = sorted(folder.glob("*.safetensors"))
    generic = [path for path in candidates if _GENERIC_NAME.fullmatch(path.name)]
    if len(generic) == 1:
        return generic[0]
    pickles = [path for pattern in _PICKLES for path in sorted(folder.glob(pattern))]
    if pickles and not candidates:
        raise H3QError(f"{pickles[0]} is a pickle, which h3q never opens. Save the adapter as safetensors.")
    return folder


def _dequantized(path: Path, tensors: dict[str, Stored], metadata: dict[str, str]) -> dict[str, Stored]:
    """Replace each 8-bit or GGUF tensor, with its scales and marker, by one that reads as FP32."""
    declared = read_quant_metadata(dict(tensors), metadata, rename=lambda layer: [layer])
    result = dict(declared.tensors)
    cache = LatestOnly()
    for key, tensor in declared.tensors.items():
        stem = key.removesuffix(".weight")
        if tensor.packing:
            decode = partial(_decode_gguf, tensor)
        elif stem in declared.markers:
            layer = _declared_layer(path, declared, stem, tensor)
            for suffix in layer.tensors.keys() - {"weight"}:
                result.pop(f"{stem}.{suffix}")
            decode = partial(_decode_layer, layer)
        elif tensor.dtype in _EIGHT_BITS and tensor.shape:
            scale = result.pop(f"{key}_scale", None) or result.pop(f"{stem}.scale_weight", None)
            _check_scale(path, key, tensor, scale)
            decode = partial(_decode_scaled, tensor, scale)
        else:
            continue
        result[key] = cache.stored("F32", tensor.shape, decode)
    return result


def _declared_layer(path: Path, declared: QuantMetadata, stem: str, weight: Stored) -> Layer:
    """Check a factor that carries one of ComfyUI's quantization markers."""
    own_tensors = {key: tensor for key, tensor in declared.tensors.items() if key.startswith(f"{stem}.")}
    own_tensors.pop(f"{stem}.bias", None)
    cause = f"{stem} is {weight}, not a matrix"
    if len(weight.shape) == 2 and weight.count:
        own = QuantMetadata(own_tensors, {stem: declared.markers[stem]})
        inventory = inventory_of_tensors(own, {stem: weight.shape}, {})
        if not inventory.findings:
            return inventory.layers[stem]
        cause = str(inventory.findings[0])
    raise H3QError(f"{path} has a quantized factor that h3q can't decode ({cause}). Use its BF16, FP8 or INT8 version.")


def _check_scale(path: Path, key: str, codes: Stored, scale: Stored | None) -> None:
    if scale is None and codes.dtype == "I8":
        raise H3QError(f"{path} has {key} in INT8 with no scale beside it. Use the adapter's BF16 version.")
    if scale is not None and scale.count != 1 and scale.shape not in (codes.shape[:1], (codes.shape[0], 1)):
        raise H3QError(f"{path} scales {key}, {codes}, by {scale}, which is not by row. Use its BF16 version.")


def _decode_layer(layer: Layer) -> Tensor:
    assert layer.format is not None
    return codec.decode(layer.load("cpu"), layer.format, layer.shape)


def _decode_gguf(tensor: Stored) -> Tensor:
    as_matrix = (tensor.count // tensor.shape[-1], tensor.shape[-1])
    return codec.decode({"weight": tensor.portable().load()}, Format(tensor.dtype), as_matrix)


def _decode_scaled(codes: Stored, scale: Stored | None) -> Tensor:
    values = codes.load().float()
    if scale is None:
        return values
    return values * scale.load().float().view(-1, *[1] * (values.ndim - 1))
