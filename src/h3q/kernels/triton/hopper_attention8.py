"""8-bit attention for Hopper, in Gluon, with FP8 values.

Three warpgroups take 64 queries each and share every tile of keys, so while one works on its scores the others keep
the tensor cores busy. The weights' codes come from rounding the scores, with no exponential (see
``attention8.TOP_CODE``), and the tensor cores also sum them, by a product with a column of ones.
"""

import torch
import triton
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

from h3q.kernels import attention8
from h3q.kernels.triton import hopper
from h3q.kernels.triton.attention8 import in_stored_order, rescale
from h3q.kernels.triton.attention8_inputs import Inputs, stored_order
from h3q.kernels.triton.launch import launch

ROWS, TILE, TOP_CODE = hopper.WARPGROUP_ROWS, gl.constexpr(attention8.KEY_TILE), gl.constexpr(attention8.TOP_CODE)
GROUPS, STAGES = gl.constexpr(3), gl.constexpr(4)
SUM_COLUMNS = gl.constexpr(8)  # the narrowest product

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


def attend(inputs: Inputs, out: Tensor) -> Tensor:
    batch, heads, queries, head_dim = out.shape
    real = stored_order(torch.arange(inputs.k.shape[1], device=out.device).view(-1, 1, TILE.value) < inputs.keys)
    ones = real.expand(-1, SUM_COLUMNS.value, -1).half().to(inputs.v.dtype).contiguous()
    launch(
        _hopper_attention8_kernel, (triton.cdiv(queries, GROUPS.value * ROWS.value), batch * heads), out.device,
        hopper.tiles_of(inputs.q.flatten(0, 1), ROWS.value, head_dim),
        hopper.tiles_of(inputs.k.flatten(0, 1), TILE.value, head_dim),
        hopper.tiles_of(inputs.v.flatten(0, 2), head_dim, TILE.value),
        hopper.tiles_of(ones.flatten(0, 1), SUM_COLUMNS.value, TILE.value),
        inputs.q_scale, inputs.k_scale, inputs.v_scale, inputs.v_offset, out,
        queries, len(ones), heads, *out.stride()[:3],
        num_warps=4, maxnreg=128, enable_reflect_ftz=True,
    )  # fmt: skip
    return out


