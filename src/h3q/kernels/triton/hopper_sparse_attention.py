"""Block-sparse attention in BF16 or FP16 for Hopper, in Gluon.

A program is one warpgroup with 64 queries, and three share a multiprocessor. Every tile is loaded for those queries
alone, so the loop is bound by moving tiles: Q stays in registers, and K and V have a ring of stages each.
"""

import math

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from h3q.kernels.triton import hopper
from h3q.kernels.triton.attention8_inputs import Inputs, row_offsets
from h3q.kernels.triton.launch import launch
from h3q.kernels.triton.routing import Lists
from h3q.kernels.triton.softmax import LOWEST

ROWS = hopper.WARPGROUP_ROWS  # and as many keys to a tile
STAGES = gl.constexpr(2)
_REGISTERS = 168


def attend(inputs: Inputs, out: Tensor, lists: Lists) -> None:
    """Launch the loop over the keys that ``lists`` names."""
    heads, slots, head_dim = inputs.k.shape
    tiles = len(inputs.keys.sizes)
    k, v = (hopper.tiles_of(x.flatten(0, 1), ROWS.value, head_dim) for x in (inputs.k, inputs.v))
    launch(
        _hopper_sparse_attention_kernel, (tiles, heads), out.device,
        inputs.q, inputs.q.stride()[:3], k, v, inputs.k_centre, lists, out, out.stride()[:3], *inputs.keys,
        tiles, out.shape[1],
        SCALE=math.log2(math.e) / math.sqrt(head_dim), LISTED_ROWS=slots // lists.counts.shape[1],
        num_warps=4, maxnreg=_REGISTERS, enable_reflect_ftz=True,
    )  # fmt: skip


