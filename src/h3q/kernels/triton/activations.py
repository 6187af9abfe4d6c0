"""Norm or SwiGLU, rotation and quantization of one row to a program."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from h3q.kernels.activations import LARGEST_CODE, MIN_SCALE, Encoding, Operand
from h3q.kernels.elementwise import Norm
from h3q.kernels.triton import elementwise
from h3q.kernels.triton.launch import launch, unit_stride

_MIN_SCALE = tl.constexpr(MIN_SCALE)


def quantize_activations(
    x: Tensor, encoding: Encoding | None, *, norm: Norm | None = None, swiglu: bool = False
) -> Operand:
    x = unit_stride(x)
    rows, width = len(x), x.shape[1] // 2 if swiglu else x.shape[1]
    out = x.new_empty((rows, width), dtype=encoding.dtype if encoding else (norm.shift if norm else x).dtype)
    row_scale = x.new_empty(rows, dtype=torch.float32) if encoding else None
    gain, shift, index, eps = norm or (None, None, None, 0.0)
    block = max(256, triton.next_power_of_2(width))
    launch(
        _encode_kernel, (rows,), x.device,
        x, out, row_scale, gain, shift, index, eps,
        x.stride(0), norm.gain.stride(0) if norm else 0, norm.shift.stride(0) if norm else 0,
        WIDTH=width, BLOCK=block, SWIGLU=swiglu,
        ROTATION=encoding.rotation if encoding else 1,
        LARGEST=LARGEST_CODE[encoding.dtype] if encoding else 0.0,
        num_warps=min(32, max(1, block // 2048)),
    )  # fmt: skip
    return Operand(out, row_scale)


@triton.jit
def _encode_kernel(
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
    # A thread takes 16 neighbours from each quarter of a run of 256 columns. Three of the rotation's four passes then
    # stay in its registers, and the other needs two shuffles.
    place = tl.arange(0, BLOCK)
    run_start = place % (BLOCK // 4) // 64 * 256 + place // (BLOCK // 4) * 64
    columns = tl.max_contiguous(tl.multiple_of(run_start + place % 64, 16), 16)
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
    if row_scale_ptr is not None:
        v = x.to(tl.float32)
        if ROTATION >= 4:
            v = elementwise.butterflies(v, 1)
        if ROTATION >= 16:
            v = elementwise.butterflies(v, 4)
        if ROTATION >= 64:
            v = elementwise.butterflies_across_lanes(v, 16)
            columns = run_start + place // 16 % 2 * 32 + place // 32 % 2 * 16 + place % 16
            columns = tl.max_contiguous(tl.multiple_of(columns, 16), 16)
        if ROTATION >= 256:
            v = elementwise.butterflies(v, BLOCK // 4)
        for digit in tl.static_range(4):
            if 1024 * 4**digit <= ROTATION:
                v = elementwise.butterflies(v, 64 * 4**digit)
        # The rotation's factor is a power of two, so it can wait and go into the row's scale.
        row_scale = tl.div_rn(elementwise.largest(v, 0) * ROTATION**-0.5, LARGEST)
        row_scale = tl.maximum(row_scale, _MIN_SCALE, propagate_nan=tl.PropagateNan.ALL)
        tl.store(row_scale_ptr + row, row_scale)
        v = elementwise.divide(v, row_scale * ROTATION**0.5)
        x = elementwise.round_to_int8(v) if out_ptr.dtype.element_ty == tl.int8 else v.to(out_ptr.dtype.element_ty)
    tl.store(out_ptr + row * WIDTH + columns, x, columns < WIDTH)
