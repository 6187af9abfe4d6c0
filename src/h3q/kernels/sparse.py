"""Block-sparse attention, in 8 bits or in its inputs' dtype, for either router."""

import math
from collections.abc import Callable
from itertools import product

import torch
from torch import Tensor

from h3q.kernels.attention8 import (
    MASKED_SCORE,
    SCORES_PER_CHUNK,
    Centres,
    TileMask,
    attend_head_torch,
    launcher_of,
    value_type_of,
)
from h3q.kernels.backend import Variant, kernel_for
from h3q.kernels.elementwise import chunk_slices
from h3q.kernels.routing import Pattern, route_torch


def sparse_attention(q: Tensor, k: Tensor, v: Tensor, out: Tensor, pattern: Pattern, *, int8: bool) -> Tensor:
    """Write attention on ``[batch, heads, tokens, head_dim]`` into ``out``, which may be ``q``.

    Returns attention among the tiles' means, ``[batch, heads, tiles, head_dim]``, which is VSA's coarse branch.
    """
    variant = kernel_for("sparse_int8_attention" if int8 else "sparse_attention", q.device)
    if variant is None:
        return sparse_attention_torch(q, k, v, out, pattern, torch.int8 if int8 else None)
    return sparse_attention_kernel(q, k, v, out, pattern, variant, int8)


def sparse_attention_kernel(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, pattern: Pattern, variant: Variant, int8: bool
) -> Tensor:
    """Run ``sparse_attention`` on one of its kernels."""
    from h3q.kernels.triton import attention8_inputs, routing, summaries
    from h3q.kernels.triton.launch import unit_stride

    tiles = pattern.tiles
    units = pattern.units
    q_means = summaries.tile_means(q, tiles)
    if int8:
        summary = summaries.summarize(k, v, tiles)
        lists, pooled = routing.route(q_means, summary, pattern)
        inputs = attention8_inputs.quantize(q, k, v, units, units, summary, value_type_of(variant))
    else:
        # The pass that takes the means also copies K and V into the tiles' order.
        k_copy, v_copy = (summaries.empty_tiled(x, tiles) for x in (k, v))
        summary = summaries.summarize(k, v, tiles, k_copy, v_copy)
        lists, pooled = routing.route(q_means, summary, pattern)
        inputs = attention8_inputs.Inputs(unit_stride(q), k_copy, v_copy, units, units, k_centre=summary.k_centre)
    sparse_launcher_of(variant, inputs.k.dtype)(inputs, out, lists)
    return torch.unflatten(pooled, 0, q.shape[:2])


def sparse_launcher_of(variant: Variant, key_type: torch.dtype) -> Callable[..., None]:
    """Return the function that launches a variant's loop over the listed keys. Only the plain one takes FP32."""
    if variant != "hopper":
        return launcher_of(variant)
    if key_type == torch.float32:
        return launcher_of("plain")
    from h3q.kernels.triton import hopper_sparse_attention, hopper_sparse_attention8

    return hopper_sparse_attention8.attend if key_type == torch.int8 else hopper_sparse_attention.attend


def sparse_attention_torch(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, pattern: Pattern, value_type: torch.dtype | None
) -> Tensor:
    """The twin of ``sparse_attention``. It masks the tiles that aren't chosen, so it is no faster than dense."""
    batch, heads, _, head_dim = q.shape
    tiles = pattern.tiles
    tile_of_row = pattern.tile_of_row
    pooled = q.new_empty((batch, heads, len(tiles.sizes), head_dim), dtype=torch.float32)
    for head in product(range(batch), range(heads)):
        q_means, k_means, v_means = (tiles.means(x[head]) for x in (q, k, v))
        centres = Centres(k_means.mean(0), v_means.mean(0))
        route = route_torch(q_means, k_means - centres.k, v_means, pattern)
        pooled[head] = route.pooled
        if value_type:
            units = pattern.units
            visible = route.chosen.repeat_interleave(len(units.sizes) // len(tiles.sizes), 1) & (units.sizes > 0)
            mask = TileMask(visible, tile_of_row)
            fine, log_mass = attend_head_torch(q[head], k[head], v[head], units, centres, value_type, mask)
        else:
            mask = TileMask(route.chosen, tile_of_row)
            fine, log_mass = _masked_attention(q[head].float(), k[head].float() - centres.k, v[head], mask)
        if pattern.is_sol:
            tail_share = 1 / (1 + torch.exp2(log_mass - route.log_mass[tile_of_row]))
            fine += tail_share[:, None] * (route.pooled[tile_of_row] - fine)
        out[head] = fine
    return pooled


def _masked_attention(q: Tensor, k: Tensor, v: Tensor, mask: TileMask) -> tuple[Tensor, Tensor]:
    """Return one head's output in FP32, and log2 of each row's sum of weights."""
    q = q.contiguous()
    v = v.float().contiguous()
    out = torch.empty_like(q)
    log_mass = q.new_empty(len(q))
    for rows in chunk_slices(len(q), max(1, SCORES_PER_CHUNK // len(k))):
        visible = mask.visible[mask.tile_of_query[rows]][:, mask.tile_of_query]
        scores = (q[rows] @ k.T / math.sqrt(q.shape[1])).masked_fill_(~visible, MASKED_SCORE)
        out[rows] = scores.softmax(1) @ v
        log_mass[rows] = scores.logsumexp(1) * math.log2(math.e)
    return out, log_mass
