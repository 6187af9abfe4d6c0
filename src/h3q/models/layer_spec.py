"""Grouping a checkpoint's tensors into a ``LayerSpec`` that loads as ``Linear`` modules and parameters."""

from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from h3q.checkpoint.inventory import Layer
from h3q.checkpoint.io.stored import Stored, dtype_name
from h3q.formats.layout import Format
from h3q.models.linear import Linear, frozen
from h3q.quantization.convert import encode_weight, written_tensors
from h3q.runtime.offload import Built, LayerSpec
from h3q.runtime.transfer import Tensors


def make_layer_spec(
    path: Path,
    layers: Mapping[str, Layer],
    others: Mapping[str, Stored],
    dtype: Callable[[str], torch.dtype],
    build: Callable[[dict[str, Linear], dict[str, Tensor]], Built],
    formats: Mapping[str, Format] | None = None,
) -> LayerSpec[Built]:
    """``dtype`` is asked about each float tensor's key. ``formats`` quantizes float layers, by name."""
    stored, casts = dict(others), {key: dtype(key) for key in others}
    ready: dict[str, Stored] = {}
    encoded = {key: formats[layer.name] for key, layer in layers.items() if formats and layer.name in formats}
    for key, layer in layers.items():
        for suffix, tensor in layer.tensors.items():
            stored[f"{key}.{suffix}"] = tensor.portable()
            if suffix == "bias" or (suffix == "weight" and not layer.format and key not in encoded):
                casts[f"{key}.{suffix}"] = dtype(key)
        if key in encoded:
            ready |= {f"{key}.{name}": t.portable() for name, t in written_tensors(layer, encoded[key]).items()}
    ready = stored | ready | {name: Stored(dtype_name(cast), stored[name].shape) for name, cast in casts.items()}

    def convert(tensors: Tensors) -> Tensors:
        tensors = tensors | {name: tensors[name].to(cast) for name, cast in casts.items()}
        for key, fmt in encoded.items():
            codes = encode_weight(path, layers[key].name, tensors[f"{key}.weight"], fmt)
            tensors |= {f"{key}.{suffix}": tensor for suffix, tensor in codes.items()}
        return tensors

    def assemble(tensors: Tensors) -> Built:
        linears = {}
        for key, layer in layers.items():
            own = {name.rpartition(".")[2]: t for name, t in tensors.items() if name.rpartition(".")[0] == key}
            linears[key] = Linear(own, encoded.get(key, layer.format), layer.shape)
        return build(linears, {key: frozen(tensors[key]) for key in others})

    return LayerSpec(stored, ready, convert, assemble)
