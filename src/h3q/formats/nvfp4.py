"""NVFP4: 4-bit floats, an FP8 scale for every 16 columns, and one FP32 scale over those."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from h3q.arithmetic import round_up
from h3q.formats.layout import Format, Shape
from h3q.formats.tables import byte_values, levels, swizzle, unswizzle
from h3q.kernels.activations import MIN_SCALE
from h3q.kernels.elementwise import divided, row_batches
from h3q.kernels.unpack import Packed

_RUN = 16
_LEVELS = tuple(sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))


def encode(weight: Tensor, fmt: Format, largest: Tensor) -> dict[str, Tensor]:
    """ComfyUI's bytes for a BF16 weight."""
    n, k = weight.shape
    overall = divided(largest, 448 * 6)
    overall = (overall.bfloat16().float() if weight.dtype == torch.bfloat16 else overall).clamp(min=MIN_SCALE)
    codes = weight.new_zeros((round_up(n, 16), round_up(k, _RUN) // 2), dtype=torch.uint8)
    scales = weight.new_empty((n, round_up(k, _RUN) // _RUN), dtype=torch.float8_e4m3fn)
    for rows in row_batches(weight):
        runs = F.pad(weight[rows], (0, -k % _RUN)).float().unflatten(1, (-1, _RUN))
        sizes = runs.abs()
        scales[rows] = (divided(sizes.amax(2), 6) / overall).clamp_(max=448)
        step = (scales[rows].float() * overall)[..., None]
        sizes /= step.masked_fill(step == 0, torch.inf)
        # The levels are evenly spaced below 2, from 2 to 4 and above 4, so rounding on each grid finds the code.
        code = torch.minimum((2 * sizes).round_(), sizes.round() + 2).minimum((0.5 * sizes).round_() + 4).clamp_(max=7)
        code = (code + 8 * (runs.signbit() & (step != 0))).flatten(1)
        codes[rows] = torch.add(code[:, 1::2], code[:, 0::2], alpha=16)
    stored_scales = swizzle(scales.view(torch.uint8)).view(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": stored_scales, "weight_scale_2": overall}


def packed(tensors: Mapping[str, Tensor], fmt: Format, shape: Shape) -> Packed:
    codes, (n, k) = tensors["weight"], shape
    scale = byte_values(unswizzle(tensors["weight_scale"])[:n, : -(-k // _RUN)], torch.float8_e4m3fn)
    scale *= tensors["weight_scale_2"].float().reshape(())
    # AWQ multiplies the input by this, which is the same as multiplying the weight's columns.
    smoothing = tensors["pre_quant_scale"].float() if "pre_quant_scale" in tensors else None
    return Packed(codes[:n], levels(_LEVELS, codes.device), scale, _RUN, k, even_is_high=True, column_scale=smoothing)
