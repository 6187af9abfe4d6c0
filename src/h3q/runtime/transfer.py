"""Copying a layer's tensors from their files to host memory and on to the device, and results back again."""

import os
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from h3q.arithmetic import round_up
from h3q.checkpoint.io.stored import Stored, torch_dtype
from h3q.runtime.pinning import PinnedBuffer, benefits_from_pinning, pinned_like

Tensors = dict[str, Tensor]
Event = torch.cuda.Event | None  # None on devices that have no streams

_ALIGNMENT = 256
_READ_BYTES = 2**23
_READERS = min(8, os.cpu_count() or 1)
_RELAY_BYTES = 2**25  # small, since the memory plan can't know whether pinning will fail


@dataclass
class _StagingBuffer:
    buffer: PinnedBuffer
    last_copy: Event = None


class _StagingPair:
    """Two pinned buffers that take turns: the host fills one while the device copies from the other."""

    def __init__(self, device: torch.device, size: int) -> None:
        self.size = size
        self._device = device
        self._buffers: deque[_StagingBuffer] = deque()

    def take(self) -> _StagingBuffer:
        """Return the next buffer, once the device has finished copying from it."""
        if len(self._buffers) < 2:
            self._buffers.append(_StagingBuffer(PinnedBuffer(self.size).pin(self._device, is_staging=True)))
        else:
            self._buffers.rotate(-1)
        staging = self._buffers[-1]
        if staging.last_copy is not None:
            staging.last_copy.synchronize()
        return staging

    def release(self) -> None:
        self._buffers.clear()


class WeightCopier:
    """Copies weights to the device on a CUDA stream of its own, so that copying overlaps computing.

    Each copy starts after a given event of the compute stream, and all later computing waits for the copy.
    """

    def __init__(self, device: torch.device, largest_read: int) -> None:
        self._device = device
        self._stream = _copy_stream(device)
        self._read_staging = _StagingPair(device, largest_read)
        self._relay_staging = _StagingPair(device, _RELAY_BYTES)

    def record_event(self) -> Event:
        """Record a CUDA event on the compute stream."""
        if self._stream is None:
            return None
        event: torch.cuda.Event = torch.cuda.current_stream(self._device).record_event()
        return event

    def copy_async(self, source: PinnedBuffer, target: Tensor, after: Event) -> Event:
        """Fill ``target`` from the start of a host buffer, and return the event after which the buffer is free."""
        data = source.bytes[: len(target)]
        if source.is_pinned:
            return self._copy(data, target, after, non_blocking=True)
        if not benefits_from_pinning(self._device):
            return self._copy(data, target, after, non_blocking=False)
        size = self._relay_staging.size
        for chunk, target_chunk in zip(data.split(size), target.split(size), strict=True):
            staging = self._relay_staging.take()
            staged = staging.buffer.bytes[: len(chunk)].copy_(chunk)
            staging.last_copy = self._copy(staged, target_chunk, after, non_blocking=staging.buffer.is_pinned)
        return None

    def read_to_device(self, stored: Mapping[str, Stored], target: Tensor, after: Event) -> Tensors:
        """Read tensors from their files into the start of ``target``, and return them as views of it."""
        if self._is_read_in_place(stored):
            read_into(stored, target)
        else:
            staging = self._read_staging.take()
            read_into(stored, staging.buffer.bytes)
            staging.last_copy = self.copy_async(staging.buffer, target[: size_of(stored)], after)
        return views_of(target, stored)

    def release(self) -> None:
        """Free the staging buffers. They are allocated again when they are needed."""
        self._read_staging.release()
        self._relay_staging.release()

    def _is_read_in_place(self, stored: Mapping[str, Stored]) -> bool:
        is_from_files = all(tensor.spans for tensor in stored.values())
        return not is_from_files or (self._device.type == "cpu" and self._stream is None)

    def _copy(self, source: Tensor, target: Tensor, after: Event, *, non_blocking: bool) -> Event:
        if self._stream is None:
            target.copy_(source)
            return None
        with self._on_copy_stream(self._stream, after):
            target.copy_(source, non_blocking=non_blocking)
            copied: torch.cuda.Event = self._stream.record_event()
        return copied

    @contextmanager
    def _on_copy_stream(self, stream: torch.cuda.Stream, after: Event) -> Iterator[None]:
        """Queue work on the copy stream, behind ``after`` and ahead of all later computing."""
        if after is not None:
            stream.wait_event(after)
        try:
            with torch.cuda.stream(stream):
                yield
        finally:  # even when interrupted, or the target could be freed and reused while the copy still writes it
            torch.cuda.current_stream(self._device).wait_stream(stream)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return a contiguous copy on a device. The host doesn't wait for the work that is queued there, if it can pin."""
    staged = pinned_like(tensor, device) if device.type == "cuda" and tensor.is_cpu else None
    if staged is None:
        return tensor.contiguous().to(device)
    return staged.copy_(tensor).to(device, non_blocking=True)


class HostCopy:
    """A tensor's copy to host memory, which goes on while the host launches more work."""

    def __init__(self, tensor: Tensor) -> None:
        target = pinned_like(tensor, tensor.device) if tensor.is_cuda else None
        self._copied: Event = None
        if target is None:
            self._target = tensor.cpu()
        else:
            self._target = target.copy_(tensor, non_blocking=True)
            self._copied = torch.cuda.current_stream(tensor.device).record_event()

    def result(self) -> Tensor:
        """Wait for the copy, and return it."""
        if self._copied is not None:
            self._copied.synchronize()
        return self._target


def _copy_stream(device: torch.device) -> torch.cuda.Stream | None:
    return torch.cuda.Stream(device) if device.type == "cuda" else None


def size_of(tensors: Mapping[str, Stored]) -> int:
    """Return the bytes that the tensors take when laid end to end."""
    return sum(round_up(tensor.nbytes, _ALIGNMENT) for tensor in tensors.values())


def views_of(memory: Tensor, layout: Mapping[str, Stored]) -> Tensors:
    """Return each tensor of a layout as a view of a byte buffer."""
    views = {}
    start = 0
    for name, tensor in layout.items():
        views[name] = memory[start : start + tensor.nbytes].view(torch_dtype(tensor.dtype)).view(tensor.shape)
        start += round_up(tensor.nbytes, _ALIGNMENT)
    return views


def pack_into(memory: Tensor, layout: Mapping[str, Stored], tensors: Tensors) -> None:
    """Copy tensors to their places in a byte buffer."""
    for name, view in views_of(memory, layout).items():
        view.copy_(tensors[name].view(view.dtype))


def read_into(stored: Mapping[str, Stored], memory: Tensor) -> None:
    """Read tensors into a byte buffer, on several threads, since one keeps neither a fast disk nor the cache busy."""
    pieces = []
    destinations = []
    for tensor, view in zip(stored.values(), views_of(memory, stored).values(), strict=True):
        if not tensor.spans or memory.device.type != "cpu":  # generated rather than read
            view.copy_(tensor.load(view.device))
            continue
        data = view.view(-1).view(torch.uint8).numpy().data
        for index, piece in enumerate(tensor.pieces(_READ_BYTES)):
            start = index * _READ_BYTES
            pieces.append(piece)
            destinations.append(data[start : start + piece.nbytes])
    with ThreadPoolExecutor(_READERS) as pool:
        list(pool.map(Stored.read_into, pieces, destinations))
