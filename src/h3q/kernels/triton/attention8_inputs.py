"""Attention's inputs, tile by tile: Q and K rotated and quantized, and V quantized and transposed."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from h3q.arithmetic import ceil_div
from h3q.kernels.activations import LARGEST_CODE, MIN_SCALE
from h3q.kernels.attention8 import rotation, score_scale
from h3q.kernels.elementwise import divided
from h3q.kernels.tiles import Tiles
from h3q.kernels.triton import elementwise
from h3q.kernels.triton.launch import is_amd, launch, unit_stride
from h3q.kernels.triton.summaries import Summary, locate_tile

_MIN_SCALE = tl.constexpr(MIN_SCALE)
_HEADS = 14  # that a program rotates in turn, so that it loads the matrix once
_ROTATE_STAGES = {64: 3, 128: 2}  # for each size of tile


class Scales(NamedTuple):
    """What turns the codes back into values."""

    q: Tensor  # [heads, slots], giving scores in steps of a bit
    k: Tensor  # [heads, tiles]
    v: Tensor  # [heads, head_dim]
    v_offset: Tensor


class Inputs(NamedTuple):
    """What the attention loops read.

    ``heads`` counts those of the whole batch. Float inputs have no scales, and K's centre is still in them.
    """

    q: Tensor  # as K; but float ones aren't copied, and stay [batch, heads, tokens, head_dim]
    k: Tensor  # [heads, slots, head_dim]
    v: Tensor  # as K; but 8-bit ones are [heads, tiles, head_dim, a tile's slots], in `stored_order`
    queries: Tiles
    keys: Tiles
    scales: Scales | None = None
    k_centre: Tensor | None = None


def stored_order(keys: Tensor) -> Tensor:
    """Reorder the last axis as 0 1 8 9 2 3 10 11 ..., so that a thread's scores are the weights that it must supply."""
    return keys.reshape(*keys.shape[:-1], -1, 2, 4, 2).transpose(-3, -2).flatten(-4)


def quantize(
    q: Tensor, k: Tensor, v: Tensor, queries: Tiles, keys: Tiles, summary: Summary, value_type: torch.dtype
) -> Inputs:
    """Quantize Q, K and V, tile by tile."""
    v = unit_stride(v)
    batch, heads, tokens, head_dim = v.shape
    count, slots = keys.rows.shape
    v_codes = v.new_empty((batch * heads, count, head_dim, slots), dtype=value_type)
    v_scale = divided(summary.v_reach, LARGEST_CODE[value_type]).clamp_(min=MIN_SCALE)
    lost = v.new_empty((batch * heads, count, head_dim), dtype=torch.float32)
    launch(
        _values_kernel, (count * heads, batch), v.device,
        v, *keys, v_codes, lost, summary.v_centre, v_scale, count, heads, *v.stride()[:3],
        DIM=head_dim, TILE=slots, num_warps=slots // 32,
    )  # fmt: skip
    q_codes, q_scale = _quantize_rotated(q, queries, None)
    k_codes, k_scale = _quantize_rotated(k, keys, summary.k_rotated_centre)
    v_offset = torch.empty_like(v_scale)
    launch(
        _offset_kernel, (batch * heads,), v.device,
        lost, summary.v_centre, v_offset, count, tokens, DIM=head_dim, STEP=64, num_warps=8,
    )  # fmt: skip
    return Inputs(q_codes, k_codes, v_codes, queries, keys, Scales(q_scale, k_scale, v_scale, v_offset))


