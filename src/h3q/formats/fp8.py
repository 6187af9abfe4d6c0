"""FP8 with one scale for the weight, and MXFP8 with a power of two for every 32 columns."""

from collections.abc import Mapping

import torch
from torch import Tensor

from h3q.formats.layout import Format, Shape
from h3q.formats.tables import byte_levels, byte_values, unswizzle
from h3q.kernels.activations import MIN_SCALE
from h3q.kernels.elementwise import divided, row_batches
from h3q.kernels.unpack import Packed


def encode(weight: Tensor, fmt: Format, largest: Tensor) -> dict[str, Tensor]:
    """ComfyUI's bytes for a BF16 weight: it multiplies by a rounded reciprocal, where dividing would give others."""
    scale = divided(largest, 448).clamp(min=MIN_SCALE)
    dtype = torch.bfloat16 if weight.dtype == torch.bfloat16 else torch.float32
    codes, inverse = torch.empty_like(weight, dtype=torch.float8_e4m3fn), scale.reciprocal().to(dtype)
    for rows in row_batches(weight):
        codes[rows] = (weight[rows].to(dtype) * inverse).clamp_(-448, 448)
    return {"weight": codes, "weight_scale": scale}


def packed(tensors: Mapping[str, Tensor], fmt: Format, shape: Shape) -> Packed:
    codes, (n, k) = tensors["weight"].view(torch.uint8), shape
    levels = byte_levels(torch.float8_e5m2 if fmt.name == "fp8_e5m2" else torch.float8_e4m3fn, codes.device)
    if fmt.name == "mxfp8":
        scale = byte_values(unswizzle(tensors["weight_scale"])[:n, : -(-k // 32)], torch.float8_e8m0fnu)
        return Packed(codes[:n], levels, scale, 32, k)
    return Packed(codes, levels, tensors["weight_scale"].float().reshape(1, 1).expand(n, 1), k, k)
