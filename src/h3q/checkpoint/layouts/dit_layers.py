"""Rearranging a transformer's layers, in any format, into the native form. No weight is read until it is used.

These functions change a table of tensors under native names, in which every quantized layer has a marker tensor. Their
errors lack the file's name and the remedy. Only those on quantized layers need PyTorch.
"""

import re
from dataclasses import replace
from typing import TYPE_CHECKING

from h3q.checkpoint.inventory import inventory_of_tensors
from h3q.checkpoint.io.stored import Stored, bytes_of
from h3q.checkpoint.layer import Layer
from h3q.checkpoint.layouts.dit import take_rows
from h3q.checkpoint.quant_metadata import marker_tensor, read_quant_metadata
from h3q.errors import H3QError
from h3q.formats.layout import FLOATS, MARKER, Shape

if TYPE_CHECKING:
    from torch import Tensor

CURVE_TABLE_ROWS = 1025  # as in the published pruned files
_SEPARATE_Q = re.compile(r"(.+\.attn)\.(to_q|q_proj)\.weight")
_TIME_EMBEDDER = ("time_embedder.proj_in", "time_embedder.proj_out")

Tensors = dict[str, Stored]


def find_layer(tensors: Tensors, name: str, shape: Shape) -> Layer | None:
    """Return a layer of this shape, or None if its tensors are faulty, which the inventory will report."""
    own = {key: tensor for key, tensor in tensors.items() if key.startswith(f"{name}.")}
    bias = {f"{name}.bias": shape[:1]} if f"{name}.bias" in own else {}
    return inventory_of_tensors(read_quant_metadata(own, {}), {name: shape}, bias).layers.get(name)


def reorder_rows(tensors: Tensors, name: str, shape: Shape, ranges: list[range]) -> None:
    """Reorder a layer's outputs. Its bias and scales move with their rows."""
    layer = find_layer(tensors, name, shape)
    if layer is None:
        return
    if layer.format:
        from h3q.checkpoint.layouts.component_rows import select_rows

        reordered = select_rows(layer, ranges)
    else:
        reordered = replace(layer, tensors={key: take_rows(tensor, ranges) for key, tensor in layer.tensors.items()})
    tensors.update({f"{name}.{suffix}": tensor for suffix, tensor in reordered.tensors.items()})
    if reordered.format is None:
        tensors.pop(f"{name}.{MARKER}", None)


def fuse_qkv(tensors: Tensors, hidden_size: int) -> bool:
    """Stack separate Q, K and V projections into ``qkv_proj``. Return whether there were any."""
    matches = [match for match in map(_SEPARATE_Q.fullmatch, tensors) if match]
    for match in matches:
        attention, q_name = match.groups()
        if f"{attention}.qkv_proj.weight" in tensors:
            raise H3QError(f"{attention} has both fused and separate Q, K and V")
        shape = (*tensors[match[0]].shape[:1], hidden_size)
        layers = [_take_layer(tensors, f"{attention}.{q_name.replace('q', part)}", shape) for part in "qkv"]
        _put_layer(tensors, replace(_stack(layers), name=f"{attention}.qkv_proj"))
    return bool(matches)


def dequantize(tensors: Tensors, name: str, shape: Shape) -> None:
    """Replace a layer that has a marker by the float one that it stands for."""
    if f"{name}.{MARKER}" in tensors and find_layer(tensors, name, shape):
        from h3q.checkpoint.layouts.component_rows import dequantized

        _put_layer(tensors, dequantized(_take_layer(tensors, name, shape)))


