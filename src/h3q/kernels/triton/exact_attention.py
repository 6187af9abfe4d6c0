"""Exact attention on 16-bit inputs, for where cuDNN can't run. Each program takes all the keys, in order."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from h3q.arithmetic import ceil_div
from h3q.kernels.triton.launch import aligned, is_amd, launch

_QUERIES = 128
_KEYS = 64
_WARPS = 8
_STAGES = 3


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Return attention on ``[batch, heads, tokens, head_dim]``, stored token by token as a block wants it."""
    q, k, v = aligned(q), aligned(k), aligned(v)
    batch, heads, queries, head_dim = q.shape
    out = torch.empty((batch, queries, heads, head_dim), dtype=q.dtype, device=q.device).transpose(1, 2)
    launch(
        _exact_attention_kernel, (ceil_div(queries, _QUERIES), heads, batch), q.device,
        q, k, v, out, q.stride()[:3], k.stride()[:3], v.stride()[:3], out.stride()[:3], queries, k.shape[2],
        FACTOR=math.log2(math.e) / math.sqrt(head_dim), DIM=head_dim, QUERIES=_QUERIES, KEYS=_KEYS,
        num_warps=_WARPS, num_stages=1 if is_amd() else _STAGES, enable_reflect_ftz=True,
    )  # fmt: skip
    return out


@triton.jit
def _row_pointers(pointer: tl.tensor, strides: tl.tuple, rows: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """Return pointers to some rows of this program's head."""
    pointer += tl.program_id(2).to(tl.int64) * strides[0] + tl.program_id(1).to(tl.int64) * strides[1]
    return pointer + rows.to(tl.int64)[:, None] * strides[2] + tl.arange(0, DIM)[None, :]


@triton.jit
def _add_keys(
    state: tl.tuple, q: tl.tensor, k: tl.tensor, v: tl.tensor, real: tl.tensor, FACTOR: tl.constexpr
) -> tl.tuple:
    """Add a tile of keys to the running softmax. ``real`` is None for a full tile."""
    total, mass, top = state
    scores = tl.dot(q, tl.trans(k))
    if real is not None:
        scores = tl.where(real[None, :], scores, -float("inf"))
    new_top = tl.maximum(top, tl.max(scores, 1) * FACTOR)
    weights = tl.exp2(tl.fma(scores, FACTOR, -new_top[:, None]))
    factor = tl.exp2(top - new_top)
    mass = tl.fma(mass, factor, tl.sum(weights, 1))
    total = tl.dot(weights.to(v.dtype), v, total * factor[:, None])
    return total, mass, new_top


@triton.jit(do_not_specialize=["queries", "keys"])
def _exact_attention_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    out_ptr: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    out_strides: tl.tuple,
    queries: tl.tensor,
    keys: tl.tensor,
    FACTOR: tl.constexpr,
    DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)
    q = tl.load(_row_pointers(q_ptr, q_strides, tl.minimum(rows, queries - 1), DIM))
    k_ptrs = _row_pointers(k_ptr, k_strides, tl.arange(0, KEYS), DIM)
    v_ptrs = _row_pointers(v_ptr, v_strides, tl.arange(0, KEYS), DIM)

    state = (
        tl.zeros((QUERIES, DIM), tl.float32),
        tl.zeros((QUERIES,), tl.float32),
        tl.full((QUERIES,), -1e30, tl.float32),
    )
    for _ in range(keys // KEYS):
        state = _add_keys(state, q, tl.load(k_ptrs), tl.load(v_ptrs), None, FACTOR)
        k_ptrs += KEYS * k_strides[2]
        v_ptrs += KEYS * v_strides[2]
    if keys % KEYS:
        real = tl.arange(0, KEYS) < keys % KEYS
        k = tl.load(k_ptrs, real[:, None], 0.0)
        v = tl.load(v_ptrs, real[:, None], 0.0)
        state = _add_keys(state, q, k, v, real, FACTOR)

    out = state[0] / state[1][:, None]
    out_ptrs = _row_pointers(out_ptr, out_strides, rows, DIM)
    tl.store(out_ptrs, out.to(out_ptr.dtype.element_ty), (rows < queries)[:, None])
