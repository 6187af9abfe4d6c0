"""Which tiles of keys each tile of queries sees: VSA's best few of each video, or Sol-Attn's above a threshold."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from h3q.arithmetic import ceil_div
from h3q.kernels.attention8 import MASKED_SCORE
from h3q.kernels.tiles import Grid, Tiles, consecutive_tiles, cube_tiles

SOL_TILE = 64
UNIT = 64  # keys that the sparse kernels take at once, so the empty half of a larger tile costs nothing
VARIANCE_FLOOR = 1e-6


class Segment(NamedTuple):
    """Rows that belong together. A video has a grid of frames, rows and columns; the rest stay dense."""

    rows: range
    grid: Grid | None = None


@dataclass(frozen=True, eq=False)
class Pattern:
    """A sequence's tiles, and the rule by which each chooses the tiles that it sees."""

    tiles: Tiles
    dense: int  # the first tiles, which see and are seen by all
    regions: Tensor | None = None  # VSA's: each one's first tile, its end and how many it keeps
    tau: float = 0.0  # Sol-Attn's, if there are no regions

    @property
    def is_sol(self) -> bool:
        return self.regions is None

    @cached_property
    def units(self) -> Tiles:
        """The tiles cut into units of ``UNIT`` slots."""
        return self.tiles.split(UNIT)

    @cached_property
    def tile_of_row(self) -> Tensor:
        """The tile that each row of the sequence is in."""
        real = self.tiles.real
        tile_of_slot = real.nonzero()[:, 0]
        return tile_of_slot[self.tiles.rows[real].argsort()].int()


def vsa_pattern(
    segments: Sequence[Segment], slots: int, sparsity: float, reference_sparsity: float, device: torch.device
) -> Pattern:
    """Return VSA's pattern. The last video is the one being generated, and any others are references."""
    dense = [consecutive_tiles(rows, slots, device) for rows, grid in segments if rows and not grid]
    videos = [cube_tiles(rows, grid, slots, device) for rows, grid in segments if grid]
    dense_count = sum(len(part.sizes) for part in dense)
    regions = []
    start = dense_count
    for video in videos:
        count = len(video.sizes)
        is_sparse_reference = video is not videos[-1] and sparsity > 0
        kept = kept_tiles(count, reference_sparsity if is_sparse_reference else sparsity)
        regions.append((start, start + count, kept))
        start += count
    return Pattern(Tiles.joined(dense + videos), dense_count, torch.tensor(regions, dtype=torch.int32, device=device))


def kept_tiles(count: int, sparsity: float) -> int:
    """Return how many of a video's tiles VSA keeps. As in training, 1 - 0.9 is just under 0.1."""
    return max(1, math.ceil((1 - sparsity) * count))


def sol_pattern(segments: Sequence[Segment], tau: float, device: torch.device) -> Pattern:
    """Return Sol-Attn's pattern. All that precedes the last segment is dense."""
    video = segments[-1].rows
    tiles = consecutive_tiles(range(video.stop), SOL_TILE, device)
    return Pattern(tiles, ceil_div(video.start, SOL_TILE), tau=tau)


class Route(NamedTuple):
    """One head's choice of tiles.

    ``pooled`` is attention among the tiles' means: all of them for VSA, and those not chosen for Sol-Attn.
    """

    chosen: Tensor  # [query tiles, key tiles]
    pooled: Tensor  # [query tiles, head_dim]
    log_mass: Tensor  # [query tiles]: log2 of the sum of its weights, with the keys centred


def route_torch(q: Tensor, k: Tensor, v: Tensor, pattern: Pattern) -> Route:
    """Choose one head's tiles from their means. Those of the keys must be centred."""
    q = q * (math.log2(math.e) / math.sqrt(q.shape[1]))
    scores = q @ k.T
    tile = torch.arange(len(q), device=q.device)
    chosen = (tile < pattern.dense) | (tile[:, None] < pattern.dense)
    if pattern.regions is None:
        deviation = (q.square() @ k.square().mean(0) + VARIANCE_FLOOR).sqrt()
        chosen |= scores > pattern.tau * deviation[:, None]
        chosen |= (tile - tile[:, None]).abs() <= 1
        scores = (scores + pattern.tiles.sizes.log2()).masked_fill(chosen, MASKED_SCORE)
    else:
        for first, stop, kept in pattern.regions.tolist():
            best = scores[:, first:stop].argsort(dim=1, descending=True, stable=True)[:, :kept]
            chosen.scatter_(1, first + best, True)
    top = scores.amax(1)
    weights = torch.exp2(scores - top[:, None])
    all_chosen = top[:, None] == MASKED_SCORE
    pooled = (weights @ v / weights.sum(1, keepdim=True)).masked_fill(all_chosen, 0)
    return Route(chosen, pooled, top + weights.sum(1).log2())