def tabulate_low_rank_adaln(tensors: Tensors) -> bool:
    """Replace a time embedder that feeds AdaLN through a narrow basis by a curve table. Return whether it did.

    FastVideo's folders apply ``adaln_basis`` after the SiLU. DynTime files subtract a mean first, and store the basis
    transposed. Either way AdaLN sees a narrow, smooth function of the timestep, which is what a pruned model tabulates.
    """
    transposed = "adaln_curve_basis" in tensors
    basis_name = "adaln_curve_basis" if transposed else "adaln_basis.weight"
    if basis_name not in tensors or "adaln_t_table" in tensors:
        return False
    basis = tensors.pop(basis_name)
    mean = tensors.pop("adaln_curve_mean", None) if transposed else None
    embedder = _take_time_embedder(tensors)
    (width,) = embedder["time_embedder.proj_out.bias"].shape
    basis_shape = basis.shape[::-1] if transposed else basis.shape
    if basis.dtype not in FLOATS or basis_shape[1:] != (width,):
        raise H3QError(f"{basis_name} is {basis}, which doesn't fit a time embedding of {width}")
    if transposed and (mean is None or mean.dtype not in FLOATS or mean.shape != (width,)):
        raise H3QError("adaln_curve_mean is missing, or doesn't fit the time embedding")

    def coordinates() -> "Tensor":
        import torch

        from h3q.checkpoint.time_curve import curve

        points = curve(embedder, torch.linspace(0, 1, CURVE_TABLE_ROWS, device="cpu"))
        if mean is None:
            return points @ basis.load().double().T
        return (points - mean.load().double()) @ basis.load().double()

    shape = (CURVE_TABLE_ROWS, basis_shape[0])
    tensors["adaln_t_table"] = Stored.computed("F32", shape, lambda: bytes(bytes_of(coordinates().float())))
    return True


def _take_time_embedder(tensors: Tensors) -> Tensors:
    embedder = {}
    inputs = None
    for name in _TIME_EMBEDDER:
        weight = tensors.pop(f"{name}.weight", None)
        bias = tensors.pop(f"{name}.bias", None)
        if weight is None or bias is None:
            raise H3QError(f"{name} is missing")
        is_float = weight.dtype in FLOATS and bias.dtype in FLOATS
        is_linear = len(weight.shape) == 2 and weight.count > 0 and bias.shape == weight.shape[:1]
        if not (is_float and is_linear) or weight.shape[1] != (inputs or weight.shape[1] // 2 * 2):
            raise H3QError(f"{name} has the weight {weight} and the bias {bias}, which don't fit")
        inputs = weight.shape[0]
        embedder[f"{name}.weight"] = weight
        embedder[f"{name}.bias"] = bias
    return embedder


def _take_layer(tensors: Tensors, name: str, shape: Shape) -> Layer:
    """Remove a layer's tensors from the table, and return the layer."""
    if f"{name}.weight" not in tensors:
        raise H3QError(f"{name}.weight is missing")
    layer = find_layer(tensors, name, shape) if len(shape) == 2 else None
    if layer is None:
        raise H3QError(f"{name} is {tensors[f'{name}.weight']}, which doesn't fit the model, its marker or its scales")
    for suffix in (*layer.tensors, MARKER):
        tensors.pop(f"{name}.{suffix}", None)
    return layer


def _put_layer(tensors: Tensors, layer: Layer) -> None:
    tensors.update({f"{layer.name}.{suffix}": tensor for suffix, tensor in layer.tensors.items()})
    if layer.format and not layer.format.is_gguf:
        # Projections that had one scale each now have one for each row.
        fmt = replace(layer.format, fine_scales=layer.format.name in ("fp8", "fp8_e5m2", "nvfp4"))
        tensors[f"{layer.name}.{MARKER}"] = marker_tensor(fmt.marker())


def _stack(layers: list[Layer]) -> Layer:
    if any("bias" in layer.tensors for layer in layers):
        raise H3QError(f"{layers[0].name} or a neighbour has a bias, which H3's attention doesn't")
    weights = [layer.tensors["weight"] for layer in layers]
    if any(layer.format for layer in layers) or len({weight.dtype for weight in weights}) > 1:
        from h3q.checkpoint.layouts.component_rows import stack_layers

        return stack_layers(layers)
    weight = Stored.stacked(weights)
    return replace(layers[0], shape=weight.shape, tensors={"weight": weight})
