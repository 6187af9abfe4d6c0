"""Turning rows into a matrix product's operand: norm and modulation, rotation and quantization."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from h3q.kernels.backend import kernel_for
from h3q.kernels.elementwise import Norm, divided, modulated_norm, row_batches
from h3q.kernels.rotation import rotate

MAX_WIDTH = 65536  # a kernel holds one row in registers, and an INT32 sum of twice as many products could overflow
MIN_SCALE = 1e-30
LARGEST_CODE = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0}


class Encoding(NamedTuple):
    """How rows are quantized: to ``dtype`` with a scale each, after rotating groups of ``rotation`` columns."""

    dtype: torch.dtype
    rotation: int = 1


class Operand(NamedTuple):
    """One side of a matrix product, standing for ``values * scale[..., None]``. Float values have no scale."""

    values: Tensor
    scale: Tensor | None = None

    def rows(self, rows: slice) -> "Operand":
        """Return a slice of the rows."""
        scale = None if self.scale is None else self.scale[rows]
        return Operand(self.values[rows], scale)


def quantize_activations(
    x: Tensor, encoding: Encoding | None, *, norm: Norm | None = None, swiglu: bool = False
) -> Operand:
    """Quantize ``[rows, width]`` in one pass, after an optional norm or SwiGLU.

    The result of the norm or SwiGLU is rounded as if it were stored. Without an encoding, it is what is returned.
    """
    if (encoding or norm or swiglu) and x.numel() and kernel_for("quantize", x.device):
        from h3q.kernels.triton import activations as kernel

        return kernel.quantize_activations(x, encoding, norm=norm, swiglu=swiglu)
    return quantize_activations_torch(x, encoding, norm=norm, swiglu=swiglu)


def quantize_activations_torch(
    x: Tensor, encoding: Encoding | None, *, norm: Norm | None = None, swiglu: bool = False
) -> Operand:
    """The twin of ``quantize_activations``."""
    if swiglu:
        gate, value = x.chunk(2, dim=-1)
        x = F.silu(gate) * value
    if encoding is None:
        return Operand(modulated_norm(x, norm) if norm else x)
    codes = x.new_empty(x.shape, dtype=encoding.dtype)
    scale = x.new_empty(len(x), dtype=torch.float32)
    for rows in row_batches(x):
        values = modulated_norm(x[rows], norm.rows(rows)) if norm else x[rows]
        values = rotate(values, encoding.rotation)
        scale[rows] = divided(values.abs().amax(-1), LARGEST_CODE[encoding.dtype]).clamp(min=MIN_SCALE)
        values = values / scale[rows, None]
        codes[rows] = values.round_() if encoding.dtype == torch.int8 else values
    return Operand(codes, scale)
