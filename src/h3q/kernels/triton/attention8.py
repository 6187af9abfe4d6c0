"""Attention in plain Triton, dense or block-sparse: in 8 bits with INT8 values, or in its inputs' dtype."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from h3q.kernels import attention8
from h3q.kernels.triton import elementwise
from h3q.kernels.triton.attention8_inputs import Inputs
from h3q.kernels.triton.launch import launch
from h3q.kernels.triton.routing import Lists

_REACH = tl.constexpr(attention8.REACH)
_BITS_PER_STEP = tl.constexpr(1 / attention8.STEPS_PER_BIT)
_TOP_WEIGHT = tl.constexpr(attention8.TOP_WEIGHT[torch.int8])


def attend(inputs: Inputs, out: Tensor, lists: Lists | None = None) -> None:
    heads, slots, head_dim = inputs.q.shape
    tiles, tile = inputs.keys.rows.shape
    size = inputs.q.element_size()
    listed_rows = slots // lists.counts.shape[1] if lists else tile
    rows = 32 if size == 4 else tile
    launch(
        _attention8_kernel, (slots // rows, heads), out.device,
        inputs.q, inputs.k, inputs.v, inputs.keys.sizes, inputs.k_centre, *inputs.scales or (None,) * 4,
        *lists or (None,) * 4, out, inputs.queries.rows, tiles, out.shape[1], *out.stride()[:3],
        FACTOR=attention8.score_scale(head_dim) * head_dim, DIM=head_dim, ROWS=rows, LISTED_ROWS=listed_rows, TILE=tile,
        num_warps=max(4, rows // 16), num_stages=1 if size == 4 else 3, enable_reflect_ftz=True,
    )  # fmt: skip


@triton.jit
def rescale(best: tl.tensor, top: tl.tensor, level: tl.tensor) -> tl.tuple:
    """Move a row's sums to the level of a tile's ``best`` score. Returns the new top and level, and the sums' factor.

    Keeping the sums in the units of the latest tile lets each tile use the whole range of its codes at no extra cost.
    """
    top = tl.maximum(top, best)
    new_level = tl.maximum(best, top - _REACH, propagate_nan=tl.PropagateNan.ALL)
    return top, new_level, tl.exp2((level - new_level) * _BITS_PER_STEP)


@triton.jit
def tail_share(mass: tl.tensor, level: tl.tensor, tail_mass: tl.tensor) -> tl.tensor:
    """The part of each row's attention that goes to the pooled tiles. ``mass`` counts a key at ``level`` as one."""
    return 1 / (1 + mass * tl.exp2(level * _BITS_PER_STEP - tail_mass))


