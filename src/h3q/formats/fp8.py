"""FP8 with a scale for the weight, each row or each square block; and MXFP8, with a power of two for 32 columns."""

from collections.abc import Mapping

import torch
from torch import Tensor

from h3q.arithmetic import ceil_div
from h3q.formats.layout import FP8_SCALE_BLOCK, Format, Shape
from h3q.formats.tables import byte_levels, byte_values, unswizzle
from h3q.kernels.activations import MIN_SCALE
from h3q.kernels.elementwise import divided, row_batches
from h3q.kernels.unpack import Packed

LARGEST_E4M3 = 448
_MXFP8_GROUP = 32


def encode(weight: Tensor, fmt: Format, largest: Tensor) -> dict[str, Tensor]:
    """Quantize a weight to E4M3 with one scale. A BF16 weight gives ComfyUI's bytes."""
    scale = divided(largest, LARGEST_E4M3).clamp(min=MIN_SCALE)
    dtype = torch.bfloat16 if weight.dtype == torch.bfloat16 else torch.float32
    # ComfyUI multiplies by a rounded reciprocal. Dividing would give other bytes.
    inverse = scale.reciprocal().to(dtype)
    codes = torch.empty_like(weight, dtype=torch.float8_e4m3fn)
    for rows in row_batches(weight):
        codes[rows] = (weight[rows].to(dtype) * inverse).clamp_(-LARGEST_E4M3, LARGEST_E4M3)
    return {"weight": codes, "weight_scale": scale}


def packed(tensors: Mapping[str, Tensor], fmt: Format, shape: Shape) -> Packed:
    """Return an FP8 or MXFP8 weight's codes and scales."""
    rows, columns = shape
    codes = tensors["weight"].view(torch.uint8)
    levels = byte_levels(torch.float8_e5m2 if fmt.name == "fp8_e5m2" else torch.float8_e4m3fn, codes.device)
    if fmt.name == "mxfp8":
        exponents = unswizzle(tensors["weight_scale"])[:rows, : ceil_div(columns, _MXFP8_GROUP)]
        return Packed(codes[:rows], levels, byte_values(exponents, torch.float8_e8m0fnu), _MXFP8_GROUP, columns)

    scale = torch.atleast_2d(tensors["weight_scale"].float())
    if len(scale) not in (1, rows):
        scale = scale.repeat_interleave(FP8_SCALE_BLOCK, dim=0)[:rows]
    group = columns if scale.shape[1] == 1 else FP8_SCALE_BLOCK
    return Packed(codes, levels, scale.expand(rows, -1), group, columns)
