"""Q and K norm with RoPE, in place, for one token's heads to a program."""

import triton
import triton.language as tl
from torch import Tensor

from h3q.kernels.rope import NormRope
from h3q.kernels.triton import elementwise
from h3q.kernels.triton.launch import launch

_HEADS = 8


def norm_rope_(qkv: Tensor, turn: NormRope) -> None:
    q_weight, k_weight, eps, rotary = turn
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
    place = tl.arange(0, HEADS * BLOCK)
    head, channel = tl.program_id(0) % programs * HEADS + place // BLOCK, place % BLOCK
    for part in tl.static_range(2):
        head_ptr = qkv_ptr + ((row * 3 + part) * heads + tl.minimum(head, heads - 1)) * DIM
        weight_ptr = k_weight_ptr if part else q_weight_ptr
        x = _norm_rope(head_ptr, weight_ptr, cos_ptr + row * PAIRS, sin_ptr + row * PAIRS, eps, PAIRS, DIM, BLOCK)
        tl.debug_barrier()  # every partner is read before any is overwritten
        tl.store(head_ptr + channel, x, (head < heads) & (channel < DIM))


@triton.jit
def _norm_rope(
    head_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    eps: tl.tensor,
    PAIRS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Load heads, normed, turned and rounded. ``head_ptr`` is flat, and repeats each head's address ``BLOCK`` times.

    One flat tile gives every load the same register layout, so nothing goes through shared memory.
    """
    SIZE: tl.constexpr = head_ptr.numel
    RUN: tl.constexpr = PAIRS & -PAIRS
    channel = tl.arange(0, SIZE) % BLOCK
    first, turns = channel < PAIRS, channel < 2 * PAIRS
    partner = tl.max_contiguous(tl.multiple_of(tl.where(first, channel + PAIRS, channel - PAIRS), RUN), RUN)
    pair = tl.max_contiguous(tl.multiple_of(tl.where(first, channel, channel - PAIRS), RUN), RUN)
    x = tl.load(head_ptr + channel, channel < DIM, 0.0).to(tl.float32)
    inverse = elementwise.inverse_rms(tl.reshape(x, (SIZE // BLOCK, BLOCK)), eps, DIM)
    inverse = tl.reshape(tl.broadcast_to(inverse, (SIZE // BLOCK, BLOCK)), (SIZE,))
    x = x * inverse * tl.load(weight_ptr + channel, channel < DIM).to(tl.float32)
    other = tl.load(head_ptr + partner, turns).to(tl.float32) * inverse
    other *= tl.load(weight_ptr + partner, turns).to(tl.float32) * tl.where(first, -1.0, 1.0)
    turned = x * tl.load(cos_ptr + pair, turns) + other * tl.load(sin_ptr + pair, turns)
    return tl.where(turns, turned, x).to(head_ptr.dtype.element_ty)