@gluon.jit(do_not_specialize=["tiles", "heads"])
def _hopper_sparse_attention_kernel(
    q_ptr: gl.tensor,
    q_strides: gl.tuple,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    k_centre_ptr: gl.tensor,
    lists: gl.tuple,
    out_ptr: gl.tensor,
    out_strides: gl.tuple,
    rows_ptr: gl.tensor,
    sizes_ptr: gl.tensor,
    tiles: gl.tensor,
    heads: gl.tensor,
    SCALE: gl.constexpr,
    LISTED_ROWS: gl.constexpr,
) -> None:
    if gl.load(sizes_ptr + gl.program_id(0)) == 0:
        return
    DIM: gl.constexpr = k.block_type.shape[1]
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, ROWS, 16])
    OUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, DIM, 16])
    QUERIES: gl.constexpr = gl.DotOperandLayout(0, SCORES, 2)
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, OUT, 2)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, SCORES)
    BY_OUT_ROW: gl.constexpr = gl.SliceLayout(1, OUT)
    keys = gl.allocate_shared_memory(k.dtype, (STAGES, ROWS, DIM), k.layout), hopper.barriers(STAGES, 1)
    values = gl.allocate_shared_memory(v.dtype, (STAGES, ROWS, DIM), v.layout), hopper.barriers(STAGES, 1)
    fence_async_shared()

    head = gl.program_id(1)
    first_tile = head * tiles
    listed = (first_tile + gl.program_id(0)).to(gl.int64) * ROWS // LISTED_ROWS
    count = gl.load(lists.counts + listed)
    units_ptr = lists.units + listed * tiles
    for stage in gl.static_range(STAGES):
        early = first_tile + gl.load(units_ptr + stage, stage < count, 0)
        _fill(keys, k, stage, early, stage < count)
        _fill(values, v, stage, early, stage < count)

    channel = gl.arange(0, DIM, gl.SliceLayout(0, QUERIES))[None, :]
    rows_ptr += gl.program_id(0) * ROWS
    rows = gl.load(rows_ptr + gl.arange(0, ROWS, gl.SliceLayout(1, QUERIES)))
    q = gl.load(q_ptr + row_offsets(q_strides, head, heads, rows)[:, None] + channel)
    total = gl.zeros((ROWS, DIM), gl.float32, OUT)
    mass = gl.zeros((ROWS,), gl.float32, BY_ROW)
    top = gl.full((ROWS,), LOWEST, gl.float32, BY_ROW)
    fresh = gl.zeros((ROWS, ROWS), gl.float32, SCORES)
    later = first_tile
    for step in range(count):
        size = gl.load(sizes_ptr + gl.load(units_ptr + step))
        scoring = warpgroup_mma(q, _tile(keys, step).permute((1, 0)), fresh, use_acc=False, is_async=True)
        # While one product runs, the stage that the other has finished with is refilled.
        hopper.barrier()
        _fill(values, v, step + STAGES - 1, later, (step > 0) & (step + STAGES <= count))
        more = step + STAGES < count
        later = first_tile + gl.load(units_ptr + step + STAGES, more, 0)
        weights, top, mass, factor = _weigh(warpgroup_mma_wait(0, [scoring]), top, mass, size, SCALE)
        total *= gl.convert_layout(factor, BY_OUT_ROW)[:, None]
        narrow = gl.convert_layout(weights.to(q.dtype), WEIGHTS)
        summing = warpgroup_mma(narrow, _tile(values, step), total, is_async=True)
        hopper.barrier()
        _fill(keys, k, step, later, more)
        total = warpgroup_mma_wait(0, [summing])

    out = total * gl.convert_layout(1 / mass, BY_OUT_ROW)[:, None]
    column = gl.arange(0, DIM, gl.SliceLayout(0, OUT))[None, :]
    if lists.tail is not None:
        # The pooled tiles' mass is for centred keys.
        centre_score = SCALE * gl.sum(q.to(gl.float32) * gl.load(k_centre_ptr + head * DIM + channel), 1)
        top -= gl.convert_layout(centre_score, BY_ROW)
        share = 1 / (1 + mass * gl.exp2(top - gl.load(lists.tail_mass + listed)))
        out += gl.convert_layout(share, BY_OUT_ROW)[:, None] * (gl.load(lists.tail + listed * DIM + column) - out)
    # Padding repeats a real query, so it stores the same result again.
    out_ptr += row_offsets(out_strides, head, heads, gl.load(rows_ptr + gl.arange(0, ROWS, BY_OUT_ROW)))[:, None]
    gl.store(out_ptr + column, out.to(out_ptr.dtype.element_ty))


@gluon.jit
def _fill(ring: gl.tuple, source: tma.tensor_descriptor, step: gl.tensor, tile: gl.tensor, wanted: gl.tensor) -> None:
    """Start loading a step's tile into its stage, if it is wanted."""
    stages, full = ring
    stage = step % STAGES
    mbarrier.expect(full.index(stage), source.block_type.nbytes, pred=wanted)
    hopper.load(source, [tile * ROWS, 0], full.index(stage), stages.index(stage), pred=wanted)


@gluon.jit
def _tile(ring: gl.tuple, step: gl.tensor) -> gl.shared_memory_descriptor:
    """Return a step's tile once it has arrived."""
    stages, full = ring
    return stages.index(hopper.filled(full, step))


@gluon.jit
def _weigh(scores: gl.tensor, top: gl.tensor, mass: gl.tensor, size: gl.tensor, SCALE: gl.constexpr) -> gl.tuple:
    """Return a tile's weights, the rows' new top scores and masses, and the factor for their earlier sums."""
    higher = gl.maximum(top, gl.max(scores, 1) * SCALE)
    factor = gl.exp2(top - higher)
    weights = gl.exp2(gl.fma(scores, SCALE, -higher[:, None]))
    # Padding repeats the last key with a value of zero, so the last slot's weight takes it all out of the mass.
    key = gl.arange(0, ROWS, gl.SliceLayout(0, scores.type.layout))
    counted = gl.where(key == ROWS - 1, (size - (ROWS - 1)).to(gl.float32), 1.0)
    return weights, higher, gl.fma(mass, factor, gl.sum(weights * counted[None, :], 1)), factor