def _quantize_rotated(x: Tensor, tiles: Tiles, centre: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the codes and scales of the keys, which have a centre, or of the queries, which don't."""
    x = unit_stride(x)
    batch, heads, _, head_dim = x.shape
    count, slots = tiles.rows.shape
    codes = x.new_empty((batch * heads, count * slots, head_dim), dtype=torch.int8)
    scales_per_tile = slots if centre is None else 1
    scale = x.new_empty((batch * heads, count * scales_per_tile), dtype=torch.float32)
    launch(
        _rotate_kernel, (count * ceil_div(heads, _HEADS), batch), x.device,
        x, tiles.rows, codes, scale, rotation(head_dim, x.device), centre, count, heads, *x.stride()[:3],
        FACTOR=score_scale(head_dim), DIM=head_dim, TILE=slots, HEADS=_HEADS,
        num_warps=slots // 16, num_stages=1 if is_amd() or x.element_size() > 2 else _ROTATE_STAGES[slots],
    )  # fmt: skip
    return codes, scale


@triton.jit
def row_offsets(strides: tl.tuple, head: tl.tensor, heads: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Return where some rows start in ``[batch, heads, tokens, head_dim]``. ``head`` counts through the batch."""
    batch_stride, head_stride, token_stride = strides
    start = (head // heads).to(tl.int64) * batch_stride + (head % heads).to(tl.int64) * head_stride
    return start + rows.to(tl.int64) * token_stride


@triton.jit(do_not_specialize=["count", "heads"])
def _rotate_kernel(
    x_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    matrix_ptr: tl.tensor,
    centre_ptr: tl.tensor,
    count: tl.tensor,
    heads: tl.tensor,
    batch_stride: tl.tensor,
    head_stride: tl.tensor,
    token_stride: tl.tensor,
    FACTOR: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    """Rotate and quantize one tile for a few heads. Keys get one scale a tile, and queries one a row."""
    batch, group, tile, _ = locate_tile(count, tl.cdiv(heads, HEADS))
    slot = tl.arange(0, TILE)
    channel = tl.arange(0, DIM)
    rows = tl.load(rows_ptr + tile * TILE + slot).to(tl.int64)
    x_ptr += batch * batch_stride + rows[:, None] * token_stride + channel[None, :]
    matrix = tl.load(matrix_ptr + channel[:, None] * DIM + channel[None, :])
    for head in range(group * HEADS, tl.minimum((group + 1) * HEADS, heads)):
        x = tl.load(x_ptr + head * head_stride)
        number = (batch * heads + head) * count + tile
        y = tl.dot(x.to(tl.bfloat16), matrix)
        if x.dtype != tl.bfloat16:  # a second product takes the bits that BF16 drops
            y = tl.dot((x.to(tl.float32) - x.to(tl.bfloat16).to(tl.float32)).to(tl.bfloat16), matrix, y)
        if centre_ptr is not None:
            y -= tl.load(centre_ptr + (batch * heads + head) * DIM + channel)[None, :]
            largest = elementwise.largest(elementwise.largest(y, 1), 0)
            scale = tl.maximum(largest / 127, _MIN_SCALE, propagate_nan=tl.PropagateNan.ALL)
            tl.store(scale_ptr + number, scale)
            y *= 1 / scale
        else:
            scale = tl.maximum(elementwise.largest(y, 1) / 127, _MIN_SCALE, propagate_nan=tl.PropagateNan.ALL)
            tl.store(scale_ptr + number * TILE + slot, scale * FACTOR)
            y *= (1 / scale)[:, None]
        tl.store(codes_ptr + number * TILE * DIM + slot[:, None] * DIM + channel[None, :], elementwise.round_to_int8(y))


@triton.jit(do_not_specialize=["count", "heads"])
def _values_kernel(
    v_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    sizes_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    lost_ptr: tl.tensor,
    centre_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    count: tl.tensor,
    heads: tl.tensor,
    batch_stride: tl.tensor,
    head_stride: tl.tensor,
    token_stride: tl.tensor,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Quantize and transpose one tile of V. ``lost`` gets what rounding took from each channel's sum."""
    batch, head, tile, number = locate_tile(count, heads)
    key = tl.arange(0, TILE)
    channel = tl.arange(0, DIM)
    slot = key // 16 * 16 + key // 2 % 2 * 8 + key // 4 % 4 * 2 + key % 2  # `stored_order`
    rows = tl.load(rows_ptr + tile * TILE + slot).to(tl.int64)
    real = (slot < tl.load(sizes_ptr + tile))[:, None]
    v = tl.load(v_ptr + batch * batch_stride + head * head_stride + rows[:, None] * token_stride + channel[None, :])
    centre = tl.load(centre_ptr + (batch * heads + head) * DIM + channel)
    scale = tl.load(scale_ptr + (batch * heads + head) * DIM + channel)
    v = tl.where(real, (v.to(tl.float32) - centre[None, :]) * (1 / scale)[None, :], 0.0)
    codes = elementwise.to_codes(v, codes_ptr.dtype.element_ty)
    tl.store(lost_ptr + number * DIM + channel, tl.sum(v - codes.to(tl.float32), 0) * scale)
    tl.store(codes_ptr + number * TILE * DIM + channel[None, :] * TILE + key[:, None], codes)


@triton.jit(do_not_specialize=["count", "tokens"])
def _offset_kernel(
    lost_ptr: tl.tensor,
    centre_ptr: tl.tensor,
    offset_ptr: tl.tensor,
    count: tl.tensor,
    tokens: tl.tensor,
    DIM: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Add to one head's centre of V the mean of what rounding took."""
    head = tl.program_id(0).to(tl.int64)
    tile = tl.arange(0, STEP)[:, None]
    channel = tl.arange(0, DIM)
    lost = tl.zeros((STEP, DIM), tl.float32)
    for start in range(0, count, STEP):
        lost += tl.load(lost_ptr + (head * count + start + tile) * DIM + channel[None, :], start + tile < count, 0.0)
    tl.store(offset_ptr + head * DIM + channel, tl.load(centre_ptr + head * DIM + channel) + tl.sum(lost, 0) / tokens)
