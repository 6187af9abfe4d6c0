"""Host buffers that are page-locked (pinned) for fast copies to a GPU, as far as the system allows."""

import logging
import math
import mmap
import platform
import sys
import threading
import weakref
from contextlib import suppress
from typing import Any, Self

import torch
from torch import Tensor

from h3q.arithmetic import GIB
from h3q.errors import H3QError
from h3q.runtime.host_memory import has_unified_memory, total_ram

log = logging.getLogger(__name__)

# Windows lets a GPU reach at most half of RAM, and the driver and other programs need some of that.
_WINDOWS_SHARE = 0.4
_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every GPU


class PinnedBuffer:
    """Host memory of an exact size, which works whether or not ``pin`` succeeds.

    PyTorch's own pinned memory would round the size up to a power of two.
    """

    def __init__(self, size: int) -> None:
        with torch.inference_mode(False):  # it may be written again outside the caller's inference mode
            self.bytes = torch.frombuffer(_allocate_pages(max(size, 1)), dtype=torch.uint8)
        self.is_pinned = False

    def pin(self, device: torch.device, *, is_staging: bool = False) -> Self:
        """Pin the buffer if that helps the device and the system allows it.

        Staging buffers are few and everything unpinned passes through them, so they are tried even past the cap.
        """
        if benefits_from_pinning(device) and _ledger.pin(self.bytes, device, is_staging):
            self.is_pinned = True
            weakref.finalize(self, _ledger.unpin, self.bytes, device).atexit = False
        return self


def pinned_like(tensor: Tensor, device: torch.device) -> Tensor | None:
    """Return pinned memory for a copy to or from a GPU, from PyTorch's pool, or None if the system has none left."""
    try:
        return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    except RuntimeError:
        _clear_cuda_error(device)
        return None


def benefits_from_pinning(device: torch.device) -> bool:
    """Return whether the device is a GPU with memory of its own."""
    return not has_unified_memory(device)


def pinning_cap() -> float:
    """Return the most bytes that h3q pins on this system."""
    is_wsl = sys.platform == "linux" and "microsoft" in platform.release().lower()
    if sys.platform == "win32" or is_wsl:
        return _WINDOWS_SHARE * total_ram()
    return math.inf


class _Ledger:
    """The count of what this process has pinned, which keeps it under the cap and reports the first shortfall."""

    def __init__(self) -> None:
        self.pinned_bytes = 0
        self._refused_at = math.inf  # the total that the driver last refused, which isn't worth asking for again
        self._has_warned = False
        self._lock = threading.RLock()  # the garbage collector may unpin in the middle of a pin

    def pin(self, memory: Tensor, device: torch.device, is_staging: bool) -> bool:
        """Try to pin the memory, and return whether it is pinned."""
        with self._lock:
            total = self.pinned_bytes + len(memory)
            if is_staging or (total <= pinning_cap() and total < self._refused_at):
                if _register(memory, device):
                    self.pinned_bytes += len(memory)
                    return True
                self._refused_at = min(self._refused_at, total)
            self._warn_once()
            return False

    def unpin(self, memory: Tensor, device: torch.device) -> None:
        """Unpin the memory once no copy can still be reading it."""
        runtime: Any = torch.cuda.cudart()
        torch.cuda.synchronize(device)
        if int(runtime.cudaHostUnregister(memory.data_ptr())):
            _clear_cuda_error(device)
        with self._lock:
            self.pinned_bytes -= len(memory)
            if not self.pinned_bytes:
                self._refused_at = math.inf  # whatever else held pinned memory may have let it go too

    def _warn_once(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "this system pins no more than %.1f GiB of RAM for the GPU. Further layers wait in ordinary RAM, "
                "which gives the same result but may be slower",
                self.pinned_bytes / GIB,
            )


_ledger = _Ledger()


def _register(memory: Tensor, device: torch.device) -> bool:
    """Ask the CUDA driver to pin the memory, and return whether it did."""
    runtime: Any = torch.cuda.cudart()
    with torch.cuda.device(device):
        error_code = int(runtime.cudaHostRegister(memory.data_ptr(), len(memory), _PORTABLE))
    if error_code:
        _clear_cuda_error(device)
    return not error_code


def _clear_cuda_error(device: torch.device) -> None:
    """Consume this thread's pending CUDA error, which its next kernel launch would otherwise raise.

    PyTorch doesn't expose cudaGetLastError, but calls it after every launch.
    """
    with suppress(RuntimeError):
        torch.ones(1, device=device)


def _allocate_pages(size: int) -> mmap.mmap:
    """Allocate whole pages straight from the system, which gets them back as soon as they are freed."""
    try:
        if sys.platform != "linux":
            return mmap.mmap(-1, size)
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise H3QError(
            f"the system refused another {size / GIB:.2f} GiB of RAM: {error.strerror}. "
            "Lower --max-ram, so that more is read from disk."
        ) from error
    with suppress(OSError):  # huge pages are far quicker to fault in and to pin, but a kernel may have none
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages
