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

_CPU_BATCH_ELEMENTS = 2**17  # whose FP32 temporaries stay in the cache
_GPU_BATCH_ELEMENTS = 2**24


class Norm(NamedTuple):
    """A modulated RMSNorm: ``x / rms(x) * gain[entry] + shift[entry]``, in the dtype of ``shift``."""

    gain: Tensor  # [entries, width], FP32
    shift: Tensor  # [entries, width]
    entry: Tensor  # [rows], int32
    eps: float

    @staticmethod
    def modulated(weight: Tensor, shift: Tensor, scale: Tensor, index: Tensor, eps: float) -> "Norm":
        """Fold AdaLN's scale into a norm's weight. ``index`` gives each row's entry of ``shift`` and ``scale``."""
        return Norm(weight.float() * (1 + scale.float()), shift, index, eps)

    def rows(self, rows: slice) -> "Norm":
        """Return the norm for a slice of the rows."""
        return self._replace(entry=self.entry[rows])


class Residual(NamedTuple):
    """A gated residual connection: ``stream += gate[entry] * y``, in place."""

    stream: Tensor  # [rows, width]
    gate: Tensor  # [entries, width]
    entry: Tensor  # [rows], int32


def chunk_slices(length: int, step: int) -> Iterator[slice]:
    """Yield slices of ``step`` items that cover ``length``. The last may be shorter."""
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def row_batches(x: Tensor | tuple[int, ...]) -> Iterator[slice]:
    """Yield slices of rows whose FP32 temporaries stay small. A bare shape is taken to be on the CPU."""
    shape = x if isinstance(x, tuple) else x.shape
    on_cpu = isinstance(x, tuple) or x.device.type == "cpu"
    elements = _CPU_BATCH_ELEMENTS if on_cpu else _GPU_BATCH_ELEMENTS
    row_elements = max(1, math.prod(shape[1:]))
    return chunk_slices(shape[0], max(1, elements // row_elements))


def pairwise_sum(x: Tensor, dim: int) -> Tensor:
    """Sum along an axis, keeping it. Neighbours are added first, as if padded with zeros to a power of two."""
    x = x.movedim(dim, -1)
    length = x.shape[-1]
    padded_length = 1 << (length - 1).bit_length()
    if padded_length > length:
        x = F.pad(x, (0, padded_length - length))
    while x.shape[-1] > 1:
        x = x[..., 0::2] + x[..., 1::2]
    return x.movedim(-1, dim)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Return the RMSNorm of x's last axis, in FP32."""
    x = x.float()
    mean_square = pairwise_sum(x * x, -1) * (1 / x.shape[-1])
    return x * (mean_square + eps).sqrt().reciprocal() * weight.float()


def divided(x: Tensor, divisor: float) -> Tensor:
    """Divide by a number, correctly rounded on any device. A GPU's ``x / 3`` multiplies by the reciprocal."""
    return x / torch.full_like(x, divisor)


def modulated_norm(x: Tensor, norm: Norm) -> Tensor:
    """Apply a ``Norm`` to ``[rows, width]``."""
    out = norm.shift.new_empty(x.shape)
    for rows in row_batches(x):
        index = norm.entry[rows]
        out[rows] = rms_norm(x[rows], norm.gain[index], norm.eps) + norm.shift[index]
    return out


def swiglu(x: Tensor) -> Tensor:
    """Return ``silu(gate) * value`` for ``x = [gate, value]``. SiLU and the product are each rounded to x's dtype."""
    gate, value = x.chunk(2, dim=-1)
    out = x.new_empty(gate.shape)
    for rows in row_batches(x):
        g = gate[rows].float()
        # F.silu's FP32 bits on a CPU depend on where in a slice a value sits; these don't.
        out[rows] = (g / (1 + torch.exp(-g))).to(x.dtype) * value[rows]
    return out


def add_gated(y: Tensor, residual: Residual) -> Tensor:
    """Add y, times each row's gate, to the residual stream, and return the stream."""
    stream, gate, index = residual
    for rows in row_batches(y):
        stream[rows] = stream[rows].float() + gate[index[rows]].float() * y[rows].float()
    return stream
