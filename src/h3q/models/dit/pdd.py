"""A bank of PDD output heads. Each predicts one short interval of time, and a step uses the mean of those it covers."""

from itertools import pairwise

from h3q.errors import H3QError
from h3q.models.linear import Linear
from h3q.sampling.schedules import StepPosition
from h3q.spec import shift_sigma


def heads_for_step(position: StepPosition, count: int) -> range:
    """Return which of a bank's ``count`` heads a step covers: at least one."""
    if position.times is None:
        raise H3QError(
            "PDD heads need to know the next noise level, and this step isn't in their schedule. "
            "Sample at transformer.schedule.sigmas, or pass yours to transformer.follow."
        )
    start, stop = (round(count * (1 - time)) for time in position.times)
    start = min(start, count - 1)
    return range(start, max(stop, start + 1))


def fused_head(bank: Linear, count: int, heads: range, shift: float) -> Linear:
    """Return the mean of some heads, weighted by the noise that each removes.

    A bank holds its first head, then each other head's offset from it.
    """
    sigmas = [shift_sigma(1 - head / count, shift) for head in range(heads.start, heads.stop + 1)]
    weights = [(high - low) / (sigmas[0] - sigmas[-1]) for high, low in pairwise(sigmas)]
    tensors = bank.tensors
    for name in tensors.keys() - {"lora_down"}:  # all the others have rows for each head
        rows = tensors[name].chunk(count)
        fused = rows[0]
        for head, weight in zip(heads, weights, strict=True):
            if head > 0:
                fused = fused + weight * rows[head]
        tensors[name] = fused
    return Linear(tensors, None, (bank.shape[0] // count, bank.shape[1]))
