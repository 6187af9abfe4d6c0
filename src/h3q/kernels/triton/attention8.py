"""Attention in plain Triton, dense or block-sparse: in its inputs' dtype, or in 8 bits where no Gluon kernel runs."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from h3q.kernels.attention8 import score_scale
from h3q.kernels.backend import backend_for
from h3q.kernels.triton import elementwise, softmax
from h3q.kernels.triton.attention8_inputs import Inputs, Scales, row_offsets
from h3q.kernels.triton.launch import launch
from h3q.kernels.triton.routing import NO_LISTS, Lists


class _Tuning(NamedTuple):
    rows: int  # queries in a program
    width: int  # channels that the second product makes at a time
    stages: int


_FP32 = _Tuning(rows=32, width=128, stages=1)
_HOPPER = _Tuning(rows=64, width=128, stages=3)
# On mma.sync, a product that is wider than tall makes Triton share the keys among the warps, which is slow. With two
# stages, two programs fit an RTX card's multiprocessor.
_OTHER = _Tuning(rows=64, width=64, stages=2)
_BLACKWELL = _Tuning(rows=64, width=32, stages=2)  # any wider, and it spills registers
_NO_SCALES = Scales._make([None] * len(Scales._fields))


def attend(inputs: Inputs, out: Tensor, lists: Lists | None = None) -> None:
    """Launch the loop over the keys: all of them, or those that ``lists`` names."""
    heads, _, head_dim = inputs.k.shape
    slots = inputs.queries.rows.numel()
    tiles, tile = inputs.keys.rows.shape
    backend = backend_for(out.device)
    if inputs.q.element_size() == 4:
        tuning = _FP32
    elif backend.hopper:
        tuning = _HOPPER
    elif backend.blackwell:
        tuning = _BLACKWELL
    else:
        tuning = _OTHER
    launch(
        _attention8_kernel, (slots // tuning.rows, heads), out.device,
        inputs.q, None if inputs.scales else inputs.q.stride()[:3], inputs.k, inputs.v, inputs.keys.sizes,
        inputs.k_centre, inputs.scales or _NO_SCALES, lists or NO_LISTS, out, out.stride()[:3], inputs.queries.rows,
        tiles, out.shape[1],
        FACTOR=score_scale(head_dim) * head_dim, DIM=head_dim, ROWS=tuning.rows, TILE=tile,
        SLICES=max(1, head_dim // tuning.width), LISTED_ROWS=slots // lists.counts.shape[1] if lists else tile,
        num_warps=4, num_stages=tuning.stages, enable_reflect_ftz=True,
    )  # fmt: skip


@triton.jit
def _add_tile(state: tl.tuple, given: tl.tuple, k_scale_ptr: tl.tensor, tile: tl.tensor, size: tl.tensor) -> tl.tuple:
    """Add a tile of keys to the running sums. A full tile has no ``size``, and float keys have no scale."""
    totals, mass, top, level = state
    q, scale, k_ptrs, v_ptrs = given
    start = tile * k_ptrs.numel
    if k_scale_ptr is not None:
        scale *= tl.load(k_scale_ptr + tile)
    scores = tl.dot(q, tl.load(k_ptrs + start), input_precision="ieee")
    top, level, factor = softmax.rescale(tl.max(scores, 1).to(tl.float32) * scale, top, level)
    bits = scale * softmax.BITS_PER_STEP
    weights = tl.exp2(tl.fma(scores.to(tl.float32), bits[:, None], softmax.int8_shift(bits, level)[:, None]))
    if k_scale_ptr is not None:
        biased = tl.minimum(weights, softmax.INT8_TOP_WEIGHT) + elementwise.ROUNDING_BIAS
        codes = softmax.in_stored_order(biased.to(tl.int32, bitcast=True).to(tl.int8))
        weights = biased - elementwise.ROUNDING_BIAS
    real = weights if size is None else tl.where((tl.arange(0, scores.shape[1]) < size)[None, :], weights, 0.0)
    mass = mass * factor + tl.sum(real, 1)

    new_totals: tl.tuple = ()
    for index in tl.static_range(len(totals)):
        v = tl.load(v_ptrs[index] + start)
        if k_scale_ptr is None:
            total = tl.dot(weights.to(v.dtype), v, totals[index] * factor[:, None], input_precision="ieee")
        else:
            total = tl.fma(totals[index], factor[:, None], tl.dot(codes, v).to(tl.float32))
        new_totals += (total,)
    return new_totals, mass, top, level


@triton.jit(do_not_specialize=["tiles", "heads"])
def _attention8_kernel(
    q_ptr: tl.tensor,
    q_strides: tl.tuple,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    sizes_ptr: tl.tensor,
    k_centre_ptr: tl.tensor,
    scales: tl.tuple,
    lists: tl.tuple,
    out_ptr: tl.tensor,
    out_strides: tl.tuple,
    rows_ptr: tl.tensor,
    tiles: tl.tensor,
    heads: tl.tensor,
    FACTOR: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    LISTED_ROWS: tl.constexpr,
    TILE: tl.constexpr,
    SLICES: tl.constexpr,
) -> None:
    if lists.units is not None and tl.load(sizes_ptr + tl.program_id(0) * ROWS // TILE) == 0:
        return
    WIDTH: tl.constexpr = DIM // SLICES
    head = tl.program_id(1).to(tl.int64)
    slot = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    head_start = head * tl.num_programs(0) * ROWS
    key = tl.arange(0, TILE)
    channel = tl.arange(0, DIM)
    if q_strides is None:
        q_rows = (head_start + slot) * DIM
    else:
        q_rows = row_offsets(q_strides, head, heads, tl.load(rows_ptr + slot))
    q = tl.load(q_ptr + q_rows[:, None] + channel[None, :])
    k_ptrs = k_ptr + head * tiles * TILE * DIM + key[None, :] * DIM + channel[:, None]
    v_ptr += head * tiles * TILE * DIM
    v_ptrs: tl.tuple = ()
    totals: tl.tuple = ()
    for index in tl.static_range(SLICES):
        column = index * WIDTH + tl.arange(0, WIDTH)[None, :]
        # 8-bit values are stored transposed.
        v_ptrs += (v_ptr + (key[:, None] * DIM + column if scales.v is None else column * TILE + key[:, None]),)
        totals += (tl.zeros((ROWS, WIDTH), tl.float32),)
    q_scale = tl.full((ROWS,), FACTOR, tl.float32) if scales.q is None else tl.load(scales.q + head_start + slot)
    k_scale_ptr = None if scales.k is None else scales.k + head * tiles
    given = q, q_scale, k_ptrs, v_ptrs

    lowest = tl.full((ROWS,), softmax.LOWEST, tl.float32)
    state = totals, tl.zeros((ROWS,), tl.float32), lowest, lowest
    listed = (head_start + tl.program_id(0) * ROWS) // LISTED_ROWS
    if lists.units is None:
        for tile in range(tiles - 1):
            state = _add_tile(state, given, k_scale_ptr, tile, None)
        state = _add_tile(state, given, k_scale_ptr, tiles - 1, tl.load(sizes_ptr + tiles - 1))
    else:
        for step in range(tl.load(lists.counts + listed)):
            tile = tl.load(lists.units + listed * tiles + step)
            state = _add_tile(state, given, k_scale_ptr, tile, tl.load(sizes_ptr + tile))

    totals, mass, _, level = state
    if lists.tail is not None:
        if k_centre_ptr is not None:
            level -= FACTOR * tl.sum(q * tl.load(k_centre_ptr + head * DIM + channel)[None, :], 1)
        share = softmax.tail_share(mass / softmax.INT8_TOP_WEIGHT, level, tl.load(lists.tail_mass + listed))
    out_ptr += row_offsets(out_strides, head, heads, tl.load(rows_ptr + slot))[:, None]
    # Padding repeats a real query. Where the output takes Q's place, it may have read another program's result instead.
    is_real = None if q_strides is None else (slot % TILE < tl.load(sizes_ptr + slot // TILE))[:, None]
    for index in tl.static_range(SLICES):
        column = index * WIDTH + tl.arange(0, WIDTH)[None, :]
        out = totals[index] / mass[:, None]
        if scales.v is not None:
            out = out * tl.load(scales.v + head * DIM + column) + tl.load(scales.v_offset + head * DIM + column)
        if lists.tail is not None:
            out += share[:, None] * (tl.load(lists.tail + listed * DIM + column) - out)
        tl.store(out_ptr + column, out.to(out_ptr.dtype.element_ty), is_real)
