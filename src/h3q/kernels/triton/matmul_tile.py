"""What the GEMMs share: the order of tiles, the scaling of sums, and the store with its gated residual."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

STRIP = tl.constexpr(128)  # the Gluon kernels' tiles are two strips of this many columns
_BAND = tl.constexpr(16)  # row tiles that walk the weight together, sharing it in the L2 cache


class Scaling(NamedTuple):
    """What turns a tile's sums into outputs."""

    x_scale: Tensor | None
    w_scale: Tensor | None
    w_scale_stride: int  # between the weight's parts
    bias: Tensor | None
    addend: Tensor | None
    addend_stride: int


class Target(NamedTuple):
    """Where the outputs go. With a gate they are multiplied by it and added to ``out``."""

    out: Tensor
    out_stride: int
    gate: Tensor | None
    gate_stride: int
    gate_entry: Tensor | None


@triton.jit
def locate_tile(tile: tl.tensor, down: tl.tensor, across: tl.tensor) -> tl.tuple:
    """Return the row and column of a tile in a grid of ``down`` by ``across``."""
    first = tile // (_BAND * across) * _BAND
    height = tl.minimum(down - first, _BAND)
    inside = tile % (_BAND * across)
    return first + inside % height, inside // height


@triton.jit
def locate_strip(column_tile: tl.tensor, HALF: tl.constexpr, n: tl.tensor, SWIGLU: tl.constexpr) -> tl.tuple:
    """Return the part and first column of one half of a tile. For SwiGLU the halves are the gate and the value."""
    strips = tl.cdiv(n, STRIP)
    strip = HALF * strips + column_tile if SWIGLU else 2 * column_tile + HALF
    return strip // strips, strip % strips * STRIP


@triton.jit
def scale_sums(
    sums: tl.tensor, scaling: tl.tuple, rows: tl.tensor, part: tl.tensor, columns: tl.tensor, m: tl.tensor, n: tl.tensor
) -> tl.tensor:
    """Return a tile's sums in FP32, with the scales, bias and addend applied."""
    y = sums.to(tl.float32)
    if scaling.x_scale is not None:
        w_scale = tl.load(scaling.w_scale + part * scaling.w_scale_stride + columns, columns < n, 0.0)
        y *= tl.load(scaling.x_scale + rows, rows < m, 0.0)[:, None] * w_scale[None, :]
    if scaling.bias is not None:
        y += tl.load(scaling.bias + part * n + columns, columns < n, 0.0).to(tl.float32)[None, :]
    if scaling.addend is not None:
        addend_ptrs = (
            scaling.addend + rows.to(tl.int64)[:, None] * scaling.addend_stride + (part * n + columns)[None, :]
        )
        y += tl.load(addend_ptrs, (rows < m)[:, None] & (columns < n)[None, :], 0.0).to(tl.float32)
    return y


@triton.jit
def store_tile(
    y: tl.tensor, target: tl.tuple, rows: tl.tensor, part: tl.tensor, columns: tl.tensor, m: tl.tensor, n: tl.tensor
) -> None:
    """Store a tile of outputs, or add it to the residual stream."""
    out_ptrs = target.out + rows.to(tl.int64)[:, None] * target.out_stride + (part * n + columns)[None, :]
    inside = (rows < m)[:, None] & (columns < n)[None, :]
    if target.gate is not None:
        entry = tl.load(target.gate_entry + rows, rows < m, 0).to(tl.int64)
        gate = tl.load(target.gate + entry[:, None] * target.gate_stride + columns[None, :], inside).to(tl.float32)
        y = (tl.load(out_ptrs, inside).to(tl.float32) + gate * y.to(tl.float32)).to(y.dtype)
    tl.store(out_ptrs, y, inside)
