"""Q and K norm with RoPE, in place, for a few of one token's heads in each program."""

import triton
import triton.language as tl
from torch import Tensor

from h3q.arithmetic import ceil_div
from h3q.kernels.rope import NormRope
from h3q.kernels.triton import elementwise
from h3q.kernels.triton.launch import launch

_HEADS = 8


def norm_rope_(qkv: Tensor, settings: NormRope) -> None:
    """Launch ``rope.norm_rope_``."""
    q_weight, k_weight, eps, rotary = settings
    rows, _, heads, head_dim = qkv.shape
    launch(
        _norm_rope_kernel, (rows * ceil_div(heads, _HEADS),), qkv.device,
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
    head = tl.program_id(0) % programs * HEADS + place // BLOCK
    channel = place % BLOCK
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
    """Load heads, normed, rotated and rounded. ``head_ptr`` is flat, and repeats each head's address ``BLOCK`` times.

    One flat tile gives every load the same register layout, so nothing goes through shared memory.
    """
    SIZE: tl.constexpr = head_ptr.numel
    RUN: tl.constexpr = PAIRS & -PAIRS  # the largest power of two that divides it
    channel = tl.arange(0, SIZE) % BLOCK
    first = channel < PAIRS
    rotates = channel < 2 * PAIRS
    partner = tl.max_contiguous(tl.multiple_of(tl.where(first, channel + PAIRS, channel - PAIRS), RUN), RUN)
    pair = tl.max_contiguous(tl.multiple_of(tl.where(first, channel, channel - PAIRS), RUN), RUN)
    x = tl.load(head_ptr + channel, channel < DIM, 0.0).to(tl.float32)
    inverse = elementwise.inverse_rms(tl.reshape(x, (SIZE // BLOCK, BLOCK)), eps, DIM)
    inverse = tl.reshape(tl.broadcast_to(inverse, (SIZE // BLOCK, BLOCK)), (SIZE,))
    x = x * inverse * tl.load(weight_ptr + channel, channel < DIM).to(tl.float32)
    other = tl.load(head_ptr + partner, rotates).to(tl.float32) * inverse
    other *= tl.load(weight_ptr + partner, rotates).to(tl.float32) * tl.where(first, -1.0, 1.0)
    rotated = x * tl.load(cos_ptr + pair, rotates) + other * tl.load(sin_ptr + pair, rotates)
    return tl.where(rotates, rotated, x).to(head_ptr.dtype.element_ty)
