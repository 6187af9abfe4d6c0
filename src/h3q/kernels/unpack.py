"""Unpacking a weight of 4, 6 or 8-bit codes into floats, or into the INT8 codes that a product takes."""

from typing import NamedTuple

import torch
from torch import Tensor

from h3q.arithmetic import ceil_div
from h3q.kernels.backend import kernel_for
from h3q.kernels.elementwise import row_batches


class Packed(NamedTuple):
    """A quantized weight, standing for ``levels[code] * scale[row, column // run] * column_scale[column]``."""

    codes: Tensor  # [rows, bytes], uint8. Six-bit rows are all their low nibbles, then all their top two bits.
    levels: Tensor  # [2**bits], FP32
    scale: Tensor  # [rows, runs], FP32, with any strides
    run: int  # columns that share a scale
    columns: int
    even_is_high: bool = False  # which nibble an even column takes
    column_scale: Tensor | None = None

    @property
    def bits(self) -> int:
        return len(self.levels).bit_length() - 1

    def rows(self, rows: slice) -> "Packed":
        """Return a slice of the rows."""
        return self._replace(codes=self.codes[rows], scale=self.scale[rows])


def unpack(packed: Packed, dtype: torch.dtype) -> Tensor:
    """Return the weight as ``[rows, columns]``, worked out in FP32 and rounded once. INT8 is clamped to 127."""
    if kernel_for("unpack", packed.codes.device):
        from h3q.kernels.triton import unpack as kernel

        return kernel.unpack(packed, dtype)
    return unpack_torch(packed, dtype)


def unpack_torch(packed: Packed, dtype: torch.dtype) -> Tensor:
    """The twin of ``unpack``."""
    columns = packed.columns
    out = packed.codes.new_empty((len(packed.codes), columns), dtype=dtype)
    for rows in row_batches(out):
        codes = _split_codes(packed.rows(rows))
        values = packed.levels.index_select(0, codes.flatten().int()).view(-1, columns)
        scale = packed.scale[rows]
        if packed.run != columns:
            scale = scale.repeat_interleave(packed.run, dim=1)[:, :columns]
        values *= scale
        if packed.column_scale is not None:
            values *= packed.column_scale
        out[rows] = values.round_().clamp_(-127, 127) if dtype == torch.int8 else values
    return out


def _split_codes(packed: Packed) -> Tensor:
    """Return the codes one to a byte, as ``[rows, columns]``."""
    columns = packed.columns
    if packed.bits == 8:
        return packed.codes[:, :columns]
    pairs = packed.codes[:, : ceil_div(columns, 2)]
    low, high = pairs & 15, pairs >> 4
    codes = torch.stack((high, low) if packed.even_is_high else (low, high), dim=2).flatten(1)
    if packed.bits == 6:
        fours = packed.codes[:, columns // 2 :]
        top_bits = torch.stack([(fours >> shift) & 3 for shift in (0, 2, 4, 6)], dim=2).flatten(1)
        codes |= top_bits << 4
    return codes[:, :columns]
