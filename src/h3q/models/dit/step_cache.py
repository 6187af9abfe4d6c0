"""A first-block cache: if the first block does about what it did at the last full step, so would the others."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from h3q.kernels.elementwise import pairwise_sum, row_batches


class StepCache:
    """Its tensors are changes to the residual stream, ``[rows, hidden]``."""

    def __init__(self) -> None:
        self.skipped = False  # the latest step
        self._last: tuple[Tensor, Tensor] | None = None  # the first block's and the rest's, at the last full step
        self._sigma = 0.0

    def begin(self, sigma: float) -> None:
        """Noise that hasn't fallen means another clip."""
        if sigma >= self._sigma:
            self._last = None
        self._sigma = sigma

    def run_(
        self, x: Tensor, first: Callable[[], object], rest: Callable[[], object], agrees: Callable[[Tensor], bool]
    ) -> None:
        """``agrees`` is given each row's sums of ``|change - last change|`` and of ``|last change|``."""
        change = _change(x, first)
        if self._last and self._last[0].shape == x.shape and agrees(_sums(change, self._last[0])):
            self.skipped = True
            x += self._last[1]
        else:
            self.skipped, self._last = False, None  # frees them, and leaves nothing half done if this is interrupted
            self._last = change, _change(x, rest)


def within(threshold: float, sums: Tensor, streams: Sequence[range]) -> bool:
    """Each stream is tested alone, or the video's many rows would hide a change in the audio. ``sums`` is batched."""
    totals = (sums[:, rows.start : rows.stop].cpu().double().sum(1) for rows in streams)
    return all(bool((total[:, 0] <= threshold * total[:, 1]).all()) for total in totals)


def _change(x: Tensor, run: Callable[[], object]) -> Tensor:
    before = x.clone()
    run()
    return torch.sub(x, before, out=before)


def _sums(change: Tensor, last: Tensor) -> Tensor:
    """In a fixed order, so that a step is skipped or not however the rows are split."""
    sums = change.new_empty((len(change), 2), dtype=torch.float32)
    for rows in row_batches(change):
        for column, part in enumerate((change[rows].float() - last[rows], last[rows].float())):
            sums[rows, column] = pairwise_sum(part.abs(), 1)[:, 0]
    return sums
