"""Grouping a checkpoint's tensors into a ``LayerSpec`` that loads as ``Linear`` modules and parameters."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from h3q.checkpoint.inventory import Layer
from h3q.checkpoint.io.stored import Stored, dtype_name
from h3q.formats.layout import Format
from h3q.models.linear import Linear, frozen
from h3q.quantization.encode import encode_weight, written_tensors
from h3q.runtime.offload import Built, LayerSpec
from h3q.runtime.transfer import Tensors

Value = TypeVar("Value")

_SOURCE = "source:"  # marks the tensors that a recoding reads, which the loaded layer doesn't keep


class Recoding(NamedTuple):
    """How a layer's weight is remade on the device as it loads."""

    format: Format | None  # of the result; None for a float weight
    run: Callable[[Tensors], Tensors]  # from the stored weight's tensors to the new one's, by suffix


def make_layer_spec(
    path: Path,
    layers: Mapping[str, Layer],
    others: Mapping[str, Stored],
    dtype: Callable[[str], torch.dtype],
    build: Callable[[dict[str, Linear], dict[str, Tensor]], Built],
    formats: Mapping[str, Format] | None = None,
    recodings: Mapping[str, Recoding] | None = None,
) -> LayerSpec[Built]:
    """Return the spec of some linear layers and other tensors, which ``build`` receives under the same keys.

    Args:
        dtype: gives the dtype for a key's float tensors.
        formats: by layer name, the formats that float layers are quantized to as they load.
        recodings: by layer name, any other way of remaking a weight. It takes the place of an entry in ``formats``.
    """
    recoded: dict[str, Recoding] = {}
    for key, layer in layers.items():
        if recodings and layer.name in recodings:
            recoded[key] = recodings[layer.name]
        elif formats and layer.name in formats:
            recoded[key] = _quantizing(path, layer.name, formats[layer.name])

    stored = dict(others)
    ready = dict(others)
    casts = {key: dtype(key) for key in others}
    for key, layer in layers.items():
        recoding = recoded.get(key)
        kept = {suffix: tensor.portable() for suffix, tensor in layer.tensors.items()}
        made = {}
        if recoding:
            sources = {suffix: kept.pop(suffix) for suffix in list(kept) if _describes_weight(suffix)}
            stored |= _prefixed(f"{_SOURCE}{key}", sources)
            made = _recoded_tensors(layer, recoding.format)
        stored |= _prefixed(key, kept)
        ready |= _prefixed(key, made | kept)
        if "bias" in kept:
            casts[f"{key}.bias"] = dtype(key)
        if _final_format(layer, recoding) is None:
            casts[f"{key}.weight"] = dtype(key)
    ready |= {name: Stored(dtype_name(cast), ready[name].shape) for name, cast in casts.items()}

    def convert(tensors: Tensors) -> Tensors:
        result = {name: tensor for name, tensor in tensors.items() if not name.startswith(_SOURCE)}
        for key, recoding in recoded.items():
            result |= _prefixed(key, recoding.run(under(f"{_SOURCE}{key}", tensors)))
        return result | {name: result[name].to(cast) for name, cast in casts.items()}

    def assemble(tensors: Tensors) -> Built:
        linears = {
            key: Linear(under(key, tensors), _final_format(layer, recoded.get(key)), layer.shape)
            for key, layer in layers.items()
        }
        return build(linears, {key: frozen(tensors[key]) for key in others})

    return LayerSpec(stored, ready, convert, assemble)


def under(key: str, tensors: Mapping[str, Value]) -> dict[str, Value]:
    """Return the entries named ``key.suffix``, by suffix."""
    split = ((name.rpartition("."), tensor) for name, tensor in tensors.items())
    return {suffix: tensor for (parent, _, suffix), tensor in split if parent == key}


def _prefixed(key: str, tensors: Mapping[str, Value]) -> dict[str, Value]:
    return {f"{key}.{suffix}": tensor for suffix, tensor in tensors.items()}


def _quantizing(path: Path, layer: str, fmt: Format) -> Recoding:
    return Recoding(fmt, lambda tensors: encode_weight(path, layer, tensors["weight"], fmt))


def _describes_weight(suffix: str) -> bool:
    return suffix != "bias" and not suffix.startswith("lora_")


def _final_format(layer: Layer, recoding: Recoding | None) -> Format | None:
    return recoding.format if recoding else layer.format


def _recoded_tensors(layer: Layer, fmt: Format | None) -> dict[str, Stored]:
    """Return the dtypes and shapes of a remade weight. A float one's dtype is settled by the casts."""
    if fmt is None:
        return {"weight": Stored("F32", layer.shape)}
    return {suffix: tensor.portable() for suffix, tensor in written_tensors(layer, fmt).items()}
