"""Norm or SwiGLU, then rotation and quantization. Each program takes one row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from h3q.kernels.activations import LARGEST_CODE, MIN_SCALE, Encoding, Operand
from h3q.kernels.elementwise import Norm
from h3q.kernels.triton import elementwise
from h3q.kernels.triton.launch import launch, unit_stride

_MIN_SCALE = tl.constexpr(MIN_SCALE)
_SMALLEST_BLOCK = 256
_COLUMNS_PER_WARP = 2048
_MOST_WARPS = 32


def quantize_activations(
    x: Tensor, encoding: Encoding | None, *, norm: Norm | None = None, swiglu: bool = False
) -> Operand:
    """Launch ``activations.quantize_activations``."""
    x = unit_stride(x)
    rows = len(x)
    width = x.shape[1] // 2 if swiglu else x.shape[1]
    float_dtype = norm.shift.dtype if norm else x.dtype
    out = x.new_empty((rows, width), dtype=encoding.dtype if encoding else float_dtype)
    row_scale = x.new_empty(rows, dtype=torch.float32) if encoding else None
    gain, shift, index, eps = norm or (None, None, None, 0.0)
    block = row_block(width)
    launch(
        _quantize_kernel, (rows,), x.device,
        x, out, row_scale, gain, shift, index, eps,
        x.stride(0), norm.gain.stride(0) if norm else 0, norm.shift.stride(0) if norm else 0,
        WIDTH=width, BLOCK=block, SWIGLU=swiglu,
        ROTATION=encoding.rotation if encoding else 1,
        LARGEST=LARGEST_CODE[encoding.dtype] if encoding else 0.0,
        num_warps=row_warps(block),
    )  # fmt: skip
    return Operand(out, row_scale)


def row_block(width: int) -> int:
    """Return the padded width of a row that one program holds."""
    return max(_SMALLEST_BLOCK, int(triton.next_power_of_2(width)))


def row_warps(block: int) -> int:
    """Return the number of warps that hold a padded row."""
    return min(_MOST_WARPS, max(1, block // _COLUMNS_PER_WARP))


@triton.jit
def _quantize_kernel(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    row_scale_ptr: tl.tensor,
    gain_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    index_ptr: tl.tensor,
    eps: tl.tensor,
    x_stride: tl.tensor,
    gain_stride: tl.tensor,
    shift_stride: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    SWIGLU: tl.constexpr,
    ROTATION: tl.constexpr,
    LARGEST: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = row_columns(BLOCK)
    inside = columns < WIDTH
    x = tl.load(x_ptr + row * x_stride + columns, inside, 0.0)
    if SWIGLU:
        x = elementwise.swiglu(x, tl.load(x_ptr + row * x_stride + WIDTH + columns, inside, 0.0))
    if gain_ptr is not None:
        entry = tl.load(index_ptr + row).to(tl.int64)
        wide = x.to(tl.float32)
        in_order = tl.reshape(tl.permute(tl.reshape(wide, (4, BLOCK // 256, 64)), (1, 0, 2)), (1, BLOCK))
        wide *= tl.reshape(elementwise.inverse_rms(in_order, eps, WIDTH), ())
        wide *= tl.load(gain_ptr + entry * gain_stride + columns, inside, 0.0)
        shift = tl.load(shift_ptr + entry * shift_stride + columns, inside, 0.0)
        x = (wide + shift.to(tl.float32)).to(shift.dtype)
    if row_scale_ptr is None:
        tl.store(out_ptr + row * WIDTH + columns, x, inside)
    else:
        store_quantized(x.to(tl.float32), out_ptr + row * WIDTH, row_scale_ptr + row, WIDTH, ROTATION, LARGEST)


@triton.jit
def row_columns(BLOCK: tl.constexpr, SWAPPED: tl.constexpr = False) -> tl.tensor:
    """Return a row's columns in the order in which a program holds them.

    A thread takes 16 neighbours from each quarter of a group of 256 columns. Three of the rotation's four passes then
    stay in its registers. The other needs two shuffles, and leaves the middle two of each four sixteens ``SWAPPED``.
    """
    place = tl.arange(0, BLOCK)
    quarter_start = place % (BLOCK // 4) // 64 * 256 + place // (BLOCK // 4) * 64
    if SWAPPED:
        columns = quarter_start + place // 16 % 2 * 32 + place // 32 % 2 * 16 + place % 16
    else:
        columns = quarter_start + place % 64
    return tl.max_contiguous(tl.multiple_of(columns, 16), 16)


@triton.jit
def store_quantized(
    values: tl.tensor,
    codes_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    ROTATION: tl.constexpr,
    LARGEST: tl.constexpr,
) -> None:
    """Rotate and quantize one FP32 row in the order of ``row_columns``, and store its codes and scale."""
    BLOCK: tl.constexpr = values.numel
    if ROTATION >= 4:
        values = elementwise.butterflies(values, 1)
    if ROTATION >= 16:
        values = elementwise.butterflies(values, 4)
    if ROTATION >= 64:
        values = elementwise.butterflies_across_lanes(values, 16)
    if ROTATION >= 256:
        values = elementwise.butterflies(values, BLOCK // 4)
    for digit in tl.static_range(4):
        if 1024 * 4**digit <= ROTATION:
            values = elementwise.butterflies(values, 64 * 4**digit)
    # The rotation's factor is a power of two, so it can wait and go into the row's scale.
    scale = tl.div_rn(elementwise.largest(values, 0) * ROTATION**-0.5, LARGEST)
    scale = tl.maximum(scale, _MIN_SCALE, propagate_nan=tl.PropagateNan.ALL)
    tl.store(scale_ptr, scale)
    values = elementwise.divide(values, scale * ROTATION**0.5)
    columns = row_columns(BLOCK, ROTATION >= 64)
    tl.store(codes_ptr + columns, elementwise.to_codes(values, codes_ptr.dtype.element_ty), columns < WIDTH)
