"""The steps between a block's matrix products, in plain PyTorch.

Each works in FP32 and rounds once, with every sum in a fixed order. A row's result therefore doesn't depend on the
rows around it, and the fused kernels reproduce it bit for bit.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Norm(NamedTuple):
    """``x / rms(x) * gain[entry] + shift[entry]``, in the dtype of ``shift``."""

    gain: Tensor  # [entries, width], FP32
    shift: Tensor  # [entries, width]
    entry: Tensor  # [rows], int32
    eps: float

    @staticmethod
    def modulated(weight: Tensor, shift: Tensor, scale: Tensor, index: Tensor, eps: float) -> "Norm":
        return Norm(weight.float() * (1 + scale.float()), shift, index, eps)

    def rows(self, rows: slice) -> "Norm":
        return self._replace(entry=self.entry[rows])


class Residual(NamedTuple):
    """``stream += gate[entry] * y``, in place."""

    stream: Tensor  # [rows, width]
    gate: Tensor  # [entries, width]
    entry: Tensor  # [rows], int32


def chunk_slices(length: int, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def row_batches(x: Tensor | tuple[int, ...]) -> Iterator[slice]:
    """Slices of rows whose FP32 temporaries stay small: within the cache on a CPU, which a bare shape implies."""
    shape, elements = (x, 2**17) if isinstance(x, tuple) else (x.shape, 2**17 if x.device.type == "cpu" else 2**24)
    return chunk_slices(shape[0], max(1, elements // max(1, math.prod(shape[1:]))))


def pairwise_sum(x: Tensor, dim: int) -> Tensor:
    """The sum along an axis, which stays: neighbours first, as if padded with zeros to a power of two."""
    x = x.movedim(dim, -1)
    if padding := (1 << (x.shape[-1] - 1).bit_length()) - x.shape[-1]:
        x = F.pad(x, (0, padding))
    while x.shape[-1] > 1:
        x = x[..., 0::2] + x[..., 1::2]
    return x.movedim(-1, dim)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """The FP32 result."""
    x = x.float()
    return x * (pairwise_sum(x * x, -1) * (1 / x.shape[-1]) + eps).sqrt().reciprocal() * weight.float()


def divided(x: Tensor, divisor: float) -> Tensor:
    """True division on any device; a GPU would multiply by a plain number's reciprocal."""
    return x / torch.full_like(x, divisor)


def modulated_norm(x: Tensor, norm: Norm) -> Tensor:
    out = norm.shift.new_empty(x.shape)
    for rows in row_batches(x):
        index = norm.entry[rows]
        out[rows] = rms_norm(x[rows], norm.gain[index], norm.eps) + norm.shift[index]
    return out


def swiglu(x: Tensor) -> Tensor:
    """``silu(gate) * value`` for ``x = [gate, value]``, with SiLU and the product each rounded to x's dtype."""
    gate, value = x.chunk(2, dim=-1)
    out = x.new_empty(gate.shape)
    for rows in row_batches(x):
        g = gate[rows].float()
        # F.silu's FP32 bits on a CPU depend on where in a slice a value sits; these don't.
        out[rows] = (g / (1 + torch.exp(-g))).to(x.dtype) * value[rows]
    return out


def add_gated(y: Tensor, residual: Residual) -> Tensor:
    stream, gate, index = residual
    for rows in row_batches(y):
        stream[rows] = stream[rows].float() + gate[index[rows]].float() * y[rows].float()
    return stream
