"""The steps that Hopper's dense and sparse 8-bit attention share. Their weights and values are FP8.

The weights' codes come from rounding the scores, with no exponential (see ``attention8.TOP_CODE``). The tensor cores
also sum them, by a product with a column of ones.
"""

from typing import Any

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from h3q.kernels import attention8
from h3q.kernels.triton import hopper
from h3q.kernels.triton.attention8_inputs import Inputs, stored_order
from h3q.kernels.triton.softmax import in_stored_order

ROWS = hopper.WARPGROUP_ROWS
TOP_CODE = gl.constexpr(attention8.TOP_CODE)
TOP_WEIGHT = gl.constexpr(attention8.TOP_WEIGHT[torch.float8_e4m3fn])
SUM_COLUMNS = gl.constexpr(8)  # the narrowest product
SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, SUM_COLUMNS.value, 32]))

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


def descriptors(inputs: Inputs) -> tuple[Any, ...]:
    """Return the TMA descriptors of Q, K, V and the columns of ones, which hold a zero for each slot of padding."""
    head_dim = inputs.q.shape[-1]
    tile = inputs.keys.rows.shape[1]
    ones = stored_order(inputs.keys.real).half().to(inputs.v.dtype).repeat(1, SUM_COLUMNS.value).view(-1, tile)
    return (
        hopper.tiles_of(inputs.q.flatten(0, 1), ROWS.value, head_dim),
        hopper.tiles_of(inputs.k.flatten(0, 1), tile, head_dim),
        hopper.tiles_of(inputs.v.flatten(0, 2), head_dim, tile),
        hopper.tiles_of(ones, SUM_COLUMNS.value, tile),
    )


@gluon.jit
def product(
    a: gl.base_value, b: gl.shared_memory_descriptor, DTYPE: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.base_value:
    """Start ``a @ b.T``."""
    fresh = gl.full([ROWS, b.shape[0]], 0, DTYPE, LAYOUT)
    return warpgroup_mma(a, b.permute((1, 0)), fresh, use_acc=False, is_async=True)


@gluon.jit
def to_weights(scores: gl.tensor, scale: gl.tensor, shift: gl.tensor, OUT: gl.constexpr) -> gl.tensor:
    """Return the FP8 weights whose codes are ``scores * scale + shift``, as the operand of a product with V."""
    codes = in_stored_order(gl.fma(scores.to(gl.float32), scale[:, None], shift[:, None]))
    codes = relabel(codes, gl.DotOperandLayout(0, OUT, 4))
    codes = gl.inline_asm_elementwise(_TO_BYTES, "=r,f,f,f,f", [codes], dtype=gl.int8, is_pure=True, pack=4)
    return codes.to(gl.float8e4nv, bitcast=True)


@gluon.jit
def for_summing(weights: gl.tensor) -> gl.tensor:
    """Return the weights as the operand of a product with the columns of ones."""
    return relabel(weights, gl.DotOperandLayout(0, SUMS, 4))


@gluon.jit
def accumulate(total: gl.tensor, mass: gl.tensor, factor: gl.tensor, part: gl.tensor, sums: gl.tensor) -> gl.tuple:
    """Rescale the running output and mass, and add a step's.

    FP8 tensor cores keep only about 14 bits of a sum, so each step starts afresh and is added here in FP32.
    """
    BY_ROW: gl.constexpr = mass.type.layout
    BY_OUT_ROW: gl.constexpr = gl.SliceLayout(1, total.type.layout)
    mass = gl.fma(mass, factor, relabel(gl.reduce(sums, 1, _first), BY_ROW))
    total = gl.fma(total, relabel(factor, BY_OUT_ROW)[:, None], part)
    return total, mass


@gluon.jit
def output(total: gl.tensor, mass: gl.tensor, scales: gl.tuple, head: gl.tensor) -> gl.tensor:
    """Return the weighted mean of the values, with V's scale and offset applied."""
    OUT: gl.constexpr = total.type.layout
    BY_OUT_ROW: gl.constexpr = gl.SliceLayout(1, OUT)
    DIM: gl.constexpr = total.shape[1]
    _, _, v_scale_ptr, v_offset_ptr = scales
    channel = head * DIM + gl.arange(0, DIM, gl.SliceLayout(0, OUT))
    out = total * relabel(1 / mass, BY_OUT_ROW)[:, None] * gl.load(v_scale_ptr + channel)[None, :]
    return out + gl.load(v_offset_ptr + channel)[None, :]


@gluon.jit
def relabel(x: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """Return the same registers under another layout's name."""
    return gl.convert_layout(x, LAYOUT, assert_trivial=True)


@gluon.jit
def _first(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    """Reduce columns that are all the same."""
    return a
