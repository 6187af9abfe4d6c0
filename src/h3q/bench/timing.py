"""Timing contenders in shuffled turns, so that heat and clock drift fall on all alike."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch

from h3q.arithmetic import GIB, relative_error

# A GPU at its power limit averages over about a second, so a contender borrows from or pays for the one before it.
_TURN_SECONDS = 0.75


@dataclass
class Result:
    """One contender's measurements."""

    name: str
    samples_ms: list[float] = field(default_factory=list)
    extra_gib: float | None = None  # peak memory beyond the weights and inputs
    error: float | None = None  # relative L2, against the reference that the suite names
    added_error: float | None = None  # what running as INT8 adds, against the format's own arithmetic
    rate: str | None = None  # of operations or of memory traffic
    skipped: str | None = None

    @property
    def ms(self) -> float:
        """The median time of a call."""
        return statistics.median(self.samples_ms)


@dataclass
class Benchmark:
    """One table of results."""

    title: str
    results: list[Result]
    baseline: str = ""  # the result that speed-ups are taken against
    reference: str = ""  # what errors are taken against


def race(contenders: Mapping[str, Callable[[], object]], device: torch.device, rounds: int) -> dict[str, Result]:
    """Time each contender once a round, in shuffled order. One that runs out of memory is marked as skipped."""
    results = {name: Result(name) for name in contenders}
    repeats = {}  # calls in a turn
    for name, run in contenders.items():
        try:
            results[name].extra_gib = _extra_gib(run, device)  # this run also compiles
            repeats[name] = 1
        except torch.OutOfMemoryError:
            results[name].skipped = "out of memory"
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(repeats), len(repeats)):
            seconds = _seconds(contenders[name], repeats[name], device)
            calls_in_a_turn = round(_TURN_SECONDS / seconds)
            if device.type == "cuda" and repeats[name] == 1 and calls_in_a_turn > 1:
                repeats[name] = calls_in_a_turn
                seconds = _seconds(contenders[name], calls_in_a_turn, device)
            results[name].samples_ms.append(1000 * seconds)
    return results


def float_error(value: torch.Tensor, reference: torch.Tensor) -> float:
    """Return the relative L2 error, worked out in FP32."""
    return relative_error(value.float(), reference.float())


def _seconds(run: Callable[[], object], repeats: int, device: torch.device) -> float:
    """Return the mean time of a call."""

    def now() -> float:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    start = now()
    for _ in range(repeats):
        run()
    return (now() - start) / repeats


def _extra_gib(run: Callable[[], object], device: torch.device) -> float | None:
    """Run once, and return the peak of GPU memory above what was already allocated."""
    if device.type != "cuda":
        run()
        return None
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    run()
    return (torch.cuda.max_memory_allocated(device) - before) / GIB
