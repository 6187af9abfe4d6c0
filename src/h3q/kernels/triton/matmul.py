"""The GEMM for INT8, FP8 and float operands. Each output sums over K in one fixed order, whatever M and N are."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from h3q.kernels.activations import Operand
from h3q.kernels.backend import backend_for
from h3q.kernels.elementwise import Residual
from h3q.kernels.triton import elementwise
from h3q.kernels.triton.launch import launch
from h3q.kernels.triton.matmul_tile import Epilogue, place, scaled, store

# Tiles are fixed rather than tuned, so that the first run only compiles. Two of these fit 99 KB of shared memory.
_SIDE, _FP32_SIDE, _DEPTH_BYTES, _STAGES = 128, 64, 64, 4


def matmul(
    x: Operand,
    w: Operand,
    dtype: torch.dtype,
    *,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    swiglu: bool = False,
    residual: Residual | None = None,
) -> Tensor:
    a, b = _aligned(x.values), _aligned(w.values)
    # The kernel sees the weight as [parts, n, K]. SwiGLU takes half of each tile from each of its two parts.
    parts = len(b) if b.ndim == 4 else 2 if swiglu else 1
    b = b.view(parts, -1, b.shape[-1])
    w_scale = None if w.scale is None else w.scale.view(parts, -1)
    (m, k), n, out_parts = a.shape, b.shape[1], 1 if swiglu else parts
    out, gate, entry = residual or (a.new_empty((m, out_parts * n), dtype=dtype), None, None)
    bias = None if bias is None else bias.contiguous()
    epilogue = Epilogue(
        (
            x.scale,
            w_scale,
            0 if w_scale is None else w_scale.stride(0),
            bias,
            addend,
            0 if addend is None else parts * n,
        ),
        (out, out.stride(0), gate, 0 if gate is None else gate.stride(0), entry),
    )
    if backend_for(a.device).hopper and a.dtype != torch.float32:
        from h3q.kernels.triton import hopper_matmul

        hopper_matmul.matmul(a, b, epilogue, swiglu)
        return out
    side, depth = _FP32_SIDE if a.dtype == torch.float32 else _SIDE, _DEPTH_BYTES // a.element_size()
    across = out_parts * triton.cdiv(n, side // 2 if swiglu else side)
    launch(
        _matmul_kernel, (triton.cdiv(m, side) * across,), a.device,
        a, b, *epilogue, m, n, k, across, a.stride(0), b.stride(0), b.stride(1),
        SWIGLU=swiglu, EVEN_K=k % depth == 0, SIDE=side, DEPTH=depth, num_warps=4, num_stages=_STAGES,
    )  # fmt: skip
    return out


def _aligned(x: Tensor) -> Tensor:
    """Rows that start on 16 bytes, as both load paths need. Zero padding of K adds nothing to a sum."""
    size = x.element_size()
    if x.shape[-1] * size % 16:
        return F.pad(x.contiguous().view(torch.uint8), (0, -x.shape[-1] * size % 16)).view(x.dtype)
    if x.stride(-1) != 1 or x.data_ptr() % 16 or any(stride * size % 16 or not stride for stride in x.stride()[:-1]):
        return x.clone(memory_format=torch.contiguous_format)
    return x


@triton.jit(do_not_specialize=["m", "across"])
def _matmul_kernel(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    scales: tl.tuple,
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
    row_tile, column_tile = place(tl.program_id(0), tl.cdiv(m, SIDE), across)
    part, first = column_tile // tl.cdiv(n, WIDTH), column_tile % tl.cdiv(n, WIDTH) * WIDTH
    rows, lane, depth = row_tile * SIDE + tl.arange(0, SIDE), tl.arange(0, SIDE), tl.arange(0, DEPTH)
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
        y = scaled(halves[half], scales, rows, half if SWIGLU else part, columns, m, n).to(target[0].dtype.element_ty)
        if SWIGLU and half == 0:
            gate = y
        else:
            store(elementwise.swiglu(gate, y) if SWIGLU else y, target, rows, part, columns, m, n)
