"""Q and K norm with RoPE, in place, for one token's heads to a program."""

import triton
import triton.language as tl
from torch import Tensor

from h3q.kernels.rope import Rotary
from h3q.kernels.triton import steps
from h3q.kernels.triton.launch import launch

_HEADS = 8


def norm_rope_(qkv: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, rotary: Rotary) -> None:
    rows, _, heads, head_dim = qkv.shape
    launch(
        _norm_rope_kernel, (rows * triton.cdiv(heads, _HEADS),), qkv.device,
        qkv, q_weight, k_weight, rotary.cos.contiguous(), rotary.sin.contiguous(), eps, heads,
        PAIRS=rotary.cos.shape[-1], DIM=head_dim, BLOCK=triton.next_power_of_2(head_dim), HEADS=_HEADS, num_warps=2,
    )  # fmt: skip


@triton.jit(do_not_specialize=["heads"])
def _norm_rope_kernel(
    qkv_ptr: tl.tensor,
    q_weight_ptr: tl.tensor,
    k_weight_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    eps: tl.tensor,
    heads: tl.tensor,
    PAIRS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    programs = tl.cdiv(heads, HEADS)
    row = (tl.program_id(0) // programs).to(tl.int64)
    # One flat tile gives every load the same register layout, so nothing goes through shared memory.
    place = tl.arange(0, HEADS * BLOCK)
    head, channel = tl.program_id(0) % programs * HEADS + place // BLOCK, place % BLOCK
    first, turns = channel < PAIRS, channel < 2 * PAIRS
    RUN: tl.constexpr = PAIRS & -PAIRS
    partner = tl.max_contiguous(tl.multiple_of(tl.where(first, channel + PAIRS, channel - PAIRS), RUN), RUN)
    pair = tl.max_contiguous(tl.multiple_of(tl.where(first, channel, channel - PAIRS), RUN), RUN)
    cos = tl.load(cos_ptr + row * PAIRS + pair, turns)
    sin = tl.load(sin_ptr + row * PAIRS + pair, turns) * tl.where(first, -1.0, 1.0)
    inside = (head < heads) & (channel < DIM)
    for part in tl.static_range(2):
        weight_ptr = k_weight_ptr if part else q_weight_ptr
        head_ptr = qkv_ptr + ((row * 3 + part) * heads + head) * DIM
        x = tl.load(head_ptr + channel, inside, 0.0).to(tl.float32)
        other = tl.load(head_ptr + partner, inside & turns).to(tl.float32)
        inverse = steps.inverse_rms(tl.reshape(x, (HEADS, BLOCK)), eps, DIM)
        inverse = tl.reshape(tl.broadcast_to(inverse, (HEADS, BLOCK)), (HEADS * BLOCK,))
        x = x * inverse * tl.load(weight_ptr + channel, channel < DIM).to(tl.float32)
        other = other * inverse * tl.load(weight_ptr + partner, turns).to(tl.float32)
        x = tl.where(turns, x * cos + other * sin, x)
        tl.debug_barrier()  # every partner is read before any is overwritten
        tl.store(head_ptr + channel, x.to(qkv_ptr.dtype.element_ty), inside)
