"""Carrying a set of tensors, laid end to end, from their files to pinned memory and on to the device."""

import mmap
import os
import sys
import weakref
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Self

import torch
from torch import Tensor

from h3q.arithmetic import round_up
from h3q.checkpoint.io.stored import Stored, torch_dtype
from h3q.errors import H3QError

Tensors = dict[str, Tensor]

_ALIGNMENT = 256
_READ_BYTES = 2**23
_READERS = min(8, os.cpu_count() or 1)


class PinnedBuffer:
    """Host memory of an exact size. PyTorch's own pinned memory would round it up to a power of two."""

    def __init__(self, size: int) -> None:
        if sys.platform == "linux":  # huge pages are far quicker to fault in and to pin
            pages = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
            with suppress(OSError):  # the kernel has none
                pages.madvise(mmap.MADV_HUGEPAGE)
        else:
            pages = mmap.mmap(-1, max(size, 1))
        self.bytes = torch.frombuffer(pages, dtype=torch.uint8)

    def pin(self, device: torch.device) -> Self:
        if device.type == "cuda":
            runtime: Any = torch.cuda.cudart()
            with torch.cuda.device(device):
                if int(runtime.cudaHostRegister(self.bytes.data_ptr(), len(self.bytes), 1)):
                    raise H3QError("the system won't pin more memory. Lower --max-ram, so that more is read from disk.")
            weakref.finalize(self, _unpin, self.bytes, device).atexit = False
        return self


def _unpin(memory: Tensor, device: torch.device) -> None:
    runtime: Any = torch.cuda.cudart()
    torch.cuda.synchronize(device)
    runtime.cudaHostUnregister(memory.data_ptr())


class WeightCopier:
    """Copies on a stream of its own, and reads files through two pinned buffers in turn."""

    def __init__(self, device: torch.device, size: int) -> None:
        self._device, self._size = device, size
        self._copies = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._buffers: list[tuple[PinnedBuffer, Any]] = []

    def record_event(self) -> Any:
        """An event after all the computing that has been asked for so far."""
        return None if self._copies is None else torch.cuda.current_stream(self._device).record_event()

    def copy_async(self, source: Tensor, target: Tensor, after: Any) -> Any:
        """Copy once ``after`` has passed, and make later computing wait for the copy. Returns the copy's event."""
        if self._copies is None:
            target[: len(source)].copy_(source)
            return None
        self._copies.wait_event(after)
        with torch.cuda.stream(self._copies):
            target[: len(source)].copy_(source, non_blocking=True)
        copied = self._copies.record_event()
        torch.cuda.current_stream(self._device).wait_event(copied)
        return copied

    def read_to_device(self, stored: Mapping[str, Stored], target: Tensor, after: Any) -> Tensors:
        if target.device.type == "cpu" or not all(tensor.spans for tensor in stored.values()):
            read_into(stored, target)
        else:
            buffer, copied = (
                self._buffers.pop(0) if len(self._buffers) == 2 else (PinnedBuffer(self._size).pin(self._device), None)
            )
            if copied is not None:
                copied.synchronize()
            read_into(stored, buffer.bytes)
            self._buffers.append((buffer, self.copy_async(buffer.bytes[: size_of(stored)], target, after)))
        return views_of(target, stored)

    def release(self) -> None:
        self._buffers.clear()


def size_of(tensors: Mapping[str, Stored]) -> int:
    return sum(round_up(tensor.nbytes, _ALIGNMENT) for tensor in tensors.values())


def views_of(memory: Tensor, tensors: Mapping[str, Stored]) -> Tensors:
    views, start = {}, 0
    for name, tensor in tensors.items():
        views[name] = memory[start : start + tensor.nbytes].view(torch_dtype(tensor.dtype)).view(tensor.shape)
        start += round_up(tensor.nbytes, _ALIGNMENT)
    return views


def filled(memory: Tensor, layout: Mapping[str, Stored], tensors: Tensors) -> Tensors:
    views = views_of(memory, layout)
    for name, view in views.items():
        view.copy_(tensors[name].view(view.dtype))
    return views


def read_into(stored: Mapping[str, Stored], memory: Tensor) -> None:
    """On several threads, since one keeps neither a fast disk nor the page cache busy."""
    reads = []
    for tensor, view in zip(stored.values(), views_of(memory, stored).values(), strict=True):
        if not tensor.spans or memory.device.type != "cpu":  # made on the spot rather than read
            view.copy_(tensor.load(view.device))
            continue
        data = view.view(-1).view(torch.uint8).numpy().data
        for i, piece in enumerate(tensor.pieces(_READ_BYTES)):
            reads.append((piece, data[i * _READ_BYTES :][: piece.nbytes]))
    with ThreadPoolExecutor(_READERS) as pool:
        list(pool.map(lambda read: read[0].read_into(read[1]), reads))
