"""Unpacking a weight of 4, 6 or 8-bit codes into floats, or into the INT8 codes that a product takes."""

from typing import NamedTuple

import torch
from torch import Tensor

from h3q.kernels.backend import backend_for
from h3q.kernels.elementwise import row_batches


class Packed(NamedTuple):
    """``levels[code] * scale[row, column // run] * column_scale[column]``."""

    codes: Tensor  # [rows, bytes], uint8. Six-bit rows are all their low nibbles, then all their top two bits.
    levels: Tensor  # [2**bits], FP32
    scale: Tensor  # [rows, runs], FP32, with any strides
    run: int
    columns: int
    even_is_high: bool = False  # which nibble an even column takes
    column_scale: Tensor | None = None

    @property
    def bits(self) -> int:
        return len(self.levels).bit_length() - 1

    def rows(self, rows: slice) -> "Packed":
        return self._replace(codes=self.codes[rows], scale=self.scale[rows])


def unpack(packed: Packed, dtype: torch.dtype) -> Tensor:
    """``[rows, columns]``, worked out in FP32 and rounded once; for INT8, to within -127 and 127."""
    if backend_for(packed.codes.device).triton:
        from h3q.kernels.triton import unpack as kernel

        return kernel.unpack(packed, dtype)
    return unpack_torch(packed, dtype)


def unpack_torch(packed: Packed, dtype: torch.dtype) -> Tensor:
    k = packed.columns
    out = packed.codes.new_empty((len(packed.codes), k), dtype=dtype)
    for rows in row_batches(out):
        codes = packed.codes[rows]
        if packed.bits < 8:
            low, high = codes[:, : (k + 1) // 2] & 15, codes[:, : (k + 1) // 2] >> 4
            nibbles = torch.stack((high, low) if packed.even_is_high else (low, high), dim=2).flatten(1)
            if packed.bits == 6:
                nibbles |= torch.stack([codes[:, k // 2 :] >> 2 * i & 3 for i in range(4)], dim=2).flatten(1) << 4
            codes = nibbles
        values = packed.levels.index_select(0, codes[:, :k].flatten().int()).view(-1, k)
        scale = packed.scale[rows]
        values *= scale if packed.run == k else scale.repeat_interleave(packed.run, dim=1)[:, :k]
        if packed.column_scale is not None:
            values *= packed.column_scale
        out[rows] = values.round_().clamp_(-127, 127) if dtype == torch.int8 else values
    return out
