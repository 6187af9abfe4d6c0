"""The GEMM for INT8, FP8 and float operands. Each output sums over K in one fixed order, whatever M and N are."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from h3q.kernels.backend import backend_for
from h3q.kernels.encode import Operand
from h3q.kernels.steps import Residual
from h3q.kernels.triton import steps
from h3q.kernels.triton.launch import launch


class Tile(NamedTuple):
    rows: int
    columns: int
    depth_bytes: int
    warps: int
    stages: int
    group: int  # row tiles that walk the weight together, sharing it in the L2 cache


# Fixed rather than tuned, so that the first run only compiles. The portable tile fits 99 KB of shared memory twice.
HOPPER_TILE = Tile(128, 128, 128, warps=4, stages=3, group=32)
PORTABLE_TILE = Tile(128, 128, 64, warps=4, stages=4, group=16)
FP32_TILE = Tile(64, 64, 64, warps=4, stages=2, group=16)


def matmul(
    x: Operand,
    w: Operand,
    dtype: torch.dtype,
    *,
    bias: Tensor | None = None,
    swiglu: bool = False,
    residual: Residual | None = None,
) -> Tensor:
    a, b = _aligned(x.values), _aligned(w.values)
    # The kernel sees the weight as [parts, n, K]. SwiGLU takes half of each tile from each of its two parts.
    parts = len(b) if b.ndim == 4 else 2 if swiglu else 1
    b = b.view(parts, -1, b.shape[-1])
    w_scale = None if w.scale is None else w.scale.view(parts, -1)
    (m, k), n = a.shape, b.shape[1]
    tma = backend_for(a.device).tma and a.dtype != torch.float32
    tile = HOPPER_TILE if tma else FP32_TILE if a.dtype == torch.float32 else PORTABLE_TILE
    depth = tile.depth_bytes // a.element_size()
    tile_parts, out_parts = (2, 1) if swiglu else (1, parts)
    tile_n = tile.columns // tile_parts
    out, gate, index = residual or (a.new_empty((m, out_parts * n), dtype=dtype), None, None)
    launch(
        _matmul_kernel, (triton.cdiv(m, tile.rows) * triton.cdiv(n, tile_n) * out_parts,), a.device,
        TensorDescriptor.from_tensor(a, [tile.rows, depth]) if tma else a,
        TensorDescriptor.from_tensor(b, [tile_parts, tile_n, depth]) if tma else b,
        out, x.scale, w_scale, None if bias is None else bias.contiguous(), gate, index,
        m, n, k, out_parts, a.stride(0), b.stride(0), b.stride(1), 0 if w_scale is None else w_scale.stride(0),
        out.stride(0), 0 if gate is None else gate.stride(0),
        TMA=tma, SWIGLU=swiglu, EVEN_K=k % depth == 0, INTEGER=a.dtype == torch.int8,
        BM=tile.rows, BN=tile.columns, BK=depth, GROUP=tile.group, num_warps=tile.warps, num_stages=tile.stages,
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


@triton.jit(do_not_specialize=["m", "out_parts"])
def _matmul_kernel(
    a: tl.tensor,
    b: tl.tensor,
    out_ptr: tl.tensor,
    a_scale_ptr: tl.tensor,
    b_scale_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    index_ptr: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    out_parts: tl.tensor,
    a_stride: tl.tensor,
    b_part_stride: tl.tensor,
    b_stride: tl.tensor,
    b_scale_stride: tl.tensor,
    out_stride: tl.tensor,
    gate_stride: tl.tensor,
    TMA: tl.constexpr,
    SWIGLU: tl.constexpr,
    EVEN_K: tl.constexpr,
    INTEGER: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    HALF: tl.constexpr = BN // 2
    TILE_N: tl.constexpr = HALF if SWIGLU else BN
    part_tiles = tl.cdiv(n, TILE_N)
    group_tiles = GROUP * part_tiles * out_parts
    first_tile = tl.program_id(0) // group_tiles * GROUP
    group_rows = tl.minimum(tl.cdiv(m, BM) - first_tile, GROUP)
    place = tl.program_id(0) % group_tiles
    row0 = (first_tile + place % group_rows) * BM
    part = place // group_rows // part_tiles
    column0 = place // group_rows % part_tiles * TILE_N
    rows = row0 + tl.arange(0, BM)
    safe_rows = tl.minimum(rows, m - 1).to(tl.int64)

    total = tl.zeros((BM, BN), tl.int32 if INTEGER else tl.float32)
    if TMA:
        for start in range(0, k, BK):
            b_tile = tl.reshape(b.load([part, column0, start]), (BN, BK))
            total = tl.dot(a.load([row0, start]), b_tile.T, total, out_dtype=total.dtype)
    else:
        depth, lane = tl.arange(0, BK), tl.arange(0, BN)
        b_rows = (part + lane // TILE_N).to(tl.int64) * b_part_stride
        b_rows += tl.minimum(column0 + lane % TILE_N, n - 1).to(tl.int64) * b_stride
        a_ptrs = a + safe_rows[:, None] * a_stride + depth[None, :]
        b_ptrs = b + b_rows[None, :] + depth[:, None]
        for start in range(0, k, BK):
            if EVEN_K:
                a_tile, b_tile = tl.load(a_ptrs + start), tl.load(b_ptrs + start)
            else:
                a_tile = tl.load(a_ptrs + start, depth[None, :] < k - start, 0.0)
                b_tile = tl.load(b_ptrs + start, depth[:, None] < k - start, 0.0)
            total = tl.dot(a_tile, b_tile, total, input_precision="ieee", out_dtype=total.dtype)

    # Half a tile at a time keeps the epilogue in registers. For SwiGLU the halves are the gate and the value.
    halves = tl.split(tl.permute(tl.reshape(total, (BM, 2, HALF)), (0, 2, 1)))
    for half in tl.static_range(2):
        weight_part = half if SWIGLU else part
        columns = column0 + (0 if SWIGLU else half * HALF) + tl.arange(0, HALF)
        y = halves[half].to(tl.float32)
        if a_scale_ptr is not None:
            b_scale = tl.load(b_scale_ptr + weight_part * b_scale_stride + columns, columns < n, 0.0)
            y *= tl.load(a_scale_ptr + safe_rows)[:, None] * b_scale[None, :]
        if bias_ptr is not None:
            y += tl.load(bias_ptr + weight_part * n + columns, columns < n, 0.0).to(tl.float32)[None, :]
        y = y.to(out_ptr.dtype.element_ty)
        if SWIGLU and half == 0:
            gate = y
        else:
            if SWIGLU:
                y = steps.swiglu(gate, y)
            out_ptrs = out_ptr + safe_rows[:, None] * out_stride + (part * n + columns)[None, :]
            inside = (rows < m)[:, None] & (columns < n)[None, :]
            if gate_ptr is not None:
                entry = tl.load(index_ptr + safe_rows).to(tl.int64)
                factor = tl.load(gate_ptr + entry[:, None] * gate_stride + columns[None, :], inside).to(tl.float32)
                y = (tl.load(out_ptrs, inside).to(tl.float32) + factor * y.to(tl.float32)).to(y.dtype)
            tl.store(out_ptrs, y, inside)
