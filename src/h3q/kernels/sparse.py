"""Block-sparse attention, in 8 bits or in its inputs' dtype, for either router."""

import math
from itertools import product

import torch
from torch import Tensor

from h3q.kernels.attention8 import attend_head_torch, kernel_for
from h3q.kernels.backend import backend_for
from h3q.kernels.elementwise import chunk_slices
from h3q.kernels.routing import Pattern, route_torch


def sparse_attention(q: Tensor, k: Tensor, v: Tensor, out: Tensor, pattern: Pattern, *, int8: bool) -> Tensor:
    """Attention on ``[batch, heads, tokens, head_dim]`` into ``out``, which may be ``q``.

    Returns attention among the tiles' means, ``[batch, heads, tiles, head_dim]``, which is VSA's coarse branch.
    """
    if not backend_for(q.device).triton:
        return sparse_attention_torch(q, k, v, out, pattern, torch.int8 if int8 else None)
    from h3q.kernels.triton import attention8, attention8_inputs, routing, summaries

    copies = (None,) * 3 if int8 else tuple(summaries.room_for(x, pattern.tiles) for x in (q, k, v))
    q_means = summaries.means(q, pattern.tiles, copies[0])
    found = summaries.summarize(k, v, pattern.tiles, *copies[1:])
    route, pooled = routing.route(q_means, found, pattern)
    if int8:
        attend, value_type = kernel_for(q.device)
        attend(attention8_inputs.quantize(q, k, v, pattern.units, pattern.units, found, value_type), out, route)
    else:
        attention8.attend(attention8_inputs.unquantized(copies, pattern.units, found), out, route)
    return pooled.view(*q.shape[:2], *pooled.shape[1:])


def sparse_attention_torch(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, pattern: Pattern, value_type: torch.dtype | None
) -> Tensor:
    """It masks the tiles that aren't chosen, so it is no faster than dense attention."""
    tiles, tile_of_row = pattern.tiles, pattern.tile_of_row
    pooled = q.new_empty((*q.shape[:2], len(tiles.sizes), q.shape[3]), dtype=torch.float32)
    for head in product(*map(range, q.shape[:2])):
        q_means, k_means, v_means = (tiles.means(x[head]) for x in (q, k, v))
        centres = k_means.mean(0), v_means.mean(0)
        chosen, pooled[head], pooled_mass = route_torch(q_means, k_means - centres[0], v_means, pattern)
        if value_type:
            sees = chosen.repeat_interleave(len(pattern.units.sizes) // len(chosen), 1) & (pattern.units.sizes > 0)
            given = pattern.units, centres, value_type, (sees, tile_of_row)
            fine, log_mass = attend_head_torch(q[head], k[head], v[head], *given)
        else:
            fine, log_mass = _masked(q[head].float(), k[head].float() - centres[0], v[head], chosen, tile_of_row)
        if pattern.regions is None:
            share = 1 / (1 + torch.exp2(log_mass - pooled_mass[tile_of_row]))
            fine += share[:, None] * (pooled[head][tile_of_row] - fine)
        out[head] = fine
    return pooled


def _masked(q: Tensor, k: Tensor, v: Tensor, chosen: Tensor, tile_of_row: Tensor) -> tuple[Tensor, Tensor]:
    q, v = q.contiguous(), v.float().contiguous()
    out, log_mass = torch.empty_like(q), q.new_empty(len(q))
    for rows in chunk_slices(len(q), max(1, 2**22 // len(k))):
        scores = (q[rows] @ k.T / math.sqrt(q.shape[1])).masked_fill_(~chosen[tile_of_row[rows]][:, tile_of_row], -1e30)
        out[rows], log_mass[rows] = scores.softmax(1) @ v, scores.logsumexp(1) * math.log2(math.e)
    return out, log_mass
