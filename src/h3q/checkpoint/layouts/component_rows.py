"""Selecting and stacking the rows of a component's layers in any format, without reading them yet."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from h3q.arithmetic import round_up
from h3q.checkpoint.io.stored import Stored
from h3q.checkpoint.layer import Layer
from h3q.checkpoint.layouts.derived import as_float, concatenated, derived
from h3q.formats import codec
from h3q.formats.layout import FP8_SCALE_BLOCK
from h3q.formats.tables import TILE_ROWS, swizzle, unswizzle

_SWIZZLED_FORMATS = ("nvfp4", "mxfp8")
_BY_COLUMN = ("pre_quant_scale", "weight_codebook")  # whatever their lengths, these have no entry for each row
_SCALES = ("weight_scale", "weight_scale_2")  # these may be one number for the whole weight


def dequantized(layer: Layer) -> Layer:
    """Return the float layer that a quantized one stands for."""
    fmt = layer.format
    if fmt is None:
        return layer
    if fmt.is_gguf:
        weight = as_float(layer.tensors["weight"])
    else:
        weight = derived("F32", layer.shape, lambda: codec.decode(layer.load("cpu"), fmt, layer.shape))
    tensors = {"weight": weight}
    if "bias" in layer.tensors:
        tensors["bias"] = layer.tensors["bias"]
    return replace(layer, format=None, tensors=tensors)


def select_rows(layer: Layer, ranges: Sequence[range]) -> Layer:
    """Return the layer whose outputs are these ranges of another's, in the order given."""
    if _blocks_span_rows(layer):
        layer = dequantized(layer)
    tensors = {suffix: _select(layer, suffix, ranges) for suffix in layer.tensors}
    return replace(layer, shape=(sum(map(len, ranges)), layer.shape[1]), tensors=tensors)


def swap_halves(layer: Layer) -> Layer:
    """Return a layer with the second half of its outputs first."""
    rows = layer.shape[0]
    return select_rows(layer, [range(rows // 2, rows), range(rows // 2)])


def stack_layers(layers: Sequence[Layer]) -> Layer:
    """Return one layer that gives the outputs of several in turn. If they can't share a format, it is dequantized."""
    # Selecting every row gives each one its own block scales.
    layers = [select_rows(layer, [range(layer.shape[0])]) for layer in layers]
    if not all(_can_share_format(layers[0], layer) for layer in layers[1:]):
        layers = [dequantized(layer) for layer in layers]
    first = layers[0]
    tensors = {suffix: _stack(layers, suffix) for suffix in first.tensors if suffix != "input_scale"}
    return replace(first, shape=(sum(layer.shape[0] for layer in layers), first.shape[1]), tensors=tensors)


def _blocks_span_rows(layer: Layer) -> bool:
    """Return whether a GGUF weight was packed as one flat list, so that its rows don't start on blocks."""
    packing = layer.tensors["weight"].packing
    return packing is not None and layer.shape[1] % packing.values != 0


def _is_swizzled(layer: Layer, suffix: str) -> bool:
    return suffix == "weight_scale" and layer.format is not None and layer.format.name in _SWIZZLED_FORMATS


def _select(layer: Layer, suffix: str, ranges: Sequence[range]) -> Stored:
    tensor = layer.tensors[suffix]
    if suffix in _BY_COLUMN or (suffix.endswith(("_scale", "_scale_2")) and tensor.count == 1):
        return tensor
    if _is_swizzled(layer, suffix):
        rows = [row for selected in ranges for row in selected]
        shape = (round_up(len(rows), TILE_ROWS), tensor.shape[1])
        return derived(tensor.dtype, shape, partial(_select_swizzled, tensor, rows))
    if tensor.shape[0] < layer.shape[0]:  # an FP8 scale for each square block
        blocks = [row // FP8_SCALE_BLOCK for selected in ranges for row in selected]
        ranges = [range(block, block + 1) for block in blocks]
    return Stored.stacked([tensor.rows(selected.start, selected.stop) for selected in ranges])


def _select_swizzled(scales: Stored, rows: list[int]) -> Tensor:
    """Return the swizzled scales of some rows, reading only the tiles that hold them."""
    indices = torch.tensor(rows, device="cpu")
    tiles, tile_of_row = (indices // TILE_ROWS).unique(return_inverse=True)
    needed = Stored.stacked([scales.rows(tile * TILE_ROWS, (tile + 1) * TILE_ROWS) for tile in tiles.tolist()])
    return swizzle(unswizzle(needed.portable().load())[tile_of_row * TILE_ROWS + indices % TILE_ROWS])


def _can_share_format(a: Layer, b: Layer) -> bool:
    if a.format != b.format:
        return False
    if a.format is None:
        return True
    for suffix in (a.tensors.keys() | b.tensors.keys()) - {"input_scale", "bias"}:
        if str(a.tensors.get(suffix)) != str(b.tensors.get(suffix)):  # the dtype and shape
            return False
        if suffix in _BY_COLUMN and a.tensors[suffix].read() != b.tensors[suffix].read():
            return False
    return True


def _stack(layers: Sequence[Layer], suffix: str) -> Stored:
    tensors = [layer.tensors[suffix] for layer in layers]
    row_counts = [layer.shape[0] for layer in layers]
    first = tensors[0]

    def stack_swizzled() -> Tensor:
        scales = [unswizzle(tensor.portable().load())[:rows] for tensor, rows in zip(tensors, row_counts, strict=True)]
        return swizzle(torch.cat(scales))

    def repeat_for_each_row() -> Tensor:
        scales = [tensor.load().float().reshape(1) for tensor in tensors]
        return torch.cat([scale.expand(rows) for scale, rows in zip(scales, row_counts, strict=True)])

    if suffix in _BY_COLUMN:
        return first
    if _is_swizzled(layers[0], suffix):
        return derived(first.dtype, (round_up(sum(row_counts), TILE_ROWS), first.shape[1]), stack_swizzled)
    if suffix in _SCALES and first.count == 1:
        return derived("F32", (sum(row_counts), 1), repeat_for_each_row)
    return concatenated(tensors)
