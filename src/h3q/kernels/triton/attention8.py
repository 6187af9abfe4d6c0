"""8-bit attention in plain Triton, with INT8 values, for every card but Hopper."""

import triton
import triton.language as tl
from torch import Tensor

from h3q.kernels import attention8
from h3q.kernels.triton import steps
from h3q.kernels.triton.attention8_inputs import Inputs
from h3q.kernels.triton.launch import launch

_QUERIES = attention8.KEY_TILE  # a program's rows, which the padding of Q then covers
_REACH, _BITS_PER_STEP = tl.constexpr(attention8.REACH), tl.constexpr(1 / attention8.STEPS_PER_BIT)


def attend(inputs: Inputs, out: Tensor) -> Tensor:
    batch, heads, queries, head_dim = out.shape
    launch(
        _attention8_kernel, (triton.cdiv(queries, _QUERIES), batch * heads), out.device,
        *inputs, out, queries, heads, *out.stride()[:3],
        DIM=head_dim, ROWS=_QUERIES, TILE=attention8.KEY_TILE, num_warps=8, num_stages=3, enable_reflect_ftz=True,
    )  # fmt: skip
    return out


@triton.jit
def rescale(best: tl.tensor, top: tl.tensor, level: tl.tensor) -> tl.tuple:
    """Move a row's sums to the level of a tile's ``best`` score. Returns the new top and level, and the sums' factor.

    Keeping the sums in the units of the latest tile lets each tile use the whole range of its codes at no extra cost.
    """
    top = tl.maximum(top, best)
    new_level = tl.maximum(best, top - _REACH, propagate_nan=tl.PropagateNan.ALL)
    return top, new_level, tl.exp2((level - new_level) * _BITS_PER_STEP)


@triton.jit
def in_stored_order(weights: tl.tensor) -> tl.tensor:
    """``attention8_inputs.stored_order``. It only renames registers."""
    ROWS: tl.constexpr = weights.shape[0]
    TILE: tl.constexpr = weights.shape[1]
    return weights.reshape(ROWS, TILE // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(ROWS, TILE)


@triton.jit
def _add_tile(
    state: tl.tuple, q: tl.tensor, scale: tl.tensor, k_ptrs: tl.tensor, v_ptrs: tl.tensor, real: tl.tensor
) -> tl.tuple:
    total, mass, top, level = state
    scores = tl.dot(q, tl.load(k_ptrs))
    top, level, factor = rescale(tl.max(scores, 1).to(tl.float32) * scale, top, level)
    shift = 6.988684686772166 - level * _BITS_PER_STEP  # log2(127)
    weights = tl.exp2(tl.fma(scores.to(tl.float32), (scale * _BITS_PER_STEP)[:, None], shift[:, None]))
    mass = mass * factor + tl.sum(weights if real is None else tl.where(real[None, :], weights, 0.0), 1)
    part = tl.dot(in_stored_order(steps.round_to_int8(tl.minimum(weights, 127.0))), tl.load(v_ptrs))
    return tl.fma(total, factor[:, None], part.to(tl.float32)), mass, top, level


@triton.jit(do_not_specialize=["keys", "queries", "heads"])
def _attention8_kernel(
    q_ptr: tl.tensor,
    q_scale_ptr: tl.tensor,
    k_ptr: tl.tensor,
    k_scale_ptr: tl.tensor,
    v_ptr: tl.tensor,
    v_scale_ptr: tl.tensor,
    v_offset_ptr: tl.tensor,
    keys: tl.tensor,
    out_ptr: tl.tensor,
    queries: tl.tensor,
    heads: tl.tensor,
    batch_stride: tl.tensor,
    head_stride: tl.tensor,
    token_stride: tl.tensor,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    head, last = tl.program_id(1).to(tl.int64), tl.cdiv(keys, TILE) - 1
    rows, key, channel = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, TILE), tl.arange(0, DIM)
    stored_rows = head * tl.num_programs(0) * ROWS + rows
    q, q_scale = tl.load(q_ptr + stored_rows[:, None] * DIM + channel[None, :]), tl.load(q_scale_ptr + stored_rows)
    k_scale_ptr += head * (last + 1)
    k_ptrs = k_ptr + head * (last + 1) * TILE * DIM + key[None, :] * DIM + channel[:, None]
    v_ptrs = v_ptr + head * (last + 1) * TILE * DIM + channel[None, :] * TILE + key[:, None]

    lowest = tl.full((ROWS,), -1e30, tl.float32)
    state = tl.zeros((ROWS, DIM), tl.float32), tl.zeros((ROWS,), tl.float32), lowest, lowest
    for tile in range(last):
        start = tile * TILE * DIM
        state = _add_tile(state, q, q_scale * tl.load(k_scale_ptr + tile), k_ptrs + start, v_ptrs + start, None)
    start, real = last * TILE * DIM, last * TILE + key < keys
    total, mass, _, _ = _add_tile(state, q, q_scale * tl.load(k_scale_ptr + last), k_ptrs + start, v_ptrs + start, real)

    out = total / mass[:, None] * tl.load(v_scale_ptr + head * DIM + channel)[None, :]
    out += tl.load(v_offset_ptr + head * DIM + channel)[None, :]
    out_ptr += head // heads * batch_stride + head % heads * head_stride + rows.to(tl.int64)[:, None] * token_stride
    tl.store(out_ptr + channel[None, :], out.to(out_ptr.dtype.element_ty), (rows < queries)[:, None])
