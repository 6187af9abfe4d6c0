"""Turning rows into a matrix product's operand: norm and modulation, rotation and quantization."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from h3q.kernels.backend import backend_for
from h3q.kernels.elementwise import Norm, divided, modulated_norm, row_batches
from h3q.kernels.rotation import rotate

MAX_WIDTH = 65536  # a kernel holds one row in registers, and an INT32 sum of twice as many products could overflow
MIN_SCALE = 1e-30
LARGEST_CODE = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0}


class Encoding(NamedTuple):
    """Codes of ``dtype`` with one scale a row, taken after rotating each run of ``rotation`` columns."""

    dtype: torch.dtype
    rotation: int = 1


class Operand(NamedTuple):
    """``values * scale[..., None]``. Float values have no scale."""

    values: Tensor
    scale: Tensor | None = None

    def rows(self, rows: slice) -> "Operand":
        return Operand(self.values[rows], None if self.scale is None else self.scale[rows])


def quantize_activations(
    x: Tensor, encoding: Encoding | None, *, norm: Norm | None = None, swiglu: bool = False
) -> Operand:
    """Encode ``[rows, width]`` in one pass, after a norm or SwiGLU whose result is rounded as if it were stored."""
    if (encoding or norm or swiglu) and x.numel() and backend_for(x.device).triton:
        from h3q.kernels.triton import activations as kernel

        return kernel.quantize_activations(x, encoding, norm=norm, swiglu=swiglu)
    return quantize_activations_torch(x, encoding, norm=norm, swiglu=swiglu)


def quantize_activations_torch(
    x: Tensor, encoding: Encoding | None, *, norm: Norm | None = None, swiglu: bool = False
) -> Operand:
    if swiglu:
        gate, value = x.chunk(2, dim=-1)
        x = F.silu(gate) * value
    if encoding is None:
        return Operand(modulated_norm(x, norm) if norm else x)
    codes = x.new_empty(x.shape, dtype=encoding.dtype)
    scale = x.new_empty(len(x), dtype=torch.float32)
    for rows in row_batches(x):
        v = rotate(modulated_norm(x[rows], norm.rows(rows)) if norm else x[rows], encoding.rotation)
        scale[rows] = divided(v.abs().amax(-1), LARGEST_CODE[encoding.dtype]).clamp(min=MIN_SCALE)
        v = v / scale[rows, None]
        codes[rows] = v.round_() if encoding.dtype == torch.int8 else v
    return Operand(codes, scale)
