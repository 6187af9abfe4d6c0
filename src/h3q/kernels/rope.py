"""RMSNorm of each head's query and key, followed by the rotary position embedding."""

from typing import NamedTuple

import torch
from torch import Tensor

from h3q.kernels.backend import backend_for
from h3q.kernels.steps import rms_norm, row_batches


class Rotary(NamedTuple):
    """Channel j turns with channel j + pairs; channels from 2 * pairs on stay."""

    cos: Tensor  # [rows, pairs], FP32
    sin: Tensor


def norm_rope_(qkv: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, rotary: Rotary) -> None:
    """Update Q and K in a contiguous ``[rows, 3, heads, head_dim]``."""
    if qkv.numel() and backend_for(qkv.device).triton:
        from h3q.kernels.triton import rope as kernel

        kernel.norm_rope_(qkv, q_weight, k_weight, eps, rotary)
    else:
        norm_rope_torch_(qkv, q_weight, k_weight, eps, rotary)


def norm_rope_torch_(qkv: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, rotary: Rotary) -> None:
    pairs = rotary.cos.shape[-1]
    for rows in row_batches(qkv):
        cos, sin = rotary.cos[rows, None], rotary.sin[rows, None]
        for part, weight in enumerate((q_weight, k_weight)):
            a, b, rest = rms_norm(qkv[rows, part], weight, eps).tensor_split((pairs, 2 * pairs), dim=-1)
            qkv[rows, part] = torch.cat((a * cos - b * sin, b * cos + a * sin, rest), dim=-1)
