"""8-bit attention for Hopper, dense or block-sparse, in Gluon, with FP8 values.

Each warpgroup takes 64 queries, and while one works on its scores the others keep the tensor cores busy. When dense,
three share a program and its loads; when sparse, each is a program with its own list. The weights' codes come from
rounding the scores, with no exponential (see ``attention8.TOP_CODE``), and the tensor cores also sum them, by a
product with a column of ones.
"""

import torch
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

from h3q.arithmetic import ceil_div
from h3q.kernels import attention8
from h3q.kernels.triton import hopper
from h3q.kernels.triton.attention8_inputs import Inputs, stored_order
from h3q.kernels.triton.launch import launch
from h3q.kernels.triton.routing import NO_LISTS, Lists
from h3q.kernels.triton.softmax import in_stored_order, rescale, tail_share

ROWS = hopper.WARPGROUP_ROWS
TOP_CODE = gl.constexpr(attention8.TOP_CODE)
TOP_WEIGHT = gl.constexpr(attention8.TOP_WEIGHT[torch.float8_e4m3fn])
SUM_COLUMNS = gl.constexpr(8)  # the narrowest product

# A program's warpgroups, stages of shared memory, and registers to a thread.
_DENSE_PROGRAM = (3, 4, 128)
_SPARSE_PROGRAM = (1, 3, 168)

# Rounds four floats to bytes, saturating at zero. It assembles to two instructions.
_TO_BYTES = gl.constexpr("""{
    .reg .s32 a, b, c, d, high;
    cvt.rni.s32.f32 a, $1;
    cvt.rni.s32.f32 b, $2;
    cvt.rni.s32.f32 c, $3;
    cvt.rni.s32.f32 d, $4;
    cvt.pack.sat.u8.s32.b32 high, d, c, 0;
    cvt.pack.sat.u8.s32.b32 $0, b, a, high;
}""")


def attend(inputs: Inputs, out: Tensor, lists: Lists | None = None) -> None:
    """Launch the loop over the keys: all of them, or those that ``lists`` names."""
    heads, slots, head_dim = inputs.q.shape
    tiles, tile = inputs.keys.rows.shape
    groups, stages, registers = _SPARSE_PROGRAM if lists else _DENSE_PROGRAM
    ones = stored_order(inputs.keys.real).half().to(inputs.v.dtype).repeat(1, SUM_COLUMNS.value).view(-1, tile)
    launch(
        _hopper_attention8_kernel, (ceil_div(slots, groups * ROWS.value), heads), out.device,
        hopper.tiles_of(inputs.q.flatten(0, 1), ROWS.value, head_dim),
        hopper.tiles_of(inputs.k.flatten(0, 1), tile, head_dim),
        hopper.tiles_of(inputs.v.flatten(0, 2), head_dim, tile),
        hopper.tiles_of(ones, SUM_COLUMNS.value, tile),
        tuple(inputs.scales or ()), lists or NO_LISTS, out, *inputs.queries,
        slots, tiles, out.shape[1], *out.stride()[:3],
        GROUPS=groups, STAGES=stages, LISTED_ROWS=slots // lists.counts.shape[1] if lists else 1,
        num_warps=4, maxnreg=registers, enable_reflect_ftz=True,
    )  # fmt: skip


