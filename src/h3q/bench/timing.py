"""Timing contenders in shuffled turns, so that heat and clock drift fall on all alike."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch

# A GPU at its power limit averages over about a second, so a contender borrows from or pays for the one before it.
_TURN_SECONDS = 0.75


@dataclass
class Result:
    name: str
    samples_ms: list[float] = field(default_factory=list)
    extra_gib: float | None = None  # peak memory beyond the weights and inputs
    error: float | None = None  # relative L2, against the reference that the suite names
    rate: str | None = None  # of operations or of memory traffic
    skipped: str | None = None

    @property
    def ms(self) -> float:
        return statistics.median(self.samples_ms)


@dataclass
class Benchmark:
    title: str
    results: list[Result]
    baseline: str = ""  # the result that speed-ups are taken against
    reference: str = ""  # what errors are taken against


def race(contenders: Mapping[str, Callable[[], object]], device: torch.device, rounds: int) -> dict[str, Result]:
    results = {name: Result(name) for name in contenders}
    repeats = {}
    for name, run in contenders.items():
        try:
            results[name].extra_gib = _extra_gib(run, device)  # this run also compiles
            repeats[name] = 1
        except torch.OutOfMemoryError:
            results[name].skipped = "out of memory"
    order = random.Random(0)
    for _ in range(rounds):
        for name, count in order.sample(list(repeats.items()), len(repeats)):
            seconds = _seconds(contenders[name], count, device)
            if count == 1 and device.type == "cuda" and (count := round(_TURN_SECONDS / seconds)) > 1:
                repeats[name], seconds = count, _seconds(contenders[name], count, device)
            results[name].samples_ms.append(1000 * seconds)
    return results


def relative_error(value: torch.Tensor, reference: torch.Tensor) -> float:
    return float((value.float() - reference.float()).norm() / reference.float().norm())


def _seconds(run: Callable[[], object], repeats: int, device: torch.device) -> float:
    def now() -> float:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    start = now()
    for _ in range(repeats):
        run()
    return (now() - start) / repeats


def _extra_gib(run: Callable[[], object], device: torch.device) -> float | None:
    if device.type != "cuda":
        run()
        return None
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    run()
    return (torch.cuda.max_memory_allocated(device) - before) / 2**30
