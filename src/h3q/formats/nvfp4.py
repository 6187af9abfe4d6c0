"""NVFP4: 4-bit floats, an FP8 scale for every 16 columns, and one FP32 scale over those."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from h3q.arithmetic import ceil_div, round_up
from h3q.formats.fp8 import LARGEST_E4M3
from h3q.formats.layout import Format, Shape
from h3q.formats.tables import byte_values, levels, swizzle, unswizzle
from h3q.kernels.activations import MIN_SCALE
from h3q.kernels.elementwise import divided, row_batches
from h3q.kernels.unpack import Packed

_GROUP = 16
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_LEVELS = (*_MAGNITUDES, *(-magnitude for magnitude in _MAGNITUDES))
_SIGN_BIT = 8


def encode(weight: Tensor, fmt: Format, largest: Tensor) -> dict[str, Tensor]:
    """Quantize a weight to NVFP4. A BF16 weight gives ComfyUI's bytes."""
    row_count, columns = weight.shape
    padded_columns = round_up(columns, _GROUP)
    global_scale = divided(largest, LARGEST_E4M3 * _MAGNITUDES[-1])
    if weight.dtype == torch.bfloat16:
        global_scale = global_scale.bfloat16().float()
    global_scale = global_scale.clamp(min=MIN_SCALE)

    codes = weight.new_zeros((round_up(row_count, 16), padded_columns // 2), dtype=torch.uint8)
    scales = weight.new_empty((row_count, padded_columns // _GROUP), dtype=torch.float8_e4m3fn)
    for rows in row_batches(weight):
        groups = F.pad(weight[rows], (0, padded_columns - columns)).float().unflatten(1, (-1, _GROUP))
        magnitudes = groups.abs()
        scales[rows] = (divided(magnitudes.amax(2), _MAGNITUDES[-1]) / global_scale).clamp_(max=LARGEST_E4M3)
        step = (scales[rows].float() * global_scale)[..., None]
        magnitudes /= step.masked_fill(step == 0, torch.inf)
        negative = groups.signbit() & (step != 0)
        nibbles = _nearest_code(magnitudes)
        nibbles = torch.where(negative, nibbles + _SIGN_BIT, nibbles).flatten(1)
        codes[rows] = torch.add(nibbles[:, 1::2], nibbles[:, 0::2], alpha=16)
    stored_scales = swizzle(scales.view(torch.uint8)).view(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": stored_scales, "weight_scale_2": global_scale}


def _nearest_code(magnitudes: Tensor) -> Tensor:
    """Return the code of the nearest level. The levels are evenly spaced below 2, from 2 to 4, and above 4."""
    below_two = (2 * magnitudes).round_()
    up_to_four = magnitudes.round() + 2
    above_four = (0.5 * magnitudes).round_() + 4
    return below_two.minimum(up_to_four).minimum(above_four).clamp_(max=len(_MAGNITUDES) - 1)


def packed(tensors: Mapping[str, Tensor], fmt: Format, shape: Shape) -> Packed:
    """Return an NVFP4 weight's codes and scales."""
    rows, columns = shape
    codes = tensors["weight"][:rows]
    block_scales = unswizzle(tensors["weight_scale"])[:rows, : ceil_div(columns, _GROUP)]
    scale = byte_values(block_scales, torch.float8_e4m3fn)
    scale *= tensors["weight_scale_2"].float().reshape(-1, 1)  # stacked layers have one for each row
    # AWQ multiplies the input by this, which is the same as multiplying the weight's columns.
    smoothing = tensors["pre_quant_scale"].float() if "pre_quant_scale" in tensors else None
    table = levels(_LEVELS, codes.device)
    return Packed(codes, table, scale, _GROUP, columns, even_is_high=True, column_scale=smoothing)
