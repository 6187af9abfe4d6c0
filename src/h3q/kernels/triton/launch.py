"""Launching a kernel under the floating-point rules that make it agree with its twin."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import triton
import triton.language as tl

# Without these the compiler would merge a product into the next sum, and flush tiny values to zero in exp.
EXACT = {"enable_fp_fusion": False, "enable_reflect_ftz": False}


_held: ContextVar[dict[str, Callable[[], None]] | None] = ContextVar("held launches", default=None)


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **options: Any) -> None:
    def run() -> None:
        with torch.cuda.device(device.index if device.type == "cuda" else -1):
            kernel[grid](*args, **EXACT | options)

    if (held := _held.get()) is None:
        run()
    else:
        held.setdefault(f"{kernel.cache_key} {options} {_dtypes(args)}", run)


@contextmanager
def compiling_side_by_side() -> Iterator[None]:
    """Hold back the launches of a throwaway run, then make one of each kind at once, so that they compile together.

    They run in no order, so the run's results are meaningless.
    """
    held: dict[str, Callable[[], None]] = {}
    token = _held.set(held)
    try:
        yield
    finally:
        _held.reset(token)
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        runs = {pool.submit(run): run for run in held.values()}
    for future, run in runs.items():
        if future.exception():  # some Pythons' parsers fail when threads interleave; a real fault fails again here
            run()


def _dtypes(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return [_dtypes(part) for part in argument]
    return getattr(getattr(argument, "base", argument), "dtype", type(argument))  # a descriptor has a base


def unit_stride(x: torch.Tensor) -> torch.Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def probe(device: torch.device) -> None:
    """Raise if Triton can't build and launch a kernel."""
    launch(_probe_kernel, (1,), device, torch.empty(1, device=device))


@triton.jit
def _probe_kernel(out: tl.tensor) -> None:
    tl.store(out, 1.0)
