"""Exact attention, on the fastest kernel whose result for a head doesn't depend on the other heads.

The choice looks at the device, the dtype, the head size and the length. It never looks at the number of heads, which a
memory setting changes.
"""

import logging
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention, can_use_flash_attention
from torch.nn.attention import SDPBackend, sdpa_kernel

from h3q.arithmetic import ceil_div
from h3q.errors import one_line
from h3q.kernels.backend import kernel_for
from h3q.kernels.elementwise import chunk_slices

log = logging.getLogger(__name__)

_QUERY_TILE = 2048
_TRITON_HEAD_SIZES = (64, 128)
# FlashAttention 2 splits the keys, which reorders its sums, when its tiles of 64 queries are too few to give each
# multiprocessor two.
_FLASH_QUERY_TILE = 64
_FLASH_TILES_PER_MULTIPROCESSOR = 2
_OUT_OF_MEMORY_SIGNS = ("out of memory", "alloc_failed", "allocation_failed")


class _Kernel(NamedTuple):
    name: str
    accepts: Callable[[Tensor, Tensor, Tensor], bool]
    run: Callable[[Tensor, Tensor, Tensor], Tensor]


# The kernels that have raised, each with the device, dtype and head size. They aren't tried for those again.
_failed: set[tuple[str, torch.device, torch.dtype, int]] = set()


def exact_attention(q: Tensor, k: Tensor, v: Tensor, *, is_prompt: bool = False) -> Tensor:
    """Return attention on ``[batch, heads, tokens, head_dim]``.

    A prompt's goes without cuDNN, which takes longer to plan for each new length than the attention takes to run.
    """
    if q.device.type == "cpu":
        return F.scaled_dot_product_attention(q, k, v)
    return accelerated_attention(q, k, v, is_prompt=is_prompt)


def accelerated_attention(q: Tensor, k: Tensor, v: Tensor, *, is_prompt: bool = False) -> Tensor:
    """Return attention from the first kernel that accepts the inputs and doesn't raise."""
    for kernel in _PROMPT_KERNELS if is_prompt else _KERNELS:
        key = (kernel.name, q.device, q.dtype, q.shape[-1])
        if key in _failed or not kernel.accepts(q, k, v):
            continue
        try:
            out = kernel.run(q, k, v)
        except RuntimeError as error:
            _raise_if_out_of_memory(error)
            _failed.add(key)
            log.warning("attention: %s failed (%s), so a slower kernel runs from now on", kernel.name, one_line(error))
            continue
        is_slowed = not is_prompt and kernel is not _CUDNN and q.shape[2] > _QUERY_TILE
        if is_slowed and _is_nvidia(q.device):
            _announce_without_cudnn(q.dtype, kernel.name)
        return out
    return tiled_attention(q, k, v)


def tiled_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Return attention worked out in FP32 on fixed tiles, which bounds its memory and fixes its bits on any device."""
    out = torch.empty_like(q)
    for head in chunk_slices(q.shape[1], 1):
        keys = k[:, head].float().contiguous()
        values = v[:, head].float().contiguous()
        for rows in chunk_slices(q.shape[2], _QUERY_TILE):
            queries = q[:, head, rows].float().contiguous()
            out[:, head, rows] = F.scaled_dot_product_attention(queries, keys, values)
    return out


def _raise_if_out_of_memory(error: RuntimeError) -> None:
    """Pass on a lack of memory, so that it never chooses the kernel. cuDNN reports its own as a plain error."""
    if isinstance(error, torch.OutOfMemoryError):
        raise error
    if any(sign in str(error).lower() for sign in _OUT_OF_MEMORY_SIGNS):
        raise torch.OutOfMemoryError(str(error)) from error


def _is_nvidia(device: torch.device) -> bool:
    """Return whether the device is an NVIDIA GPU of the RTX 30 generation or later."""
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 0)


def _cudnn_accepts(q: Tensor, k: Tensor, v: Tensor) -> bool:
    if not _is_nvidia(q.device):
        return False
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return can_use_cudnn_attention(SDPAParams(q, k, v, None, 0.0, False, False))


def _flash_accepts(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Accept only lengths at which even a single head fills the GPU."""
    if not _is_nvidia(q.device):
        return False
    multiprocessors = torch.cuda.get_device_properties(q.device).multi_processor_count
    if ceil_div(q.shape[2], _FLASH_QUERY_TILE) < _FLASH_TILES_PER_MULTIPROCESSOR * multiprocessors:
        return False
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return can_use_flash_attention(SDPAParams(q, k, v, None, 0.0, False, False))


def _triton_accepts(q: Tensor, k: Tensor, v: Tensor) -> bool:
    if q.element_size() != 2 or q.shape[-1] not in _TRITON_HEAD_SIZES:
        return False
    return kernel_for("exact_attention", q.device) is not None


def _efficient_accepts(q: Tensor, k: Tensor, v: Tensor) -> bool:
    return _is_nvidia(q.device) and q.shape[-1] % 8 == 0


def _run_pytorch(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(q, k, v)


def _run_triton(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    from h3q.kernels.triton import exact_attention as kernel

    return kernel.attend(q, k, v)


@cache
def _announce_without_cudnn(dtype: torch.dtype, name: str) -> None:
    log.warning("attention: cuDNN doesn't run %s here, so %s does, which is slower", dtype, name)


_CUDNN = _Kernel("cuDNN", _cudnn_accepts, partial(_run_pytorch, SDPBackend.CUDNN_ATTENTION))
_FLASH = _Kernel("FlashAttention 2", _flash_accepts, partial(_run_pytorch, SDPBackend.FLASH_ATTENTION))
_TRITON = _Kernel("h3q's Triton kernel", _triton_accepts, _run_triton)
_EFFICIENT = _Kernel(
    "the memory-efficient kernel", _efficient_accepts, partial(_run_pytorch, SDPBackend.EFFICIENT_ATTENTION)
)
_KERNELS = (_CUDNN, _FLASH, _TRITON, _EFFICIENT)
_PROMPT_KERNELS = (_EFFICIENT, _TRITON)  # the first needs no compiling either
