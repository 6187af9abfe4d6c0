"""RMSNorm of each head's query and key, followed by the rotary position embedding."""

from typing import NamedTuple

import torch
from torch import Tensor

from h3q.kernels.backend import kernel_for
from h3q.kernels.elementwise import rms_norm, row_batches


class Rotary(NamedTuple):
    """RoPE's angles. Channel j rotates with channel j + pairs; channels from 2 * pairs on are left alone."""

    cos: Tensor  # [rows, pairs], FP32
    sin: Tensor


class NormRope(NamedTuple):
    """The weights of the query and key norms, and the rotation that follows them."""

    q_weight: Tensor  # [head_dim]
    k_weight: Tensor
    eps: float
    rotary: Rotary


def norm_rope_(qkv: Tensor, settings: NormRope) -> None:
    """Normalize and rotate Q and K in place, in a contiguous ``[rows, 3, heads, head_dim]``."""
    if qkv.numel() and kernel_for("norm_rope", qkv.device):
        from h3q.kernels.triton import rope as kernel

        kernel.norm_rope_(qkv, settings)
    else:
        norm_rope_torch_(qkv, settings)


def norm_rope_torch_(qkv: Tensor, settings: NormRope) -> None:
    """The twin of ``norm_rope_``."""
    q_weight, k_weight, eps, rotary = settings
    pairs = rotary.cos.shape[-1]
    for rows in row_batches(qkv):
        cos, sin = rotary.cos[rows, None], rotary.sin[rows, None]
        for part, weight in enumerate((q_weight, k_weight)):
            normed = rms_norm(qkv[rows, part], weight, eps)
            a, b, rest = normed.tensor_split((pairs, 2 * pairs), dim=-1)
            qkv[rows, part] = torch.cat((a * cos - b * sin, b * cos + a * sin, rest), dim=-1)
