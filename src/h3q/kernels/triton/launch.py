"""Launching a kernel under the floating-point rules that make it agree with its twin."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime.jit import JITCallable

# Without these the compiler would merge a product into the next sum, and flush tiny values to zero in exp.
EXACT = {"enable_fp_fusion": False, "enable_reflect_ftz": False}
_NVIDIA_OPTIONS = ("enable_reflect_ftz", "maxnreg")
_MOST_AMD_WARPS = 16  # a program has at most 1,024 threads, and MI300's warps have 64
_COMPILER_THREADS = 8
_ALIGNMENT = 16  # bytes

# For each kind of launch, the function that compiles and loads its kernel. None unless launches are being held back.
_HeldLaunches = dict[str, Callable[[], None]]
_held: ContextVar[_HeldLaunches | None] = ContextVar("held launches", default=None)
_settled: set[int] = set()  # the ids of functions whose cache keys are fixed


def is_amd() -> bool:
    """Return whether kernels are compiled for AMD's GPUs."""
    return bool(torch.version.hip)


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **options: Any) -> None:
    """Launch a kernel on a device. ``options`` are its constants and the compiler's settings."""
    _settle_cache_key(kernel)
    options = EXACT | options
    if is_amd():
        options = {name: value for name, value in options.items() if name not in _NVIDIA_OPTIONS}
        options["num_warps"] = min(options.get("num_warps", 4), _MOST_AMD_WARPS)

    def compile_and_load() -> None:
        with _on(device):
            compiled = kernel.run(*args, grid=grid, warmup=True, **options)
            with suppress(Exception):  # a kernel that can't be loaded says so when it is launched
                _ = compiled.run  # asking for the launcher builds it

    held = _held.get()
    if held is None:
        with _on(device):
            kernel.run(*args, grid=grid, warmup=False, **options)
    else:
        held.setdefault(f"{id(kernel)} {options} {_dtypes(args)}", compile_and_load)


def _on(device: torch.device) -> torch.cuda.device:
    return torch.cuda.device(device.index if device.type == "cuda" else -1)


@contextmanager
def compiling_side_by_side() -> Iterator[None]:
    """Hold back the launches of a throwaway run, then compile and load one kernel of each kind, in parallel.

    None is launched, since Triton's launcher can crash the process while other threads are loading kernels.
    """
    held: _HeldLaunches = {}
    with _holding(held):
        yield
    with ThreadPoolExecutor(min(_COMPILER_THREADS, os.cpu_count() or 1)) as pool:
        attempts = {pool.submit(work): work for work in held.values()}
    for attempt, work in attempts.items():
        if attempt.exception():  # some Pythons' parsers fail when threads interleave; a real fault fails again here
            work()


@contextmanager
def launching_at_once() -> Iterator[None]:
    """Let launches through, even inside ``compiling_side_by_side``."""
    with _holding(None):
        yield


@contextmanager
def _holding(held: _HeldLaunches | None) -> Iterator[None]:
    token = _held.set(held)
    try:
        yield
    finally:
        _held.reset(token)


def _settle_cache_key(function: Any) -> None:
    """Work out a function's key in Triton's cache, after the keys of all that it calls.

    In Triton 3.6 a key depends on which callees already have theirs. A run that met the kernels in another order, as
    the first one after their checks does, would compile them again.
    """
    if id(function) in _settled or not isinstance(function, JITCallable):
        return
    _settled.add(id(function))
    names = function.fn.__code__.co_names
    used = [function.fn.__globals__.get(name) for name in names]
    modules = [value for value in used if isinstance(value, ModuleType)]
    for callee in used + [vars(module).get(name) for module in modules for name in names]:
        _settle_cache_key(callee)
    _ = function.cache_key


def _dtypes(argument: Any) -> Any:
    """Return the types in a launch's arguments, which tell its compiled forms apart."""
    if isinstance(argument, tuple):
        return [_dtypes(part) for part in argument]
    tensor = getattr(argument, "base", argument)  # a descriptor has a base
    return getattr(tensor, "dtype", type(argument))


def unit_stride(x: Tensor) -> Tensor:
    """Return x with its last axis contiguous."""
    return x if x.stride(-1) == 1 else x.contiguous()


def aligned(x: Tensor) -> Tensor:
    """Return x with every row starting on 16 bytes, as wide loads need. A ragged row is padded with zeros."""
    size = x.element_size()
    missing_bytes = -x.shape[-1] * size % _ALIGNMENT
    if missing_bytes:
        return F.pad(x.contiguous().view(torch.uint8), (0, missing_bytes)).view(x.dtype)
    strides_fit = all(stride and stride * size % _ALIGNMENT == 0 for stride in x.stride()[:-1])
    if x.stride(-1) == 1 and x.data_ptr() % _ALIGNMENT == 0 and strides_fit:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def probe(device: torch.device) -> None:
    """Raise if Triton can't build and launch a kernel."""
    with launching_at_once():
        launch(_probe_kernel, (1,), device, torch.empty(1, dtype=torch.float32, device=device))


@triton.jit
def _probe_kernel(out: tl.tensor) -> None:
    tl.store(out, 1.0)
