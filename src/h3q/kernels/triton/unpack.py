"""Unpacking weights. Codes go through a table, so no card needs FP8 or FP4 hardware."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from h3q.arithmetic import ceil_div
from h3q.kernels.triton import elementwise
from h3q.kernels.triton.launch import launch, unit_stride
from h3q.kernels.unpack import Packed

_BLOCK = 2048


def unpack(packed: Packed, dtype: torch.dtype) -> Tensor:
    """Launch ``unpack.unpack``."""
    codes = unit_stride(packed.codes)
    k = packed.columns
    out = codes.new_empty((len(codes), k), dtype=dtype)
    launch(
        _unpack_kernel, (len(codes), ceil_div(k, _BLOCK)), codes.device,
        codes, packed.levels, packed.scale, packed.column_scale, out, k, codes.stride(0), *packed.scale.stride(),
        BITS=packed.bits, RUN=packed.run if packed.run < k else 0, EVEN_IS_HIGH=packed.even_is_high, BLOCK=_BLOCK,
    )  # fmt: skip
    return out


@triton.jit
def _unpack_kernel(
    codes_ptr: tl.tensor,
    levels_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    column_scale_ptr: tl.tensor,
    out_ptr: tl.tensor,
    k: tl.tensor,
    codes_stride: tl.tensor,
    scale_row_stride: tl.tensor,
    scale_run_stride: tl.tensor,
    BITS: tl.constexpr,
    RUN: tl.constexpr,
    EVEN_IS_HIGH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Unpack a stretch of one row. ``RUN`` is 0 if the whole row has one scale."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < k
    codes_ptr += row * codes_stride
    if BITS == 8:
        code = tl.load(codes_ptr + columns, inside, 0).to(tl.int32)
    else:
        pair = tl.load(codes_ptr + columns // 2, inside, 0).to(tl.int32)
        code = (pair >> (4 * ((columns % 2) ^ EVEN_IS_HIGH))) & 15
        if BITS == 6:
            top = tl.load(codes_ptr + k // 2 + columns // 4, inside, 0).to(tl.int32)
            code |= ((top >> (2 * (columns % 4))) & 3) << 4
    scale_ptr += row * scale_row_stride
    scale = tl.load(scale_ptr + columns // RUN * scale_run_stride, inside) if RUN else tl.load(scale_ptr)
    values = tl.load(levels_ptr + code) * scale
    if column_scale_ptr is not None:
        values *= tl.load(column_scale_ptr + columns, inside)
    if out_ptr.dtype.element_ty == tl.int8:
        values = elementwise.round_to_int8(tl.minimum(tl.maximum(values, -127.0), 127.0))
    tl.store(out_ptr + row * k + columns, values.to(out_ptr.dtype.element_ty), inside)
