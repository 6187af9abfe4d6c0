"""``h3q.attention``: every kind of attention behind one checked call."""

import math

import torch
from torch import Tensor

from h3q.errors import H3QError
from h3q.kernels.attention8 import HEAD_SIZES, int8_attention
from h3q.kernels.exact_attention import exact_attention, tiled_attention
from h3q.kernels.routing import Pattern, Segment, sol_pattern, vsa_pattern
from h3q.kernels.sparse import sparse_attention
from h3q.kernels.tiles import CUBES, Grid

__all__ = ["KINDS", "attention", "check_kind", "exact_attention", "tiled_attention"]

KINDS = ("exact", "int8", "vsa", "vsa-int8", "sol", "sol-int8")
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


@torch.no_grad()
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    kind: str = "exact",
    grid: Grid | None = None,
    sparsity: float = 0.9,
    vsa_tile: int = 64,
    gate: Tensor | None = None,
    sol_tau: float = 1.0,
) -> Tensor:
    """Return unmasked attention on ``[batch, heads, tokens, head_dim]``, scaled by ``head_dim ** -0.5`` as in SDPA.

    Args:
        kind: one of ``KINDS``. All but ``"exact"`` are approximate and take heads of 64 or 128. In the dense kinds Q
            may have another length than K and V.
        grid: for the sparse kinds, the frames, rows and columns of the video that ends the sequence. Tokens before it
            stay dense. Sol-Attn may go without.
        gate: shaped as Q, it multiplies VSA's coarse branch. Without it there is none.
    """
    _check_inputs(q, k, v)
    check_kind(kind, q.shape[-1])
    if not q.numel() or not k.numel():
        return torch.zeros_like(q)
    if gate is not None and (gate.shape != q.shape or not kind.startswith("vsa")):
        raise H3QError("a gate is for VSA, and has the shape of q.")

    shape = q.shape
    q, k, v = (x.reshape(-1, *x.shape[-3:]) for x in (q, k, v))
    if kind == "exact":
        return exact_attention(q, k, v).view(shape)
    out = q.new_empty(q.shape)
    if kind == "int8":
        return int8_attention(q, k, v, out).view(shape)

    pattern = _sparse_pattern(q, k, kind, grid, sparsity, vsa_tile, sol_tau)
    coarse = sparse_attention(q, k, v, out, pattern, int8=kind.endswith("int8"))
    if gate is not None:
        out.addcmul_(gate.reshape(q.shape), coarse[:, :, pattern.tile_of_row])
    return out.view(shape)


def check_kind(kind: str, head_dim: int = HEAD_SIZES[0]) -> None:
    """Raise unless ``kind`` names an attention that takes heads of this size."""
    if kind not in KINDS:
        raise H3QError(f"'{kind}' is not a kind of attention. Choose from {', '.join(KINDS)}.")
    if kind != "exact" and head_dim not in HEAD_SIZES:
        raise H3QError(f"{kind} attention takes heads of 64 or 128, not {head_dim}. Use exact attention.")


def _check_inputs(q: Tensor, k: Tensor, v: Tensor) -> None:
    shapes_agree = q.ndim >= 3 and k.shape == v.shape and q.shape[:-2] == k.shape[:-2] and q.shape[-1] == k.shape[-1]
    if not shapes_agree:
        shapes = ", ".join(str(list(x.shape)) for x in (q, k, v))
        raise H3QError(f"q, k and v are {shapes}. Pass [batch, heads, tokens, head_dim], alike but for q's tokens.")
    if len({(x.dtype, x.device) for x in (q, k, v)}) > 1 or q.dtype not in _DTYPES:
        raise H3QError("q, k and v must be on one device, and all in BF16, FP16 or FP32.")


def _sparse_pattern(
    q: Tensor, k: Tensor, kind: str, grid: Grid | None, sparsity: float, vsa_tile: int, sol_tau: float
) -> Pattern:
    """Check the sparse kinds' options, and return the tiles that they describe."""
    tokens = q.shape[2]
    is_sol = kind.startswith("sol")
    if is_sol and not grid:
        grid = (tokens, 1, 1)
    if q.shape != k.shape or not grid or len(grid) != 3 or min(grid) < 1 or math.prod(grid) > tokens:
        raise H3QError(f"{kind} attention needs as many queries as keys, and a grid of three sizes that fits in them.")
    if vsa_tile not in CUBES or not 0 <= sparsity <= 1 or not math.isfinite(sol_tau):
        raise H3QError("vsa_tile must be 64, 128 or 256, sparsity from 0 to 1, and sol_tau finite.")
    video_start = tokens - math.prod(grid)
    segments = [Segment(range(video_start)), Segment(range(video_start, tokens), grid)]
    if is_sol:
        return sol_pattern(segments, sol_tau, q.device)
    return vsa_pattern(segments, vsa_tile, sparsity, sparsity, q.device)
