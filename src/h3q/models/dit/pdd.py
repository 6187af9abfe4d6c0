"""Where a step lies in its schedule, which Sol-Attn and a bank of PDD heads need to know."""

from itertools import pairwise
from typing import NamedTuple

from h3q.errors import H3QError
from h3q.models.linear import Linear
from h3q.spec import shift_sigma


class Schedule(NamedTuple):
    sigmas: tuple[float, ...]  # the video's noise levels, falling to 0; empty if they aren't known
    flow_shift: float
    audio_shift: float

    def progress(self, sigma: float) -> float:
        step = self._step(sigma)
        return 1 - shift_sigma(sigma, 1 / self.flow_shift) if step is None else step / (len(self.sigmas) - 1)

    def heads(self, sigma: float, count: int) -> range:
        """The heads of a bank whose intervals the step from ``sigma`` covers."""
        if (step := self._step(sigma)) is None:
            raise H3QError(
                f"PDD heads need to know the next noise level, and {sigma:.4f} isn't in their schedule. "
                "Sample at transformer.schedule.sigmas, or pass yours to transformer.follow."
            )
        scale = self.sigmas[0] if self.sigmas[0] >= 0.998 else 1
        first, stop = (
            round(count * (1 - shift_sigma(s / scale, 1 / self.flow_shift))) for s in self.sigmas[step : step + 2]
        )
        return range(min(first, count - 1), max(stop, min(first + 1, count)))

    def _step(self, sigma: float) -> int | None:
        gap, step = min(((abs(level - sigma), i) for i, level in enumerate(self.sigmas[:-1])), default=(1, 0))
        return step if gap < 2e-3 else None


def fused_head(bank: Linear, count: int, heads: range, shift: float) -> Linear:
    """Their mean, weighted by the noise that each removes. A bank holds its first head, then offsets from it."""
    levels = [shift_sigma(1 - j / count, shift) for j in range(heads.start, heads.stop + 1)]
    shares = {
        j: (high - low) / (levels[0] - levels[-1]) for j, (high, low) in zip(heads, pairwise(levels), strict=True)
    }
    tensors = bank.tensors
    for name in tensors.keys() - {"lora_down"}:
        parts = tensors[name].chunk(count)
        tensors[name] = sum((share * parts[j] for j, share in shares.items() if j), parts[0])
    return Linear(tensors, None, (bank.shape[0] // count, bank.shape[1]))
