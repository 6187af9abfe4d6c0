"""How far a correctly quantized row may lie from its source, worked out from the source and the format alone."""

import math

import torch
from torch import Tensor

from h3q.checkpoint.inventory import Layer

# Multiples of the expected error. Rounding in BF16 costs up to 1.15, and stochastic or learned rounding about 1.4.
LAYER_LIMIT = 1.75
ROW_LIMIT = 3.0

_LARGEST_CODE = {"int8": 127, "w4a4": 7}
# The relative error on Gaussian rows, and the coarsest step near zero as a share of the weight's largest value.
_FLOATING = {
    "fp8": (0.027, 2**-9 / 448),
    "fp8_e5m2": (0.053, 2**-16 / 57344),
    "mxfp8": (0.027, 0.0),
    "nvfp4": (0.095, 2**-9 / 448),
    "w4a8": (0.08, 0.0),
    "w6a8": (0.025, 0.0),
}
_SMALLEST_FP8 = {"fp8": 2**-9, "fp8_e5m2": 2**-16}


def expected_error(layer: Layer, rows: Tensor, largest: float) -> Tensor:
    """Return the L2 error of each of the source's ``rows``, rotated as the layer is.

    ``largest`` is the largest magnitude in the whole weight.
    """
    assert layer.format is not None
    name = layer.format.name
    k = layer.shape[1]
    noise = math.sqrt(k / 12)  # of k roundings to a step of one
    if name in _LARGEST_CODE:
        shared = layer.tensors["weight_scale"].count == 1
        peak = torch.full_like(rows[:, 0], largest) if shared else rows.abs().amax(1)
        return peak / _LARGEST_CODE[name] * noise
    if name in _FLOATING:
        relative, step = _FLOATING[name]
        if name in _SMALLEST_FP8:  # a plain cast doesn't stretch the weight over the type's range
            scale = float(layer.tensors["weight_scale"].load().max())
            if scale == 1:
                return rows.square().sum(1).sqrt() * relative + _SMALLEST_FP8[name] * noise
        return rows.square().sum(1).sqrt() * relative + largest * step * noise
    # A GGUF block spends about half a bit of each weight on scales, and its steps grow with the block's outliers.
    weight = layer.tensors["weight"]
    bits = 8 * weight.nbytes / weight.count - 0.5
    peaks = rows.abs().unfold(1, min(k, 32), min(k, 32)).amax(2)
    return peaks.square().mean(1).sqrt() * math.exp2(1 - bits) * noise * 1.2
