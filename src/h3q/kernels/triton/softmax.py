"""The steps of the running softmax that all the 8-bit attention kernels share."""

import math

import torch
import triton
import triton.language as tl

from h3q.kernels import attention8

BITS_PER_STEP = tl.constexpr(1 / attention8.STEPS_PER_BIT)
LOWEST = tl.constexpr(attention8.MASKED_SCORE)
INT8_TOP_WEIGHT = tl.constexpr(attention8.TOP_WEIGHT[torch.int8])
_INT8_TOP_BITS = tl.constexpr(math.log2(attention8.TOP_WEIGHT[torch.int8]))
_REACH = tl.constexpr(attention8.REACH)


@triton.jit
def rescale(best: tl.tensor, top: tl.tensor, level: tl.tensor) -> tl.tuple:
    """Move a row's sums to the level of a tile's ``best`` score. Returns the new top and level, and the sums' factor.

    Keeping the sums in the units of the latest tile lets each tile use the whole range of its codes at no extra cost.
    """
    top = tl.maximum(top, best)
    new_level = tl.maximum(best, top - _REACH, propagate_nan=tl.PropagateNan.ALL)
    return top, new_level, tl.exp2((level - new_level) * BITS_PER_STEP)


@triton.jit
def int8_shift(bits: tl.tensor, level: tl.tensor) -> tl.tensor:
    """Return what is added to a score in bits, so that a key at ``level`` gets the top weight.

    ``bits`` is the worth of one unit of the integer scores. Rounding moves the result by up to a unit, so where a unit
    is large, one is added: the best key's weight then saturates, where it might have vanished.
    """
    return level * -BITS_PER_STEP + _INT8_TOP_BITS + tl.where(bits > 1, bits, 0.0)


@triton.jit
def tail_share(mass: tl.tensor, level: tl.tensor, tail_mass: tl.tensor) -> tl.tensor:
    """Return the part of each row's attention that goes to the pooled tiles. A key at ``level`` has a mass of one."""
    return 1 / (1 + mass * tl.exp2(level * BITS_PER_STEP - tail_mass))


@triton.jit
def in_stored_order(weights: tl.tensor) -> tl.tensor:
    """Reorder the keys as ``attention8_inputs.stored_order`` does. On NVIDIA's GPUs it only renames registers."""
    ROWS: tl.constexpr = weights.shape[0]
    TILE: tl.constexpr = weights.shape[1]
    return weights.reshape(ROWS, TILE // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(ROWS, TILE)
