"""Rotated integers below 8 bits. W4A8 and W6A8 unpack to INT8 codes with a scale a row; W4A4 is only dequantized."""

from collections.abc import Mapping

import torch
from torch import Tensor

from h3q.formats.layout import Format, Shape
from h3q.formats.tables import byte_values, levels
from h3q.kernels.elementwise import divided, pairwise_sum, row_batches
from h3q.kernels.rotation import rotate_weight
from h3q.kernels.unpack import Packed

# Fitted by Lloyd's method to Gaussian groups of 16 under the scale search below. Rotated weights are nearly Gaussian.
_SIZES = (0.051, 0.155, 0.262, 0.376, 0.499, 0.637, 0.797, 0.99)
_CODEBOOK = (*(-size for size in reversed(_SIZES)), *_SIZES)
_CELLS = 2000  # the table that finds the nearest level has this many cells from 0 to 1, so each midpoint is an edge
_NEAREST = tuple(min(range(8), key=lambda i: abs(_SIZES[i] - (cell + 0.5) / _CELLS)) for cell in range(_CELLS + 1))
_SMALLEST = 1e-8


def encode(weight: Tensor, fmt: Format, largest: Tensor) -> dict[str, Tensor]:
    """W4A8. Each group's scale starts at its largest value and is refitted twice by least squares."""
    (n, k), device = weight.shape, weight.device
    nearest, nearest_size = levels(_NEAREST, device), levels(tuple(_SIZES[i] for i in _NEAREST), device)
    codes = weight.new_empty((n, k // 2), dtype=torch.uint8)
    relative = weight.new_empty((n, k // fmt.group), dtype=torch.float8_e4m3fn)
    channel = weight.new_empty(n, dtype=torch.float32)

    def look_up(table: Tensor, sizes: Tensor, scale: Tensor) -> Tensor:
        cell = (sizes * (scale.reciprocal() * _CELLS)).clamp_(max=_CELLS).int()
        return table.index_select(0, cell.flatten()).view(sizes.shape)

    for rows in row_batches(weight):
        # A group's members go along the first axis, so that sums over them are sums of contiguous slabs.
        v = (
            rotate_weight(weight[rows], fmt.rotation)
            .float()
            .unflatten(1, (-1, fmt.group))
            .permute(2, 0, 1)
            .contiguous()
        )
        sizes = v.abs()
        scale = sizes.amax(0).clamp_(min=_SMALLEST)
        for _ in range(2):
            level = look_up(nearest_size, sizes, scale)
            scale = (pairwise_sum(sizes * level, 0) / pairwise_sum(level * level, 0))[0].clamp_(min=_SMALLEST)
        # The largest relative scale becomes 128, which FP8 holds exactly and whose top level stays within INT8.
        channel[rows] = divided(scale.amax(1), 128).clamp_(min=_SMALLEST)
        relative[rows] = (scale / channel[rows, None]).clamp_(min=2**-9)
        rank = look_up(nearest, sizes, relative[rows].float() * channel[rows, None])
        code = (rank + 0.5).copysign_(v).add_(7.5)
        codes[rows] = torch.add(code[0::2], code[1::2], alpha=16).permute(1, 2, 0).flatten(1)
    return {
        "weight": codes.view(torch.int8),
        "weight_s_rel": relative,
        "weight_s_channel": channel,
        "weight_codebook": levels(_CODEBOOK, device).clone(),
    }


def packed(tensors: Mapping[str, Tensor], fmt: Format, shape: Shape) -> Packed:
    codes, k = tensors["weight"].view(torch.uint8), shape[1]
    if fmt.name == "w4a4":
        scale = tensors["weight_scale"].float().reshape(-1, 1)
        return Packed(codes, levels((*range(8), *range(-8, 0)), codes.device), scale, k, k)
    uniform = levels(range(-8, 8) if fmt.name == "w4a8" else range(-32, 32), codes.device)
    relative = tensors["weight_s_rel"]
    scale = relative if relative.dtype == torch.float32 else byte_values(relative, torch.float8_e4m3fn)
    return Packed(codes, tensors.get("weight_codebook", uniform).float(), scale, fmt.group, k)