@triton.jit
def in_stored_order(weights: tl.tensor) -> tl.tensor:
    """``attention8_inputs.stored_order``. It only renames registers."""
    ROWS: tl.constexpr = weights.shape[0]
    TILE: tl.constexpr = weights.shape[1]
    return weights.reshape(ROWS, TILE // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(ROWS, TILE)


@triton.jit
def _add_tile(state: tl.tuple, given: tl.tuple, k_scale_ptr: tl.tensor, tile: tl.tensor, size: tl.tensor) -> tl.tuple:
    """``size`` is None for a tile that is known to be full."""
    total, mass, top, level = state
    q, scale, k_ptrs, v_ptrs = given
    if k_scale_ptr is not None:
        scale *= tl.load(k_scale_ptr + tile)
    scores = tl.dot(q, tl.load(k_ptrs + tile * k_ptrs.numel), input_precision="ieee")
    top, level, factor = rescale(tl.max(scores, 1).to(tl.float32) * scale, top, level)
    shift = 6.988684686772166 - level * _BITS_PER_STEP  # log2(127)
    weights = tl.exp2(tl.fma(scores.to(tl.float32), (scale * _BITS_PER_STEP)[:, None], shift[:, None]))
    real = weights if size is None else tl.where((tl.arange(0, scores.shape[1]) < size)[None, :], weights, 0.0)
    mass = mass * factor + tl.sum(real, 1)
    v = tl.load(v_ptrs + tile * v_ptrs.numel)
    if k_scale_ptr is None:
        total = tl.dot(weights.to(v.dtype), v, total * factor[:, None], input_precision="ieee")
    else:
        part = tl.dot(in_stored_order(elementwise.round_to_int8(tl.minimum(weights, _TOP_WEIGHT))), v)
        total = tl.fma(total, factor[:, None], part.to(tl.float32))
    return total, mass, top, level


@triton.jit(do_not_specialize=["tiles", "heads"])
def _attention8_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    sizes_ptr: tl.tensor,
    k_centre_ptr: tl.tensor,
    q_scale_ptr: tl.tensor,
    k_scale_ptr: tl.tensor,
    v_scale_ptr: tl.tensor,
    v_offset_ptr: tl.tensor,
    units_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    tail_ptr: tl.tensor,
    tail_mass_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    tiles: tl.tensor,
    heads: tl.tensor,
    batch_stride: tl.tensor,
    head_stride: tl.tensor,
    token_stride: tl.tensor,
    FACTOR: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    LISTED_ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Padding repeats a real query, so it stores the same result again."""
    if units_ptr is not None and tl.load(sizes_ptr + tl.program_id(0) * ROWS // TILE) == 0:
        return
    head = tl.program_id(1).to(tl.int64)
    slot = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    key = tl.arange(0, TILE)
    channel = tl.arange(0, DIM)
    before = head * tl.num_programs(0) * ROWS
    q = tl.load(q_ptr + (before + slot)[:, None] * DIM + channel[None, :])
    k_ptrs = k_ptr + head * tiles * TILE * DIM + key[None, :] * DIM + channel[:, None]
    v_ptr += head * tiles * TILE * DIM
    if k_scale_ptr is None:
        given = q, tl.full((ROWS,), FACTOR, tl.float32), k_ptrs, v_ptr + key[:, None] * DIM + channel[None, :]
    else:
        given = q, tl.load(q_scale_ptr + before + slot), k_ptrs, v_ptr + channel[None, :] * TILE + key[:, None]
        k_scale_ptr += head * tiles

    lowest = tl.full((ROWS,), -1e30, tl.float32)
    state = tl.zeros((ROWS, DIM), tl.float32), tl.zeros((ROWS,), tl.float32), lowest, lowest
    listed = (before + tl.program_id(0) * ROWS) // LISTED_ROWS
    if units_ptr is None:
        for tile in range(tiles - 1):
            state = _add_tile(state, given, k_scale_ptr, tile, None)
        state = _add_tile(state, given, k_scale_ptr, tiles - 1, tl.load(sizes_ptr + tiles - 1))
    else:
        for turn in range(tl.load(counts_ptr + listed)):
            tile = tl.load(units_ptr + listed * tiles + turn)
            state = _add_tile(state, given, k_scale_ptr, tile, tl.load(sizes_ptr + tile))

    total, mass, _, level = state
    out = total / mass[:, None]
    if k_scale_ptr is not None:
        out *= tl.load(v_scale_ptr + head * DIM + channel)[None, :]
        out += tl.load(v_offset_ptr + head * DIM + channel)[None, :]
    if tail_ptr is not None:
        if k_centre_ptr is not None:
            level -= FACTOR * tl.sum(q * tl.load(k_centre_ptr + head * DIM + channel)[None, :], 1)
        share = tail_share(mass / _TOP_WEIGHT, level, tl.load(tail_mass_ptr + listed))
        out += share[:, None] * (tl.load(tail_ptr + listed * DIM + channel)[None, :] - out)
    out_ptr += head // heads * batch_stride + head % heads * head_stride + channel[None, :]
    tl.store(out_ptr + tl.load(rows_ptr + slot).to(tl.int64)[:, None] * token_stride, out.to(out_ptr.dtype.element_ty))
