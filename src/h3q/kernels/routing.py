"""Which tiles of keys each tile of queries sees: VSA's best few of each video, or Sol-Attn's above a threshold."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from h3q.kernels.tiles import Tiles, cubes, runs

SOL_TILE = 64
UNIT = 64  # keys that the sparse kernels take at once, so the empty half of a larger tile costs nothing
VARIANCE_FLOOR = 1e-6


class Segment(NamedTuple):
    """Rows that belong together. A video has a grid of frames, rows and columns; the rest stay dense."""

    rows: range
    grid: tuple[int, int, int] | None = None


@dataclass(frozen=True, eq=False)
class Pattern:
    tiles: Tiles
    dense: int  # the first tiles, which see and are seen by all
    regions: Tensor | None = None  # VSA's: each one's first tile, its end and how many it keeps
    tau: float = 0.0  # Sol-Attn's, if there are no regions

    @cached_property
    def units(self) -> Tiles:
        return self.tiles.split(UNIT)

    @cached_property
    def tile_of_row(self) -> Tensor:
        rows, real = self.tiles.rows, self.tiles.real
        return real.nonzero()[:, 0][rows[real].argsort()].int()


def vsa_pattern(
    segments: Sequence[Segment], slots: int, sparsity: float, reference_sparsity: float, device: torch.device
) -> Pattern:
    """The last video is the one being generated, and any others are references."""
    parts = [runs(rows, slots, device) for rows, grid in segments if rows and not grid]
    videos = [cubes(rows, grid, slots, device) for rows, grid in segments if grid]
    regions, start = [], sum(len(part.sizes) for part in parts)
    for video in videos:
        count, dropped = len(video.sizes), sparsity if video is videos[-1] or not sparsity else reference_sparsity
        regions.append((start, start := start + count, kept_tiles(count, dropped)))
    return Pattern(Tiles.joined(parts + videos), regions[0][0], torch.tensor(regions, dtype=torch.int32, device=device))


def kept_tiles(count: int, sparsity: float) -> int:
    """In doubles, as in training: 1 - 0.9 is just under 0.1."""
    return max(1, math.ceil((1 - sparsity) * count))


def sol_pattern(segments: Sequence[Segment], tau: float, device: torch.device) -> Pattern:
    """All that precedes the last segment is dense."""
    video = segments[-1].rows
    return Pattern(runs(range(video.stop), SOL_TILE, device), math.ceil(video.start / SOL_TILE), tau=tau)


class Route(NamedTuple):
    """For one head. ``pooled`` is attention among the tiles' means: all for VSA, and those not chosen for Sol-Attn."""

    chosen: Tensor  # [query tiles, key tiles]
    pooled: Tensor  # [query tiles, head_dim]
    log_mass: Tensor  # [query tiles]: log2 of the sum of its weights, with the keys centred


def route_torch(q: Tensor, k: Tensor, v: Tensor, pattern: Pattern) -> Route:
    """From the tiles' means, with those of the keys centred."""
    q = q * (math.log2(math.e) / math.sqrt(q.shape[1]))
    scores, tile = q @ k.T, torch.arange(len(q), device=q.device)
    chosen = (tile < pattern.dense) | (tile[:, None] < pattern.dense)
    if pattern.regions is None:
        deviation = (q.square() @ k.square().mean(0) + VARIANCE_FLOOR).sqrt()
        chosen |= (scores > pattern.tau * deviation[:, None]) | ((tile - tile[:, None]).abs() <= 1)
        scores = (scores + pattern.tiles.sizes.log2()).masked_fill(chosen, -1e30)
    else:
        for first, stop, kept in pattern.regions.tolist():
            best = scores[:, first:stop].argsort(dim=1, descending=True, stable=True)[:, :kept]
            chosen.scatter_(1, first + best, True)
    top = scores.amax(1)
    weights = torch.exp2(scores - top[:, None])
    pooled = (weights @ v / weights.sum(1, keepdim=True)).masked_fill(top[:, None] == -1e30, 0)  # all are chosen
    return Route(chosen, pooled, top + weights.sum(1).log2())
