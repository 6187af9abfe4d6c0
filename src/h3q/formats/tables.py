"""What the formats share: the value of every code, and the swizzled order of block scales."""

from collections.abc import Iterable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from h3q.arithmetic import round_up

# cuBLAS reads block scales in tiles of this size. Within a tile, the rows are dealt out into four bands of 32.
TILE_ROWS = 128
_TILE_COLUMNS = 4
_BANDS = 4
_BAND_ROWS = TILE_ROWS // _BANDS


@cache
def byte_levels(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return the value of each byte as an 8-bit type. With this table, a device needs no support for the type."""
    return torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype).float().to(device)


@cache
def levels(values: Iterable[float], device: torch.device) -> Tensor:
    """Return a table of FP32 values on a device. It is shared, so don't change it."""
    return torch.tensor(list(values), dtype=torch.float32, device=device)


def byte_values(stored: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the FP32 values of bytes that hold an 8-bit type."""
    codes = stored.view(torch.uint8).flatten().int()
    return byte_levels(dtype, stored.device).index_select(0, codes).view(stored.shape)


def swizzle(scales: Tensor) -> Tensor:
    """Pad the bytes of ``[rows, groups]`` block scales, and lay them out in cuBLAS's tiles."""
    rows = round_up(len(scales), TILE_ROWS)
    columns = round_up(scales.shape[1], _TILE_COLUMNS)
    padded = F.pad(scales, (0, columns - scales.shape[1], 0, rows - len(scales)))
    tiles = padded.view(rows // TILE_ROWS, _BANDS, _BAND_ROWS, columns // _TILE_COLUMNS, _TILE_COLUMNS)
    return tiles.permute(0, 3, 2, 1, 4).reshape(rows, columns)


def unswizzle(scales: Tensor) -> Tensor:
    """Return swizzled block scales as bytes in plain order, still padded."""
    rows, columns = scales.shape
    shape = (rows // TILE_ROWS, columns // _TILE_COLUMNS, _BAND_ROWS, _BANDS, _TILE_COLUMNS)
    return scales.view(torch.uint8).view(shape).permute(0, 3, 2, 1, 4).reshape(rows, columns)
