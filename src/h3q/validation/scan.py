"""Finding impossible values, which needs no source."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from h3q.checkpoint.inventory import Finding, Layer
from h3q.checkpoint.io.stored import Stored
from h3q.formats import codec
from h3q.kernels.elementwise import row_batches

_LARGEST_WEIGHT = 1e4  # H3's block linears have an RMS of about 0.15
_LARGEST_DENSE = 1e6


def scan_dense(name: str, tensor: Stored) -> Finding | None:
    """Look for NaN, infinity and absurd values in a float tensor."""
    largest = 0.0
    for piece in tensor.pieces(2**24):
        extremes = torch.stack(piece.load().aminmax()).abs()
        largest = max(largest, float(extremes.nan_to_num(torch.inf, torch.inf).max()))
    if largest == math.inf:
        return Finding(name, "holds NaN or infinity")
    if largest > _LARGEST_DENSE:
        return Finding(name, f"holds the absurd value {largest:.3g}")
    return None


def scan_quantized(layer: Layer, tensors: Mapping[str, Tensor]) -> Finding | None:
    """Look for impossible scales and codes in a quantized layer's loaded tensors."""
    assert layer.format is not None
    if layer.format.is_gguf:
        read_rows = codec.stored_rows(tensors, layer.format, layer.shape)
        if all((read_rows(rows).abs() <= _LARGEST_WEIGHT).all() for rows in row_batches(layer.shape)):
            return None
        return Finding(layer.name, "decodes to NaN, infinity or absurd values")

    for suffix, values in tensors.items():
        if suffix in ("weight", "bias") or not values.is_floating_point():
            continue
        if problem := _scale_problem(values, is_codebook=suffix == "weight_codebook"):
            return Finding(f"{layer.name}.{suffix}", problem)
    if problem := _packing_problem(layer, tensors):
        return Finding(layer.name, problem)
    return None


def _scale_problem(values: Tensor, *, is_codebook: bool) -> str | None:
    """Check a float tensor of scales by itself."""
    if not values.isfinite().all() or (not is_codebook and (values < 0).any()):
        return "holds a negative or non-finite scale"
    may_hold_zeros = is_codebook or values.ndim == 2
    is_zero = not values.any() if may_hold_zeros else not values.all()
    if is_zero or values.abs().max() > _LARGEST_WEIGHT:
        return "holds an absurd scale: zero, or far too large"
    return None


def _packing_problem(layer: Layer, tensors: Mapping[str, Tensor]) -> str | None:
    """Check the scales as they multiply out, 8-bit ones included, and the codes."""
    assert layer.format is not None
    packed = codec.packed(tensors, layer.format, layer.shape)
    scale = packed.scale
    if "weight_s_channel" in tensors:
        scale = scale * tensors["weight_s_channel"][:, None]
    # E5M2 and an unscaled FP8 file leave most of their range unused.
    largest_level = 1.0 if layer.format.name.startswith("fp8") else float(packed.levels.nan_to_num().abs().max())
    if not ((scale >= 0) & (scale * largest_level <= _LARGEST_WEIGHT)).all():
        return "its scales are negative, non-finite or absurdly large"

    invalid_codes = (~packed.levels.isfinite()).nonzero().flatten().tolist()
    for rows in row_batches(packed.codes):
        if any((packed.codes[rows].numpy() == code).any() for code in invalid_codes):
            return "its codes hold NaN or infinity"
    return None
