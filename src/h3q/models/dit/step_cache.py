"""A first-block cache: if the first block does about what it did at the last full step, so would the others."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from h3q.kernels.elementwise import pairwise_sum, row_batches


class _Changes(NamedTuple):
    """What the blocks added to the residual stream at a full step, each ``[rows, hidden]``."""

    first_block: Tensor
    other_blocks: Tensor


class StepCache:
    """The state of one clip's cache."""

    def __init__(self) -> None:
        self.skipped = False  # whether the latest step ran only its first block
        self._last: _Changes | None = None

    def run_(self, x: Tensor, blocks: Iterator[int], is_close: Callable[[Tensor], bool]) -> Iterator[int]:
        """Advance ``blocks``, which update ``x`` in place, or only the first if the rest's last change can be reused.

        ``is_close`` is given each row's sums of ``|change - last change|`` and of ``|last change|``.
        """
        before = x.clone()
        yield next(blocks)
        first_change = torch.sub(x, before, out=before)
        if self._last and self._last.first_block.shape == x.shape:
            self.skipped = is_close(_row_sums(first_change, self._last.first_block))
            if self.skipped:
                x += self._last.other_blocks
                return
        self.skipped = False
        self._last = None  # frees the memory, and leaves nothing half done if the step is interrupted
        before = x.clone()
        yield from blocks
        self._last = _Changes(first_change, torch.sub(x, before, out=before))


def is_within(threshold: float, sums: Tensor, streams: Sequence[range]) -> bool:
    """Return whether every stream's relative L1 change is within the threshold. ``sums`` is ``[batch, rows, 2]``.

    Each stream is tested alone, or the video's many rows would hide a change in the audio.
    """
    for rows in streams:
        distance, size = sums[:, rows.start : rows.stop].cpu().double().sum(1).unbind(1)
        if not (distance <= threshold * size).all():
            return False
    return True


def _row_sums(change: Tensor, last: Tensor) -> Tensor:
    """Return each row's two sums, in a fixed order, so that a step is skipped or not however the rows are split."""
    sums = change.new_empty((len(change), 2), dtype=torch.float32)
    for rows in row_batches(change):
        sums[rows, 0] = pairwise_sum((change[rows].float() - last[rows]).abs(), 1)[:, 0]
        sums[rows, 1] = pairwise_sum(last[rows].float().abs(), 1)[:, 0]
    return sums
