"""Attention of each kind. The exact one is PyTorch's, on a back end whose bits don't depend on the number of heads."""

import logging
import math
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention
from torch.nn.attention import SDPBackend, sdpa_kernel

from h3q.errors import H3QError
from h3q.kernels.attention8 import HEAD_SIZES, int8_attention
from h3q.kernels.elementwise import chunk_slices
from h3q.kernels.routing import Segment, sol_pattern, vsa_pattern
from h3q.kernels.sparse import sparse_attention
from h3q.kernels.tiles import CUBES

log = logging.getLogger(__name__)

KINDS = ("exact", "int8", "vsa", "vsa-int8", "sol", "sol-int8")
_QUERY_TILE = 2048


@torch.no_grad()
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    kind: str = "exact",
    grid: tuple[int, int, int] | None = None,
    sparsity: float = 0.9,
    vsa_tile: int = 64,
    gate: Tensor | None = None,
    sol_tau: float = 1.0,
) -> Tensor:
    """Unmasked attention on ``[batch, heads, tokens, head_dim]``, scaled by ``head_dim ** -0.5``, as in SDPA.

    Args:
        kind: one of ``KINDS``. All but ``"exact"`` are approximate and take heads of 64 or 128. In the dense kinds Q
            may have another length than K and V.
        grid: for the sparse kinds, the frames, rows and columns of the video that ends the sequence. Tokens before it
            stay dense. Sol-Attn may go without.
        gate: shaped as Q, it multiplies VSA's coarse branch. Without it there is none.
    """
    if not (q.ndim >= 3 and k.shape == v.shape and (q.shape[:-2], q.shape[-1]) == (k.shape[:-2], k.shape[-1])):
        shapes = ", ".join(str(list(x.shape)) for x in (q, k, v))
        raise H3QError(f"q, k and v are {shapes}. Pass [batch, heads, tokens, head_dim], alike but for q's tokens.")
    if len({(x.dtype, x.device) for x in (q, k, v)}) > 1 or q.dtype not in (torch.bfloat16, torch.half, torch.float):
        raise H3QError("q, k and v must be on one device, and all in BF16, FP16 or FP32.")
    check_kind(kind, q.shape[-1])
    if not q.numel() or not k.numel():
        return torch.zeros_like(q)
    if gate is not None and (gate.shape != q.shape or not kind.startswith("vsa")):
        raise H3QError("a gate is for VSA, and has the shape of q.")
    shape, (q, k, v) = q.shape, (x.reshape(-1, *x.shape[-3:]) for x in (q, k, v))
    if kind in ("exact", "int8"):
        return (exact_attention(q, k, v) if kind == "exact" else int8_attention(q, k, v, q.new_empty(q.shape))).view(
            shape
        )
    tokens, grid = q.shape[2], grid or ((q.shape[2], 1, 1) if kind.startswith("sol") else (0, 0, 0))
    if q.shape != k.shape or len(grid) != 3 or min(grid) < 1 or (start := tokens - math.prod(grid)) < 0:
        raise H3QError(f"{kind} attention needs as many queries as keys, and a grid of three sizes that fits in them.")
    if vsa_tile not in CUBES or not 0 <= sparsity <= 1 or not math.isfinite(sol_tau):
        raise H3QError("vsa_tile must be 64, 128 or 256, sparsity from 0 to 1, and sol_tau finite.")
    segments, out = [Segment(range(start)), Segment(range(start, tokens), grid)], q.new_empty(q.shape)
    if kind.startswith("sol"):
        pattern = sol_pattern(segments, sol_tau, q.device)
    else:
        pattern = vsa_pattern(segments, vsa_tile, sparsity, sparsity, q.device)
    coarse = sparse_attention(q, k, v, out, pattern, int8=kind.endswith("int8"))
    return (out if gate is None else out.addcmul_(gate.reshape(q.shape), coarse[:, :, pattern.tile_of_row])).view(shape)


def check_kind(kind: str, head_dim: int = HEAD_SIZES[0]) -> None:
    if kind not in KINDS:
        raise H3QError(f"'{kind}' is not a kind of attention. Choose from {', '.join(KINDS)}.")
    if kind != "exact" and head_dim not in HEAD_SIZES:
        raise H3QError(f"{kind} attention takes heads of 64 or 128, not {head_dim}. Use exact attention.")


def exact_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attention on ``[batch, heads, tokens, head_dim]``.

    FlashAttention 2 is never used: it splits the keys when it has few heads, which reorders its sums.
    """
    if q.device.type == "cpu":
        return F.scaled_dot_product_attention(q, k, v)
    if q.is_cuda and not torch.version.hip and torch.cuda.get_device_capability(q.device) >= (8, 0):
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            if can_use_cudnn_attention(SDPAParams(q, k, v, None, 0.0, False, False)):
                return F.scaled_dot_product_attention(q, k, v)
        if q.shape[-1] % 8 == 0:
            if q.shape[2] > _QUERY_TILE:
                _announce(f"cuDNN doesn't take {q.dtype} here, so PyTorch's slower memory-efficient kernel runs")
            with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
                return F.scaled_dot_product_attention(q, k, v)
    return tiled_attention(q, k, v)


def tiled_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Fixed tiles in FP32: bounded memory and the same bits for any head group, whatever back end PyTorch picks."""
    out = torch.empty_like(q)
    for head in chunk_slices(q.shape[1], 1):
        keys, values = k[:, head].float().contiguous(), v[:, head].float().contiguous()
        for rows in chunk_slices(q.shape[2], _QUERY_TILE):
            out[:, head, rows] = F.scaled_dot_product_attention(q[:, head, rows].float().contiguous(), keys, values)
    return out


@cache
def _announce(reason: str) -> None:
    log.warning("attention: %s", reason)
