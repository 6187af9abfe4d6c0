"""The GEMM for INT8, FP8 and float operands. Each output sums over K in one fixed order, whatever M and N are."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from h3q.arithmetic import ceil_div
from h3q.kernels.activations import Operand
from h3q.kernels.backend import Variant
from h3q.kernels.elementwise import Residual
from h3q.kernels.triton import elementwise
from h3q.kernels.triton.launch import aligned, is_amd, launch
from h3q.kernels.triton.matmul_tile import Scaling, Target, locate_tile, scale_sums, store_tile

# Tiles are fixed rather than tuned, so that the first run only compiles. Two of these fit 99 KB of shared memory.
_SIDE = 128
_FP32_SIDE = 64
_DEPTH_BYTES = 64
_STAGES = 4
_AMD_STAGES = 2


def matmul(
    x: Operand,
    w: Operand,
    dtype: torch.dtype,
    *,
    variant: Variant,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    swiglu: bool = False,
    residual: Residual | None = None,
) -> Tensor:
    """Launch ``matmul.matmul``. Operands that the variant doesn't take go to the plain kernel."""
    a = aligned(x.values)
    b = aligned(w.values)
    # The kernels see the weight as [parts, n, K]. SwiGLU takes half of each tile from each of its two parts.
    if b.ndim == 4:
        parts = len(b)
    elif swiglu:
        parts = 2
    else:
        parts = 1
    b = b.view(parts, -1, b.shape[-1])
    n = b.shape[1]

    w_scale = None if w.scale is None else w.scale.view(parts, -1)
    scaling = Scaling(
        x_scale=x.scale,
        w_scale=w_scale,
        w_scale_stride=0 if w_scale is None else w_scale.stride(0),
        bias=None if bias is None else bias.contiguous(),
        addend=addend,
        addend_stride=0 if addend is None else parts * n,
    )
    if residual:
        stream, gate, entry = residual
        target = Target(stream, stream.stride(0), gate, gate.stride(0), entry)
    else:
        out = a.new_empty((len(a), n if swiglu else parts * n), dtype=dtype)
        target = Target(out, out.stride(0), None, 0, None)

    _launcher(variant, a, b)(a, b, scaling, target, swiglu)
    return target.out


def _launcher(variant: Variant, a: Tensor, b: Tensor) -> Callable[[Tensor, Tensor, Scaling, Target, bool], None]:
    """Return the variant's launcher if it takes these operands. Only exact products may choose by shape."""
    if variant == "hopper" and a.dtype != torch.float32:
        from h3q.kernels.triton import hopper_matmul

        return hopper_matmul.multiply
    if variant == "mma":
        from h3q.kernels.triton import mma_matmul

        if mma_matmul.accepts(a, b):
            return mma_matmul.multiply
    return multiply


def multiply(a: Tensor, b: Tensor, scaling: Scaling, target: Target, swiglu: bool) -> None:
    """Launch the plain kernel on ``[M, K]`` and ``[parts, n, K]``."""
    m, k = a.shape
    parts, n, _ = b.shape
    side = _FP32_SIDE if a.dtype == torch.float32 else _SIDE
    depth = _DEPTH_BYTES // a.element_size()
    across = ceil_div(n, side // 2) if swiglu else parts * ceil_div(n, side)
    launch(
        _matmul_kernel, (ceil_div(m, side) * across,), a.device,
        a, b, scaling, target, m, n, k, across, a.stride(0), b.stride(0), b.stride(1),
        SWIGLU=swiglu, EVEN_K=k % depth == 0, SIDE=side, DEPTH=depth,
        num_warps=4, num_stages=_AMD_STAGES if is_amd() else _STAGES,
    )  # fmt: skip


@triton.jit(do_not_specialize=["m", "across"])
def _matmul_kernel(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    scaling: tl.tuple,
    target: tl.tuple,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    across: tl.tensor,
    a_stride: tl.tensor,
    b_part_stride: tl.tensor,
    b_stride: tl.tensor,
    SWIGLU: tl.constexpr,
    EVEN_K: tl.constexpr,
    SIDE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    HALF: tl.constexpr = SIDE // 2
    WIDTH: tl.constexpr = HALF if SWIGLU else SIDE
    row_tile, column_tile = locate_tile(tl.program_id(0), tl.cdiv(m, SIDE), across)
    part = column_tile // tl.cdiv(n, WIDTH)
    first = column_tile % tl.cdiv(n, WIDTH) * WIDTH
    rows = row_tile * SIDE + tl.arange(0, SIDE)
    lane = tl.arange(0, SIDE)
    depth = tl.arange(0, DEPTH)
    a_ptrs = a_ptr + tl.minimum(rows, m - 1).to(tl.int64)[:, None] * a_stride + depth[None, :]
    b_rows = (part + lane // WIDTH).to(tl.int64) * b_part_stride
    b_rows += tl.minimum(first + lane % WIDTH, n - 1).to(tl.int64) * b_stride
    b_ptrs = b_ptr + b_rows[None, :] + depth[:, None]

    total = tl.zeros((SIDE, SIDE), tl.int32 if a_ptr.dtype.element_ty == tl.int8 else tl.float32)
    for start in range(0, k, DEPTH):
        if EVEN_K:
            a, b = tl.load(a_ptrs + start), tl.load(b_ptrs + start)
        else:
            a = tl.load(a_ptrs + start, depth[None, :] < k - start, 0.0)
            b = tl.load(b_ptrs + start, depth[:, None] < k - start, 0.0)
        total = tl.dot(a, b, total, input_precision="ieee", out_dtype=total.dtype)

    # Half a tile at a time keeps the epilogue in registers. For SwiGLU the halves are the gate and the value.
    halves = tl.split(tl.permute(tl.reshape(total, (SIDE, 2, HALF)), (0, 2, 1)))
    for half in tl.static_range(2):
        columns = first + (0 if SWIGLU else half * HALF) + tl.arange(0, HALF)
        y = scale_sums(halves[half], scaling, rows, half if SWIGLU else part, columns, m, n)
        y = y.to(target.out.dtype.element_ty)
        if SWIGLU and half == 0:
            gate = y
        else:
            store_tile(elementwise.swiglu(gate, y) if SWIGLU else y, target, rows, part, columns, m, n)
