"""Exact attention through PyTorch, on a back end whose bits don't depend on how many heads it is given."""

import logging
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention
from torch.nn.attention import SDPBackend, sdpa_kernel

from h3q.kernels.steps import spans

log = logging.getLogger(__name__)

_QUERY_TILE = 2048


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
    for head in spans(q.shape[1], 1):
        keys, values = k[:, head].float().contiguous(), v[:, head].float().contiguous()
        for rows in spans(q.shape[2], _QUERY_TILE):
            out[:, head, rows] = F.scaled_dot_product_attention(q[:, head, rows].float().contiguous(), keys, values)
    return out


@cache
def _announce(reason: str) -> None:
    log.warning("attention: %s", reason)
