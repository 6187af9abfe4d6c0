"""Scoring tiles against one another, and listing for each tile of queries the units of keys that it sees."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from h3q.arithmetic import ceil_div
from h3q.kernels.attention8 import MASKED_SCORE
from h3q.kernels.routing import VARIANCE_FLOOR, Pattern
from h3q.kernels.triton.launch import is_amd, launch
from h3q.kernels.triton.summaries import Summary

_VARIANCE_FLOOR = tl.constexpr(VARIANCE_FLOOR)
_MASKED = tl.constexpr(MASKED_SCORE)
_QUERY_TILES = 64  # that a program scores
_KEY_TILES = 32  # that it takes at a time
_TILES_PER_WARP = 512
_MOST_WARPS = 32


class Lists(NamedTuple):
    """The units of keys that each tile of queries sees."""

    units: Tensor  # [heads, tiles, all units], of which the first `counts` are filled
    counts: Tensor  # [heads, tiles]
    tail: Tensor | None  # Sol-Attn's `Route.pooled` and `Route.log_mass`
    tail_mass: Tensor | None


NO_LISTS = Lists._make([None] * len(Lists._fields))  # what a dense kernel gets


def route(q_means: Tensor, summary: Summary, pattern: Pattern) -> tuple[Lists, Tensor]:
    """Choose the tiles. Returns their lists, and ``Route.pooled``."""
    heads, count, head_dim = q_means.shape
    units = pattern.units
    scores = q_means.new_empty((heads, count, count))
    pooled = torch.empty_like(q_means)
    log_mass = q_means.new_empty((heads, count)) if pattern.is_sol else None
    launch(
        _scores_kernel, (ceil_div(count, _QUERY_TILES), heads), q_means.device,
        q_means, summary.k_means, summary.v_means, summary.k_centre, summary.k_variance, pattern.tiles.sizes,
        scores, pooled, log_mass, count, pattern.dense, float(pattern.tau),
        FACTOR=math.log2(math.e) / math.sqrt(head_dim), DIM=head_dim, ROWS=_QUERY_TILES, STEP=_KEY_TILES,
        PRECISION="ieee" if is_amd() else "tf32x3", num_warps=4, num_stages=1,
    )  # fmt: skip
    listed = units.sizes.new_empty((heads, count, len(units.sizes)))
    counts = units.sizes.new_empty((heads, count))
    block = max(_TILES_PER_WARP, triton.next_power_of_2(count))
    launch(
        _lists_kernel, (count, heads), q_means.device,
        scores, pattern.regions, units.sizes, listed, counts, count, pattern.dense,
        0 if pattern.regions is None else len(pattern.regions),
        PARTS=len(units.sizes) // count, BLOCK=block, num_warps=min(_MOST_WARPS, block // _TILES_PER_WARP),
    )  # fmt: skip
    return Lists(listed, counts, pooled if pattern.is_sol else None, log_mass), pooled


@triton.jit(do_not_specialize=["count", "dense"])
def _scores_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    centre_ptr: tl.tensor,
    variance_ptr: tl.tensor,
    sizes_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    pooled_ptr: tl.tensor,
    log_mass_ptr: tl.tensor,
    count: tl.tensor,
    dense: tl.tensor,
    tau: tl.tensor,
    FACTOR: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Score tiles against one another, and attend among their means.

    Sol-Attn, which has a ``log_mass``, also chooses here, and stores 1 or 0 in place of each score.
    """
    head = tl.program_id(1).to(tl.int64)
    channel = tl.arange(0, DIM)[None, :]
    query = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), count - 1)
    row = head * count + query
    q = tl.load(q_ptr + row[:, None] * DIM + channel) * FACTOR
    centre = tl.load(centre_ptr + head * DIM + channel)
    least = tau * tl.sqrt(tl.sum(q * q * tl.load(variance_ptr + head * DIM + channel), 1) + _VARIANCE_FLOOR)
    total = tl.zeros((ROWS, DIM), tl.float32)
    mass = tl.zeros((ROWS,), tl.float32)
    top = tl.full((ROWS,), _MASKED, tl.float32)
    for start in range(0, count, STEP):
        key = start + tl.arange(0, STEP)
        inside = key < count
        places = (head * count + tl.minimum(key, count - 1))[:, None] * DIM + channel
        scores = tl.dot(q, tl.trans(tl.load(k_ptr + places) - centre), input_precision=PRECISION)
        stored = scores
        if log_mass_ptr is not None:
            chosen = (scores > least[:, None]) | (tl.abs(key[None, :] - query[:, None]) <= 1)
            chosen |= (key[None, :] < dense) | (query[:, None] < dense)
            stored = chosen.to(tl.float32)
            scores += tl.log2(tl.load(sizes_ptr + key, inside, 1).to(tl.float32))[None, :]
            scores = tl.where(chosen, _MASKED, scores)
        tl.store(scores_ptr + row[:, None] * count + key[None, :], stored, inside[None, :])
        scores = tl.where(inside[None, :], scores, _MASKED)
        higher = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp2(scores - higher[:, None])
        factor = tl.exp2(top - higher)
        top = higher
        mass = mass * factor + tl.sum(weights, 1)
        total = tl.dot(weights, tl.load(v_ptr + places), total * factor[:, None], input_precision=PRECISION)
    tl.store(pooled_ptr + row[:, None] * DIM + channel, tl.where(top[:, None] == _MASKED, 0.0, total / mass[:, None]))
    if log_mass_ptr is not None:
        tl.store(log_mass_ptr + row, top + tl.log2(mass))


