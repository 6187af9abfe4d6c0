"""Cutting a sequence into the tiles that attention's kernels work on."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Grid = tuple[int, int, int]  # a video's frames, rows and columns, in tokens

CUBES = {64: (4, 4, 4), 128: (4, 4, 8), 256: (4, 8, 8)}  # a video tile's frames, rows and columns


class Tiles(NamedTuple):
    """The rows of a sequence, grouped into tiles with a fixed number of slots.

    A tile's real rows come first. Its padding repeats the last of them, so it changes no maximum.
    """

    rows: Tensor  # [tiles, slots], int32
    sizes: Tensor  # [tiles], int32

    @staticmethod
    def of(slots: Tensor) -> "Tiles":
        """Make tiles from ``[tiles, slots]`` of rising row numbers, with -1 in the empty slots wherever those are."""
        real = slots >= 0
        real_first = (~real).int().argsort(dim=1, stable=True)
        rows = slots.gather(1, real_first).cummax(1).values
        return Tiles(rows.int(), real.sum(1).int())

    @staticmethod
    def joined(parts: Sequence["Tiles"]) -> "Tiles":
        """Concatenate tiles that have the same number of slots."""
        return Tiles(torch.cat([part.rows for part in parts]), torch.cat([part.sizes for part in parts]))

    @property
    def real(self) -> Tensor:
        """Whether each slot holds a row of its own, rather than padding."""
        return torch.arange(self.rows.shape[1], device=self.rows.device) < self.sizes[:, None]

    def split(self, slots: int) -> "Tiles":
        """Cut each tile into smaller ones, some of which may be empty."""
        return Tiles(self.rows.view(-1, slots), self.real.view(-1, slots).sum(1).int())

    def means(self, x: Tensor) -> Tensor:
        """Return each tile's mean of ``[rows, width]``, in FP32."""
        return x[self.rows].float().where(self.real[..., None], 0).sum(1) / self.sizes[:, None]


@lru_cache(maxsize=16)
def consecutive_tiles(rows: range, slots: int, device: torch.device) -> Tiles:
    """Cut rows into tiles of consecutive ones."""
    numbers = torch.arange(rows.start, rows.stop, device=device)
    return Tiles.of(F.pad(numbers, (0, -len(rows) % slots), value=-1).view(-1, slots))


def cube_tiles(rows: range, grid: Grid, slots: int, device: torch.device) -> Tiles:
    """Cut a video's tokens into cubes. The tiles, and the rows in each, go by frame, then row, then column."""
    frames, height, width = grid
    t, h, w = CUBES[slots]
    numbers = torch.arange(rows.start, rows.stop, device=device).view(grid)
    padded = F.pad(numbers, (0, -width % w, 0, -height % h, 0, -frames % t), value=-1)
    parts = padded.unflatten(2, (-1, w)).unflatten(1, (-1, h)).unflatten(0, (-1, t))
    return Tiles.of(parts.permute(0, 2, 4, 1, 3, 5).reshape(-1, slots))