@gluon.jit(do_not_specialize=["queries", "tiles", "heads"])
def _hopper_attention8_kernel(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    ones: tma.tensor_descriptor,
    q_scale_ptr: gl.tensor,
    k_scale_ptr: gl.tensor,
    v_scale_ptr: gl.tensor,
    v_offset_ptr: gl.tensor,
    out_ptr: gl.tensor,
    queries: gl.tensor,
    tiles: gl.tensor,
    heads: gl.tensor,
    batch_stride: gl.tensor,
    head_stride: gl.tensor,
    token_stride: gl.tensor,
) -> None:
    DIM: gl.constexpr = q.block_type.shape[1]
    shared = (
        gl.allocate_shared_memory(q.dtype, (GROUPS, ROWS, DIM), q.layout),
        gl.allocate_shared_memory(k.dtype, (STAGES, TILE, DIM), k.layout),
        gl.allocate_shared_memory(v.dtype, (STAGES, DIM, TILE), v.layout),
        gl.allocate_shared_memory(ones.dtype, (STAGES, SUM_COLUMNS, TILE), ones.layout),
        hopper.barriers(1, 1),
        hopper.barriers(STAGES, 1),
        hopper.barriers(STAGES, GROUPS),
    )
    fence_async_shared()
    head, first_row = gl.program_id(1), gl.program_id(0) * GROUPS * ROWS
    head_row = head * gl.cdiv(queries, TILE) * TILE
    scales = q_scale_ptr + head_row, k_scale_ptr + head * tiles, v_scale_ptr + head * DIM, v_offset_ptr + head * DIM
    out_ptr += (head // heads).to(gl.int64) * batch_stride + (head % heads).to(gl.int64) * head_stride
    work = shared, scales, out_ptr, token_stride, first_row, queries, tiles
    gl.warp_specialize(
        [
            (_attend, (work, 0)),
            (_attend, (work, 1)),
            (_attend, (work, 2)),
            (_load, (shared, q, k, v, ones, head_row + first_row, head * tiles, tiles)),
        ],
        [4, 4, 1],
        [160, 160, 24],
    )


@gluon.jit
def _load(
    shared: gl.tuple,
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    ones: tma.tensor_descriptor,
    first_row: gl.tensor,
    first_tile: gl.tensor,
    tiles: gl.tensor,
) -> None:
    q_tiles, k_tiles, v_tiles, one_tiles, q_full, full, empty = shared
    DIM: gl.constexpr = q_tiles.shape[2]
    mbarrier.expect(q_full.index(0), GROUPS * ROWS * DIM)
    for group in gl.static_range(GROUPS):
        hopper.load(q, [first_row + group * ROWS, 0], q_full.index(0), q_tiles.index(group))
    for tile in range(tiles):
        stage = hopper.claim(full, empty, tile, (2 * DIM + SUM_COLUMNS) * TILE)
        hopper.load(k, [(first_tile + tile) * TILE, 0], full.index(stage), k_tiles.index(stage))
        hopper.load(v, [(first_tile + tile) * DIM, 0], full.index(stage), v_tiles.index(stage))
        hopper.load(ones, [tile * SUM_COLUMNS, 0], full.index(stage), one_tiles.index(stage))


@gluon.jit
def _attend(work: gl.tuple, GROUP: gl.constexpr) -> None:
    shared, scales, out_ptr, token_stride, first_row, queries, tiles = work
    q_tiles, k_tiles, v_tiles, one_tiles, q_full, full, empty = shared
    q_scale_ptr, k_scale_ptr, v_scale_ptr, v_offset_ptr = scales
    DIM: gl.constexpr = q_tiles.shape[2]
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TILE, 32])
    OUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, DIM, 32])
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, SUM_COLUMNS, 32])
    BY_ROW: gl.constexpr = gl.SliceLayout(1, SCORES)

    rows = first_row + GROUP * ROWS + gl.arange(0, ROWS, BY_ROW)
    q_scale = gl.load(q_scale_ptr + rows, rows < queries, 0.0)
    total, mass = gl.zeros((ROWS, DIM), gl.float32, OUT), gl.zeros((ROWS,), gl.float32, BY_ROW)
    top = gl.full((ROWS,), -1e30, gl.float32, BY_ROW)
    level = top
    mbarrier.wait(q_full.index(0), 0)
    for tile in range(tiles):
        k_scale = gl.load(k_scale_ptr + tile)
        stage = hopper.filled(full, tile)
        scores = warpgroup_mma_wait(0, [_product(q_tiles.index(GROUP), k_tiles.index(stage), gl.int32, SCORES)])
        scale = q_scale * k_scale
        top, level, factor = rescale(gl.max(scores, 1).to(gl.float32) * scale, top, level)
        codes = in_stored_order(gl.fma(scores.to(gl.float32), scale[:, None], (TOP_CODE - level)[:, None]))
        codes = _as(codes, gl.DotOperandLayout(0, OUT, 4))
        codes = gl.inline_asm_elementwise(_TO_BYTES, "=r,f,f,f,f", [codes], dtype=gl.int8, is_pure=True, pack=4)
        weights = codes.to(gl.float8e4nv, bitcast=True)
        # FP8 tensor cores keep only about 14 bits of a sum, so each tile starts afresh and is added in FP32.
        part = _product(weights, v_tiles.index(stage), gl.float32, OUT)
        sums = _product(_as(weights, gl.DotOperandLayout(0, SUMS, 4)), one_tiles.index(stage), gl.float32, SUMS)
        part, sums = warpgroup_mma_wait(0, [part, sums])
        mass = gl.fma(mass, factor, _as(gl.reduce(sums, 1, _either), BY_ROW))
        mbarrier.arrive(empty.index(stage))
        total = gl.fma(total, _as(factor, gl.SliceLayout(1, OUT))[:, None], part)

    rows = first_row + GROUP * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, OUT))
    channel = gl.arange(0, DIM, gl.SliceLayout(0, OUT))
    out = total * _as(1 / mass, gl.SliceLayout(1, OUT))[:, None] * gl.load(v_scale_ptr + channel)[None, :]
    out += gl.load(v_offset_ptr + channel)[None, :]
    out_ptrs = out_ptr + rows.to(gl.int64)[:, None] * token_stride + channel[None, :]
    gl.store(out_ptrs, out.to(out_ptr.dtype.element_ty), (rows < queries)[:, None])


@gluon.jit
def _product(
    a: gl.base_value, b: gl.shared_memory_descriptor, DTYPE: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.base_value:
    """Start ``a @ b.T``."""
    fresh = gl.full([ROWS, b.shape[0]], 0, DTYPE, LAYOUT)
    return warpgroup_mma(a, b.permute((1, 0)), fresh, use_acc=False, is_async=True)


@gluon.jit
def _as(x: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """The same registers under another layout's name."""
    return gl.convert_layout(x, LAYOUT, assert_trivial=True)


@gluon.jit
def _either(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    """Every column of the sums is the same."""
    return a
