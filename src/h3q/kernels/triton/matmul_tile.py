"""What both GEMMs do around a tile's sums: the order of tiles, scaling, and the store with its gated residual."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

_BAND = tl.constexpr(16)  # row tiles that walk the weight together, sharing it in the L2 cache


class Epilogue(NamedTuple):
    # The scales of x and of w, and w's stride between parts; the bias; the addend and its stride.
    scales: tuple[Tensor | None, Tensor | None, int, Tensor | None, Tensor | None, int]
    target: tuple[Tensor, int, Tensor | None, int, Tensor | None]  # the output and the gate with strides; gate entries


@triton.jit
def place(tile: tl.tensor, down: tl.tensor, across: tl.tensor) -> tl.tuple:
    """The row and column of a tile in a grid of ``down`` by ``across``."""
    first = tile // (_BAND * across) * _BAND
    height, inside = tl.minimum(down - first, _BAND), tile % (_BAND * across)
    return first + inside % height, inside // height


@triton.jit
def scaled(
    sums: tl.tensor, scales: tl.tuple, rows: tl.tensor, part: tl.tensor, columns: tl.tensor, m: tl.tensor, n: tl.tensor
) -> tl.tensor:
    y = sums.to(tl.float32)
    if scales[0] is not None:
        w_scale = tl.load(scales[1] + part * scales[2] + columns, columns < n, 0.0)
        y *= tl.load(scales[0] + rows, rows < m, 0.0)[:, None] * w_scale[None, :]
    if scales[3] is not None:
        y += tl.load(scales[3] + part * n + columns, columns < n, 0.0).to(tl.float32)[None, :]
    if scales[4] is not None:
        addend_ptrs = scales[4] + rows.to(tl.int64)[:, None] * scales[5] + (part * n + columns)[None, :]
        y += tl.load(addend_ptrs, (rows < m)[:, None] & (columns < n)[None, :], 0.0).to(tl.float32)
    return y


@triton.jit
def store(
    y: tl.tensor, target: tl.tuple, rows: tl.tensor, part: tl.tensor, columns: tl.tensor, m: tl.tensor, n: tl.tensor
) -> None:
    out_ptrs = target[0] + rows.to(tl.int64)[:, None] * target[1] + (part * n + columns)[None, :]
    inside = (rows < m)[:, None] & (columns < n)[None, :]
    if target[2] is not None:
        entry = tl.load(target[4] + rows, rows < m, 0).to(tl.int64)
        gate = tl.load(target[2] + entry[:, None] * target[3] + columns[None, :], inside).to(tl.float32)
        y = (tl.load(out_ptrs, inside).to(tl.float32) + gate * y.to(tl.float32)).to(y.dtype)
    tl.store(out_ptrs, y, inside)
