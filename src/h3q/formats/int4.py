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
_MAGNITUDES = (0.051, 0.155, 0.262, 0.376, 0.499, 0.637, 0.797, 0.99)
_CODEBOOK = (*(-magnitude for magnitude in reversed(_MAGNITUDES)), *_MAGNITUDES)
_TWOS_COMPLEMENT = (*range(8), *range(-8, 0))
_SMALLEST_SCALE = 1e-8
_REFITS = 2


def _nearest_rank(value: float) -> int:
    return min(range(len(_MAGNITUDES)), key=lambda rank: abs(_MAGNITUDES[rank] - value))


# The nearest level is looked up in a table with this many cells from 0 to 1, so that each midpoint is a cell's edge.
_CELLS = 2000
_RANK_OF_CELL = tuple(_nearest_rank((cell + 0.5) / _CELLS) for cell in range(_CELLS + 1))
_MAGNITUDE_OF_CELL = tuple(_MAGNITUDES[rank] for rank in _RANK_OF_CELL)


def encode(weight: Tensor, fmt: Format, largest: Tensor) -> dict[str, Tensor]:
    """Rotate a weight and quantize it to W4A8."""
    row_count, columns = weight.shape
    codes = weight.new_empty((row_count, columns // 2), dtype=torch.uint8)
    relative_scale = weight.new_empty((row_count, columns // fmt.group), dtype=torch.float8_e4m3fn)
    row_scale = weight.new_empty(row_count, dtype=torch.float32)

    for rows in row_batches(weight):
        rotated = rotate_weight(weight[rows], fmt.rotation).float()
        # A group's members go along the first axis, so that sums over them are sums of contiguous slabs.
        groups = rotated.unflatten(1, (-1, fmt.group)).permute(2, 0, 1).contiguous()
        magnitudes = groups.abs()
        scale = _fit_group_scales(magnitudes)
        # The largest relative scale becomes 128, which FP8 holds exactly and whose top level stays within INT8.
        row_scale[rows] = divided(scale.amax(1), 128).clamp_(min=_SMALLEST_SCALE)
        relative_scale[rows] = (scale / row_scale[rows, None]).clamp_(min=2**-9)
        stored_scale = relative_scale[rows].float() * row_scale[rows, None]
        rank = _look_up(_RANK_OF_CELL, magnitudes, stored_scale)
        nibbles = (rank + 0.5).copysign_(groups).add_(7.5)  # 8 upwards if positive, 7 downwards if negative
        codes[rows] = torch.add(nibbles[0::2], nibbles[1::2], alpha=16).permute(1, 2, 0).flatten(1)
    return {
        "weight": codes.view(torch.int8),
        "weight_s_rel": relative_scale,
        "weight_s_channel": row_scale,
        "weight_codebook": levels(_CODEBOOK, weight.device).clone(),
    }


def _fit_group_scales(magnitudes: Tensor) -> Tensor:
    """Return each group's scale. It starts at the group's largest value and is refitted by least squares."""
    scale = magnitudes.amax(0).clamp_(min=_SMALLEST_SCALE)
    for _ in range(_REFITS):
        level = _look_up(_MAGNITUDE_OF_CELL, magnitudes, scale)
        fitted = pairwise_sum(magnitudes * level, 0) / pairwise_sum(level * level, 0)
        scale = fitted[0].clamp_(min=_SMALLEST_SCALE)
    return scale


def _look_up(table: tuple[float, ...], magnitudes: Tensor, scale: Tensor) -> Tensor:
    """Return the table's entry for the cell in which each scaled magnitude falls."""
    cells = (magnitudes * (scale.reciprocal() * _CELLS)).clamp_(max=_CELLS).int()
    return levels(table, magnitudes.device).index_select(0, cells.flatten()).view(magnitudes.shape)


def packed(tensors: Mapping[str, Tensor], fmt: Format, shape: Shape) -> Packed:
    """Return a W4A4, W4A8 or W6A8 weight's codes and scales."""
    codes = tensors["weight"].view(torch.uint8)
    columns = shape[1]
    if fmt.name == "w4a4":
        row_scale = tensors["weight_scale"].float().reshape(-1, 1)
        return Packed(codes, levels(_TWOS_COMPLEMENT, codes.device), row_scale, columns, columns)

    uniform = levels(range(-8, 8) if fmt.name == "w4a8" else range(-32, 32), codes.device)
    codebook = tensors.get("weight_codebook", uniform).float()
    scale = tensors["weight_s_rel"]
    if scale.dtype != torch.float32:
        scale = byte_values(scale, torch.float8_e4m3fn)
    return Packed(codes, codebook, scale, fmt.group, columns)
