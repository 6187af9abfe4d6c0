"""What the formats share: the value of every code, and the swizzled order of block scales."""

from collections.abc import Iterable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from h3q.arithmetic import round_up


@cache
def byte_levels(dtype: torch.dtype, device: torch.device) -> Tensor:
    """The value of each byte as an 8-bit type. Through this table, a device needs no support for the type."""
    return torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype).float().to(device)


@cache
def levels(values: Iterable[float], device: torch.device) -> Tensor:
    return torch.tensor(list(values), dtype=torch.float32, device=device)


def byte_values(stored: Tensor, dtype: torch.dtype) -> Tensor:
    return (
        byte_levels(dtype, stored.device).index_select(0, stored.view(torch.uint8).flatten().int()).view(stored.shape)
    )


def swizzle(scales: Tensor) -> Tensor:
    """Bytes ``[rows, runs]``, padded and laid out in tiles of 128 rows by 4 runs, as cuBLAS reads them."""
    rows, runs = round_up(len(scales), 128), round_up(scales.shape[1], 4)
    padded = F.pad(scales, (0, runs - scales.shape[1], 0, rows - len(scales)))
    return padded.view(rows // 128, 4, 32, runs // 4, 4).permute(0, 3, 2, 1, 4).reshape(rows, runs)


def unswizzle(scales: Tensor) -> Tensor:
    rows, runs = scales.shape
    return scales.view(torch.uint8).view(rows // 128, runs // 4, 32, 4, 4).permute(0, 3, 2, 1, 4).reshape(rows, runs)
