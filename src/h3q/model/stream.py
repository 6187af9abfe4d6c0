"""Layers that wait on the device, in pinned memory or on disk, and arrive while the one before them computes.

The transformer's blocks, the text encoder's layers and the video decoder's all go through this. Where a layer waits
never changes its bytes, and so never changes a result.
"""

import mmap
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from h3q.checkpoint.stored import Memory, Stored, torch_dtype
from h3q.errors import H3QError
from h3q.formats.layout import round_up

Built = TypeVar("Built")
Tensors = dict[str, Tensor]

_ALIGNMENT = 256
_READ_BYTES = 2**23
_READERS = min(8, os.cpu_count() or 1)


@dataclass(frozen=True)
class Unit(Generic[Built]):
    """One layer's tensors, and how they become something to run."""

    stored: Mapping[str, Stored]
    ready: Mapping[str, Stored]  # the dtypes and shapes that `convert` gives
    convert: Callable[[Tensors], Tensors]
    build: Callable[[Tensors], Built]

    @property
    def nbytes(self) -> int:
        return _size(self.ready)

    @property
    def stored_bytes(self) -> int:
        return _size(self.stored)

    @property
    def computed_bytes(self) -> int:
        """Of tensors that no file holds, such as a LoRA's encoded factors. They stay in host memory."""
        return sum(span.size for t in self.stored.values() for span in t.spans if isinstance(span.source, Memory))

    @property
    def converts(self) -> bool:
        return {name: str(t) for name, t in self.stored.items()} != {name: str(t) for name, t in self.ready.items()}

    def load(self, device: torch.device) -> Built:
        """Plainly, for small things that stay."""
        return self.build(self.convert({name: tensor.load(device) for name, tensor in self.stored.items()}))


class Placement(NamedTuple):
    """How many units wait on the device, and how many in pinned memory. The rest are read from disk at each use."""

    resident: int = 0
    pinned: int = 0


class Stream(Generic[Built]):
    """Iterating gives each unit on the device. A unit that isn't resident is valid until the next is asked for."""

    def __init__(
        self,
        units: Sequence[Unit[Built]],
        device: torch.device,
        placement: Placement,
        advance: Callable[[float], None] = lambda units: None,
    ) -> None:
        self.units, self.device = units, device
        self.resident: dict[int, Built] = {}
        self._pinned: dict[int, _Pages] = {}
        self._courier = _Courier(device, max((unit.stored_bytes for unit in units), default=0))
        # Each home's units are spread evenly, so that the slow ones have computing to hide behind.
        spread = sorted(range(len(units)), key=lambda i: i * 0.6180339887 % 1)
        with ThreadPoolExecutor(1) as pinner:  # one unit is pinned while the next is read
            pinning = []
            for i, unit in enumerate(units):
                if spread.index(i) < placement.resident:
                    self.resident[i] = unit.build(self._converted(unit))
                elif spread.index(i) < placement.resident + placement.pinned:
                    self._pinned[i] = self._in_host_memory(unit)
                    pinning.append(pinner.submit(self._pinned[i].pin, device))
                advance(1)
        for pinned in pinning:
            pinned.result()
        if len(self.resident) + len(self._pinned) == len(units):
            self._courier.release()

    def __len__(self) -> int:
        return len(self.units)

    def __iter__(self) -> Iterator[Built]:
        away = [i for i in range(len(self.units)) if i not in self.resident]
        size = max((self.units[i].nbytes if i in self._pinned else self.units[i].stored_bytes for i in away), default=0)
        slots = [torch.empty(size, dtype=torch.uint8, device=self.device) for _ in away[:2]]
        free = [self._courier.mark() for _ in slots]
        for i, unit in enumerate(self.units):
            if i in self.resident:
                yield self.resident[i]
                continue
            # The host runs ahead of the device, so this read and copy overlap the last unit's computing.
            turn = away.index(i) % 2
            if i in self._pinned:
                self._courier.send(self._pinned[i].bytes, slots[turn], free[turn])
                yield unit.build(_views(slots[turn], unit.ready))
            else:
                yield unit.build(unit.convert(self._courier.fetch(unit.stored, slots[turn], free[turn])))
            free[turn] = self._courier.mark()

    def _converted(self, unit: Unit[Built]) -> Tensors:
        room = torch.empty(unit.stored_bytes, dtype=torch.uint8, device=self.device)
        tensors = unit.convert(self._courier.fetch(unit.stored, room, self._courier.mark()))
        if not unit.converts:
            return tensors
        return _filled(room.new_empty(unit.nbytes), unit.ready, tensors)  # or a view would keep the stored form alive

    def _in_host_memory(self, unit: Unit[Built]) -> "_Pages":
        home = _Pages(unit.nbytes)
        if unit.converts:
            _filled(home.bytes, unit.ready, self._converted(unit))
        else:
            _read(unit.stored, home.bytes)
        return home


class _Pages:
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


class _Courier:
    """Copies on a stream of its own, and reads files through two pinned buffers in turn."""

    def __init__(self, device: torch.device, size: int) -> None:
        self._device, self._size = device, size
        self._copies = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._buffers: list[tuple[_Pages, Any]] = []

    def mark(self) -> Any:
        """An event after all the computing that has been asked for so far."""
        return None if self._copies is None else torch.cuda.current_stream(self._device).record_event()

    def send(self, source: Tensor, target: Tensor, after: Any) -> Any:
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

    def fetch(self, stored: Mapping[str, Stored], target: Tensor, after: Any) -> Tensors:
        if target.device.type == "cpu" or not all(tensor.spans for tensor in stored.values()):
            _read(stored, target)
        else:
            buffer, copied = (
                self._buffers.pop(0) if len(self._buffers) == 2 else (_Pages(self._size).pin(self._device), None)
            )
            if copied is not None:
                copied.synchronize()
            _read(stored, buffer.bytes)
            self._buffers.append((buffer, self.send(buffer.bytes[: _size(stored)], target, after)))
        return _views(target, stored)

    def release(self) -> None:
        self._buffers.clear()


def _size(tensors: Mapping[str, Stored]) -> int:
    return sum(round_up(tensor.nbytes, _ALIGNMENT) for tensor in tensors.values())


def _views(memory: Tensor, tensors: Mapping[str, Stored]) -> Tensors:
    views, start = {}, 0
    for name, tensor in tensors.items():
        views[name] = memory[start : start + tensor.nbytes].view(torch_dtype(tensor.dtype)).view(tensor.shape)
        start += round_up(tensor.nbytes, _ALIGNMENT)
    return views


def _filled(memory: Tensor, layout: Mapping[str, Stored], tensors: Tensors) -> Tensors:
    views = _views(memory, layout)
    for name, view in views.items():
        view.copy_(tensors[name].view(view.dtype))
    return views


def _read(stored: Mapping[str, Stored], memory: Tensor) -> None:
    """On several threads, since one keeps neither a fast disk nor the page cache busy."""
    reads = []
    for tensor, view in zip(stored.values(), _views(memory, stored).values(), strict=True):
        if not tensor.spans or memory.device.type != "cpu":  # made on the spot rather than read
            view.copy_(tensor.load(view.device))
            continue
        data = view.view(-1).view(torch.uint8).numpy().data
        for i, piece in enumerate(tensor.pieces(_READ_BYTES)):
            reads.append((piece, data[i * _READ_BYTES :][: piece.nbytes]))
    with ThreadPoolExecutor(_READERS) as pool:
        list(pool.map(lambda read: read[0].read_into(read[1]), reads))