@triton.jit(do_not_specialize=["count", "dense", "regions"])
def _lists_kernel(
    scores_ptr: tl.tensor,
    regions_ptr: tl.tensor,
    sizes_ptr: tl.tensor,
    units_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    count: tl.tensor,
    dense: tl.tensor,
    regions: tl.tensor,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """List the units that one tile of queries sees."""
    row = tl.program_id(1).to(tl.int64) * count + tl.program_id(0)
    tile = tl.arange(0, BLOCK)
    scores = tl.load(scores_ptr + row * count + tile, tile < count, 0.0)
    if regions_ptr is None:
        chosen = scores > 0
    else:
        chosen = (tile < dense) | (tl.program_id(0) < dense)
        for region in range(regions):
            inside = (tile >= tl.load(regions_ptr + 3 * region)) & (tile < tl.load(regions_ptr + 3 * region + 1))
            chosen |= _top_k(scores, inside, tl.load(regions_ptr + 3 * region + 2))
    parts = tl.zeros((BLOCK,), tl.int32)  # of each tile that are chosen and not empty
    for part in tl.static_range(PARTS):
        parts += (tl.load(sizes_ptr + tile * PARTS + part, chosen & (tile < count), 0) > 0).to(tl.int32)
    units_ptr += row * count * PARTS + tl.cumsum(parts, 0) - parts
    for part in tl.static_range(PARTS):
        tl.store(units_ptr + part, tile * PARTS + part, part < parts)
    tl.store(counts_ptr + row, tl.sum(parts, 0))


@triton.jit
def _top_k(scores: tl.tensor, inside: tl.tensor, kept: tl.tensor) -> tl.tensor:
    """Mark the ``kept`` highest scores, and the earliest among equals. The threshold is found a bit at a time."""
    LOWEST: tl.constexpr = -(2**31)
    bits = scores.to(tl.int32, bitcast=True)
    rank = tl.where(inside, bits ^ ((bits >> 31) & 0x7FFFFFFF), LOWEST)
    least = tl.full((), LOWEST, tl.int32)
    passing = tl.full((), -1, tl.int32)  # how many scores reach the threshold
    bit = tl.full((), 31, tl.int32)
    while (bit >= 0) & (passing != kept):
        trial = least ^ (1 << bit)
        reaching = tl.sum((rank >= trial).to(tl.int32), 0)
        least = tl.where(reaching >= kept, trial, least)
        passing = tl.where(reaching >= kept, reaching, passing)
        bit -= 1
    above = rank > least
    tied = inside & (rank == least)
    return above | (tied & (tl.cumsum(tied.to(tl.int32), 0) <= kept - tl.sum(above.to(tl.int32), 0)))
