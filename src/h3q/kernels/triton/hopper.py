"""What the Gluon kernels for Hopper share: one warp fills a ring of shared-memory stages, and warpgroups drain it."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

WARPGROUP_ROWS = gl.constexpr(64)
load = tma.async_load if hasattr(tma, "async_load") else tma.async_copy_global_to_shared  # renamed after Triton 3.6
barrier = gl.barrier if hasattr(gl, "barrier") else gl.thread_barrier  # likewise
_WIDEST_SWIZZLE = 128  # bytes


@cache
def multiprocessors(device: torch.device) -> int:
    """Return how many programs a persistent kernel has."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


def tiles_of(matrix: Tensor, rows: int, columns: int) -> Any:
    """Return a TMA descriptor for tiles of 64 to 256 bytes a row. Whatever lies outside the matrix reads as zero."""
    return TensorDescriptor.from_tensor(matrix, [rows, columns], _shared_layout(columns, matrix.element_size()))


@cache
def _shared_layout(columns: int, element_size: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(min(columns * element_size, _WIDEST_SWIZZLE), 8 * element_size, rank=2)


@gluon.jit
def barriers(STAGES: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    """Allocate one barrier for each stage of a ring."""
    ring = gl.allocate_shared_memory(gl.int64, (STAGES, 1), mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(ring.index(stage), count=ARRIVALS)
    return ring


@gluon.jit
def claim(
    full: gl.shared_memory_descriptor, empty: gl.shared_memory_descriptor, step: gl.tensor, BYTES: gl.constexpr
) -> gl.tensor:
    """Wait until the stage for this step has been drained, and announce the bytes that will fill it."""
    stage = step % full.shape[0]
    mbarrier.wait(empty.index(stage), (step // full.shape[0] & 1) ^ 1)
    mbarrier.expect(full.index(stage), BYTES)
    return stage


@gluon.jit
def filled(full: gl.shared_memory_descriptor, step: gl.tensor) -> gl.tensor:
    """Wait until the stage for this step has been filled, and return it."""
    stage = step % full.shape[0]
    mbarrier.wait(full.index(stage), step // full.shape[0] & 1)
    return stage
