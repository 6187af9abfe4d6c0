"""RMSNorm of each head's query and key, followed by the rotary position embedding."""

from typing import NamedTuple

import torch
from torch import Tensor

from h3q.kernels.backend import backend_for
from h3q.kernels.elementwise import rms_norm, row_batches


class Rotary(NamedTuple):
    """Channel j turns with channel j + pairs; channels from 2 * pairs on stay."""

    cos: Tensor  # [rows, pairs], FP32
    sin: Tensor


class NormRope(NamedTuple):
    q_weight: Tensor  # [head_dim]
    k_weight: Tensor
    eps: float
    rotary: Rotary


def norm_rope_(qkv: Tensor, turn: NormRope) -> None:
    """Update Q and K in a contiguous ``[rows, 3, heads, head_dim]``."""
    if qkv.numel() and backend_for(qkv.device).triton:
        from h3q.kernels.triton import rope as kernel

        kernel.norm_rope_(qkv, turn)
    else:
        norm_rope_torch_(qkv, turn)


def norm_rope_torch_(qkv: Tensor, turn: NormRope) -> None:
    q_weight, k_weight, eps, rotary = turn
    pairs = rotary.cos.shape[-1]
    for rows in row_batches(qkv):
        cos, sin = rotary.cos[rows, None], rotary.sin[rows, None]
        for part, weight in enumerate((q_weight, k_weight)):
            a, b, rest = rms_norm(qkv[rows, part], weight, eps).tensor_split((pairs, 2 * pairs), dim=-1)
            qkv[rows, part] = torch.cat((a * cos - b * sin, b * cos + a * sin, rest), dim=-1)
