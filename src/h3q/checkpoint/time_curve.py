"""The curve that the time embedding traces, which is all that AdaLN sees."""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from h3q.checkpoint.io.stored import Stored
from h3q.kernels.elementwise import chunk_slices


def time_features(t: Tensor, width: int) -> Tensor:
    steps = torch.arange(width // 2, device=t.device, dtype=t.dtype)
    angles = t[:, None] * torch.exp(-math.log(10000.0) * steps / (width // 2))
    return torch.cat((angles.cos(), angles.sin()), dim=1)


def interpolate(table: Tensor, t: Tensor) -> Tensor:
    place = t.clamp(0, 1) * (len(table) - 1)
    row = place.floor().long().clamp(max=len(table) - 2)
    return torch.lerp(table[row], table[row + 1], (place - row)[:, None])


def curve(tensors: Mapping[str, Stored], t: Tensor) -> Tensor:
    """What the AdaLN projections of a full or pruned model take for each t, in FP64."""
    if "adaln_t_table" in tensors:
        return interpolate(tensors["adaln_t_table"].load().double(), t.double())
    x = time_features(t.double(), tensors["time_embedder.proj_in.weight"].shape[1])
    for layer in ("time_embedder.proj_in", "time_embedder.proj_out"):
        x = F.silu(F.linear(x, tensors[f"{layer}.weight"].load().double(), tensors[f"{layer}.bias"].load().double()))
    return x


def project(weight: Stored, inputs: Tensor) -> Tensor:
    """``weight @ inputs.T`` in FP64, reading a few rows at a time."""
    step = max(1, 2**19 // weight.shape[1])
    return torch.cat(
        [weight.rows(r.start, r.stop).load().double() @ inputs.T for r in chunk_slices(weight.shape[0], step)]
    )