@gluon.jit(do_not_specialize=["slots", "tiles", "heads"])
def _hopper_attention8_kernel(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    ones: tma.tensor_descriptor,
    scales: gl.tuple,
    lists: gl.tuple,
    out_ptr: gl.tensor,
    rows_ptr: gl.tensor,
    sizes_ptr: gl.tensor,
    slots: gl.tensor,
    tiles: gl.tensor,
    heads: gl.tensor,
    batch_stride: gl.tensor,
    head_stride: gl.tensor,
    token_stride: gl.tensor,
    GROUPS: gl.constexpr,
    LISTED_ROWS: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    if GROUPS == 1 and gl.load(sizes_ptr + gl.program_id(0)) == 0:
        return
    TILE: gl.constexpr = k.block_type.shape[0]
    DIM: gl.constexpr = k.block_type.shape[1]
    q_tiles = gl.allocate_shared_memory(q.dtype, (GROUPS, ROWS, DIM), q.layout)
    q_full = hopper.barriers(1, 1)
    ring = (
        gl.allocate_shared_memory(k.dtype, (STAGES, TILE, DIM), k.layout),
        gl.allocate_shared_memory(v.dtype, (STAGES, DIM, TILE), v.layout),
        gl.allocate_shared_memory(ones.dtype, (STAGES, SUM_COLUMNS, TILE), ones.layout),
        hopper.barriers(STAGES, 1),
        hopper.barriers(STAGES, GROUPS),
    )
    fence_async_shared()
    head = gl.program_id(1)
    first_slot = gl.program_id(0) * GROUPS * ROWS
    mbarrier.expect(q_full.index(0), GROUPS * ROWS * DIM)
    for group in gl.static_range(GROUPS):
        hopper.load(q, [head * slots + first_slot + group * ROWS, 0], q_full.index(0), q_tiles.index(group))
    listed = ((head * slots + first_slot) // LISTED_ROWS).to(gl.int64)
    count = tiles if lists.counts is None else gl.load(lists.counts + listed)
    order = listed, tiles, count
    out_ptr += (head // heads).to(gl.int64) * batch_stride + (head % heads).to(gl.int64) * head_stride
    work = q_tiles, q_full, ring, order, scales, (out_ptr, rows_ptr, token_stride, slots)
    sources = k, v, ones
    if GROUPS == 1:  # three such programs fit a multiprocessor only if none has a warp for loading
        for step in range(gl.minimum(STAGES, order[2])):
            _fill(ring, sources, step, _tile_at(lists, order, step), tiles)
        _attend(work, lists, sources, 0)
    else:
        gl.warp_specialize(
            [
                (_attend, (work, lists, None, 0)),
                (_attend, (work, lists, None, 1)),
                (_attend, (work, lists, None, 2)),
                (_load, (ring, sources, lists, order)),
            ],
            [4, 4, 1],  # warps of the last three parts
            [160, 160, 24],  # and their registers
        )


@gluon.jit
def _tile_at(lists: gl.tuple, order: gl.tuple, step: gl.tensor) -> gl.tensor:
    """Return the tile of keys for a step of the loop."""
    listed, tiles, count = order
    return step if lists.units is None else gl.load(lists.units + listed * tiles + step, step < count, 0)


@gluon.jit
def _load(ring: gl.tuple, sources: gl.tuple, lists: gl.tuple, order: gl.tuple) -> None:
    """Fill the ring with every tile in order. One warp does this."""
    for step in range(order[2]):
        _fill(ring, sources, step, _tile_at(lists, order, step), order[1])


@gluon.jit
def _fill(ring: gl.tuple, sources: gl.tuple, step: gl.tensor, tile: gl.tensor, tiles: gl.tensor) -> None:
    """Start loading one tile's K, V and ones into the ring."""
    k_tiles, v_tiles, one_tiles, full, empty = ring
    TILE: gl.constexpr = k_tiles.shape[1]
    DIM: gl.constexpr = k_tiles.shape[2]
    stage = hopper.claim(full, empty, step, (2 * DIM + SUM_COLUMNS) * TILE)
    number = gl.program_id(1) * tiles + tile
    hopper.load(sources[0], [number * TILE, 0], full.index(stage), k_tiles.index(stage))
    hopper.load(sources[1], [number * DIM, 0], full.index(stage), v_tiles.index(stage))
    hopper.load(sources[2], [tile * SUM_COLUMNS, 0], full.index(stage), one_tiles.index(stage))


@gluon.jit
def _attend(work: gl.tuple, lists: gl.tuple, sources: gl.tuple, GROUP: gl.constexpr) -> None:
    """Attend for one warpgroup's queries. With ``sources``, it refills each stage itself."""
    q_tiles, q_full, ring, order, scales, target = work
    k_tiles, v_tiles, one_tiles, full, empty = ring
    q_scale_ptr, k_scale_ptr, v_scale_ptr, v_offset_ptr = scales
    out_ptr, rows_ptr, token_stride, slots = target
    listed, tiles, count = order
    STAGES: gl.constexpr = k_tiles.shape[0]
    TILE: gl.constexpr = k_tiles.shape[1]
    DIM: gl.constexpr = k_tiles.shape[2]
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TILE, 32])
    OUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, DIM, 32])
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, SUM_COLUMNS, 32])
    BY_ROW: gl.constexpr = gl.SliceLayout(1, SCORES)
    BY_OUT_ROW: gl.constexpr = gl.SliceLayout(1, OUT)

    head = gl.program_id(1)
    first_slot = (gl.program_id(0) * q_tiles.shape[0] + GROUP) * ROWS
    slot = first_slot + gl.arange(0, ROWS, BY_ROW)
    q_scale = gl.load(q_scale_ptr + head * slots + slot, slot < slots, 0.0)
    k_scale_ptr += head * tiles
    total = gl.zeros((ROWS, DIM), gl.float32, OUT)
    mass = gl.zeros((ROWS,), gl.float32, BY_ROW)
    top = gl.full((ROWS,), -1e30, gl.float32, BY_ROW)
    level = top
    tile = _tile_at(lists, order, gl.to_tensor(0))
    mbarrier.wait(q_full.index(0), 0)
    for step in range(count):
        k_scale = gl.load(k_scale_ptr + tile)
        tile = _tile_at(lists, order, step + 1)
        if sources is not None:
            later = _tile_at(lists, order, step + STAGES)
        stage = hopper.filled(full, step)
        scores = warpgroup_mma_wait(0, [_product(q_tiles.index(GROUP), k_tiles.index(stage), gl.int32, SCORES)])
        scale = q_scale * k_scale
        top, level, factor = rescale(gl.max(scores, 1).to(gl.float32) * scale, top, level)
        codes = in_stored_order(gl.fma(scores.to(gl.float32), scale[:, None], (TOP_CODE - level)[:, None]))
        codes = _relabel(codes, gl.DotOperandLayout(0, OUT, 4))
        codes = gl.inline_asm_elementwise(_TO_BYTES, "=r,f,f,f,f", [codes], dtype=gl.int8, is_pure=True, pack=4)
        weights = codes.to(gl.float8e4nv, bitcast=True)
        # FP8 tensor cores keep only about 14 bits of a sum, so each tile starts afresh and is added in FP32.
        part = _product(weights, v_tiles.index(stage), gl.float32, OUT)
        sums = _product(_relabel(weights, gl.DotOperandLayout(0, SUMS, 4)), one_tiles.index(stage), gl.float32, SUMS)
        part, sums = warpgroup_mma_wait(0, [part, sums])
        mass = gl.fma(mass, factor, _relabel(gl.reduce(sums, 1, _first), BY_ROW))
        mbarrier.arrive(empty.index(stage))
        if sources is not None and step + STAGES < count:
            _fill(ring, sources, step + STAGES, later, tiles)
        total = gl.fma(total, _relabel(factor, BY_OUT_ROW)[:, None], part)

    slot = first_slot + gl.arange(0, ROWS, BY_OUT_ROW)
    channel = gl.arange(0, DIM, gl.SliceLayout(0, OUT))
    out = total * _relabel(1 / mass, BY_OUT_ROW)[:, None] * gl.load(v_scale_ptr + head * DIM + channel)[None, :]
    out += gl.load(v_offset_ptr + head * DIM + channel)[None, :]
    if lists.tail is not None:
        share = _relabel(tail_share(mass / TOP_WEIGHT, level, gl.load(lists.tail_mass + listed)), BY_OUT_ROW)
        out += share[:, None] * (gl.load(lists.tail + listed * DIM + channel)[None, :] - out)
    # Padding repeats a real query, so it stores the same result again.
    out_ptr += gl.load(rows_ptr + slot, slot < slots).to(gl.int64)[:, None] * token_stride + channel[None, :]
    gl.store(out_ptr, out.to(out_ptr.dtype.element_ty), (slot < slots)[:, None])


@gluon.jit
def _product(
    a: gl.base_value, b: gl.shared_memory_descriptor, DTYPE: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.base_value:
    """Start ``a @ b.T``."""
    fresh = gl.full([ROWS, b.shape[0]], 0, DTYPE, LAYOUT)
    return warpgroup_mma(a, b.permute((1, 0)), fresh, use_acc=False, is_async=True)


@gluon.jit
def _relabel(x: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """Return the same registers under another layout's name."""
    return gl.convert_layout(x, LAYOUT, assert_trivial=True)


@gluon.jit
def _first(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    """Reduce columns that are all the same."""
    return a
