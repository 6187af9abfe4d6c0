"""Launching a kernel under the floating-point rules that make it agree with its twin."""

from typing import Any

import torch
import triton
import triton.language as tl

# Without these the compiler would merge a product into the next sum, and flush tiny values to zero in exp.
EXACT = {"enable_fp_fusion": False, "enable_reflect_ftz": False}


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **options: Any) -> None:
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        kernel[grid](*args, **EXACT | options)


def unit_stride(x: torch.Tensor) -> torch.Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def probe(device: torch.device) -> None:
    """Raise if Triton can't build and launch a kernel."""
    launch(_probe_kernel, (1,), device, torch.empty(1, device=device))


@triton.jit
def _probe_kernel(out: tl.tensor) -> None:
    tl.store(out, 1.0)
