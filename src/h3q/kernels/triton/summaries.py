"""Each tile's mean, and from those each head's centres. Sums go in one order, however many heads there are."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from h3q.kernels.attention8 import rotation
from h3q.kernels.tiles import Tiles
from h3q.kernels.triton import elementwise
from h3q.kernels.triton.launch import launch, unit_stride


class Summary(NamedTuple):
    """Statistics of K and V, in FP32. ``heads`` counts those of the whole batch."""

    k_means: Tensor  # [heads, tiles, head_dim]
    v_means: Tensor
    k_centre: Tensor  # [heads, head_dim], like the rest: the mean of the tiles' means
    k_rotated_centre: Tensor
    k_variance: Tensor  # among the tiles' means
    v_centre: Tensor
    v_reach: Tensor  # the furthest that a value is from the centre; 0 if K and V were copied


def empty_tiled(x: Tensor, tiles: Tiles) -> Tensor:
    """Allocate room for a copy of x in the order of the tiles' slots."""
    return x.new_empty((x.shape[0] * x.shape[1], tiles.rows.numel(), x.shape[3]))


def tile_means(
    x: Tensor,
    tiles: Tiles,
    copy: Tensor | None = None,
    low: Tensor | None = None,
    high: Tensor | None = None,
    *,
    zero_padding: bool = False,
) -> Tensor:
    """Return each tile's mean, ``[heads, tiles, head_dim]``.

    The same pass fills ``copy`` with x in the tiles' order, and ``low`` and ``high`` with each tile's range, if
    they are given.
    """
    x = unit_stride(x)
    batch, heads, _, head_dim = x.shape
    count, slots = tiles.rows.shape
    out = x.new_empty((batch * heads, count, head_dim), dtype=torch.float32)
    slots_per_warp = 64 if copy is None else 32  # a copy keeps its rows in registers
    launch(
        _means_kernel, (count * heads, batch), x.device,
        x, *tiles, out, copy, low, high, count, heads, *x.stride()[:3],
        DIM=head_dim, TILE=slots, ZERO_PADDING=zero_padding, num_warps=slots // slots_per_warp,
    )  # fmt: skip
    return out


def summarize(
    k: Tensor, v: Tensor, tiles: Tiles, k_copy: Tensor | None = None, v_copy: Tensor | None = None
) -> Summary:
    """Return the statistics of K and V, and fill the copies if they are given. V's is padded with zeros."""
    k_means = tile_means(k, tiles, k_copy)
    heads, count, head_dim = k_means.shape
    low, high = k_means.new_empty((2, *k_means.shape)) if v_copy is None else (None, None)
    v_means = tile_means(v, tiles, v_copy, low, high, zero_padding=v_copy is not None)
    summary = Summary(k_means, v_means, *k_means.new_empty((5, heads, head_dim)))
    launch(
        _centres_kernel, (heads,), k.device,
        *summary, low, high, rotation(head_dim, k.device), count, DIM=head_dim, STEP=64, num_warps=16,
    )  # fmt: skip
    return summary


@triton.jit
def locate_tile(count: tl.tensor, heads: tl.tensor) -> tl.tuple:
    """Return this program's batch, head and tile, and the tile's number in the output.

    Neighbouring programs take the same rows of the input.
    """
    batch = tl.program_id(1).to(tl.int64)
    head = (tl.program_id(0) % heads).to(tl.int64)
    tile = tl.program_id(0) // heads
    return batch, head, tile, (batch * heads + head) * count + tile


@triton.jit(do_not_specialize=["count", "heads"])
def _means_kernel(
    x_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    sizes_ptr: tl.tensor,
    means_ptr: tl.tensor,
    copy_ptr: tl.tensor,
    low_ptr: tl.tensor,
    high_ptr: tl.tensor,
    count: tl.tensor,
    heads: tl.tensor,
    batch_stride: tl.tensor,
    head_stride: tl.tensor,
    token_stride: tl.tensor,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
    ZERO_PADDING: tl.constexpr,
) -> None:
    batch, head, tile, number = locate_tile(count, heads)
    slot = tl.arange(0, TILE)
    channel = tl.arange(0, DIM)
    size = tl.load(sizes_ptr + tile)
    rows = tl.load(rows_ptr + tile * TILE + slot).to(tl.int64)
    x = tl.load(x_ptr + batch * batch_stride + head * head_stride + rows[:, None] * token_stride + channel[None, :])
    real = tl.where((slot < size)[:, None], x.to(tl.float32), 0.0)
    tl.store(means_ptr + number * DIM + channel, tl.sum(real, 0) / size)
    if low_ptr is not None:
        tl.store(low_ptr + number * DIM + channel, tl.min(x.to(tl.float32), 0))
        tl.store(high_ptr + number * DIM + channel, tl.max(x.to(tl.float32), 0))
    if ZERO_PADDING:
        x = tl.where((slot < size)[:, None], x, tl.zeros_like(x))
    if copy_ptr is not None:
        tl.store(copy_ptr + (number * TILE + slot[:, None]) * DIM + channel[None, :], x)


@triton.jit(do_not_specialize=["count"])
def _centres_kernel(
    k_means_ptr: tl.tensor,
    v_means_ptr: tl.tensor,
    k_centre_ptr: tl.tensor,
    k_rotated_ptr: tl.tensor,
    k_variance_ptr: tl.tensor,
    v_centre_ptr: tl.tensor,
    v_reach_ptr: tl.tensor,
    low_ptr: tl.tensor,
    high_ptr: tl.tensor,
    matrix_ptr: tl.tensor,
    count: tl.tensor,
    DIM: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    head = tl.program_id(0).to(tl.int64)
    tile = tl.arange(0, STEP)[:, None]
    channel = tl.arange(0, DIM)
    places = (head * count + tile) * DIM + channel[None, :]
    zeros = tl.zeros((STEP, DIM), tl.float32)
    k_sum = zeros
    v_sum = zeros
    squares = zeros
    reach = zeros
    for start in range(0, count, STEP):
        k_sum += tl.load(k_means_ptr + places + start * DIM, start + tile < count, 0.0)
        v_sum += tl.load(v_means_ptr + places + start * DIM, start + tile < count, 0.0)
    k_centre = tl.sum(k_sum, 0) / count
    v_centre = tl.sum(v_sum, 0) / count
    for start in range(0, count, STEP):
        inside = start + tile < count
        k = tl.load(k_means_ptr + places + start * DIM, inside) - k_centre[None, :]
        squares += tl.where(inside, k * k, 0.0)
        if low_ptr is not None:
            below = v_centre[None, :] - tl.load(low_ptr + places + start * DIM, inside)
            above = tl.load(high_ptr + places + start * DIM, inside) - v_centre[None, :]
            reach = tl.maximum(reach, tl.where(inside, tl.maximum(below, above), 0.0))
    matrix = tl.load(matrix_ptr + channel[:, None] * DIM + channel[None, :]).to(tl.float32)
    tl.store(k_centre_ptr + head * DIM + channel, k_centre)
    tl.store(k_rotated_ptr + head * DIM + channel, tl.sum(k_centre[:, None] * matrix, 0))
    tl.store(k_variance_ptr + head * DIM + channel, tl.sum(squares, 0) / count)
    tl.store(v_centre_ptr + head * DIM + channel, v_centre)
    tl.store(v_reach_ptr + head * DIM + channel, elementwise.largest(reach, 0))
