"""Layers that wait on the device, in pinned memory or on disk, and arrive while the one before them computes.

The transformer's blocks, the text encoder's layers and the video decoder's all go through this. Where a layer waits,
its home, never changes its bytes, and so never changes a result.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import Enum, auto
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from h3q.checkpoint.io.stored import Memory, Stored
from h3q.runtime.pinning import PinnedBuffer
from h3q.runtime.transfer import Tensors, WeightCopier, pack_into, read_into, size_of, views_of

Built = TypeVar("Built")

_GOLDEN_RATIO = 0.6180339887


@dataclass(frozen=True)
class LayerSpec(Generic[Built]):
    """One layer's tensors, and how they become something to run."""

    stored: Mapping[str, Stored]
    ready: Mapping[str, Stored]  # the dtypes and shapes that `convert` gives
    convert: Callable[[Tensors], Tensors]
    build: Callable[[Tensors], Built]
    # If `build` puts the tensors into a model, this takes them out, so that a layer's leaving frees its memory.
    unload: Callable[[], None] | None = None

    @property
    def nbytes(self) -> int:
        """The layer's size when it is ready to run."""
        return size_of(self.ready)

    @property
    def stored_bytes(self) -> int:
        """The layer's size as it is read."""
        return size_of(self.stored)

    @property
    def computed_bytes(self) -> int:
        """The size of the tensors that no file holds, such as a LoRA's encoded factors. They stay in host memory."""
        spans = (span for tensor in self.stored.values() for span in tensor.spans)
        return sum(span.size for span in spans if isinstance(span.source, Memory))

    @property
    def converts(self) -> bool:
        """Whether any tensor changes its dtype, shape or place between the file and the device."""
        return _dtypes_and_shapes(self.stored) != _dtypes_and_shapes(self.ready)

    def load(self, device: torch.device) -> Built:
        """Read and build the layer without an offloader, for small layers that stay on the device."""
        tensors = {name: tensor.load(device) for name, tensor in self.stored.items()}
        return self.build(self.convert(tensors))


def _dtypes_and_shapes(tensors: Mapping[str, Stored]) -> list[tuple[str, str]]:
    return [(name, str(tensor)) for name, tensor in tensors.items()]


class Placement(NamedTuple):
    """How many layers wait on the device, and how many in host memory. The rest are read from disk at each use."""

    resident: int = 0
    pinned: int = 0  # any that the system won't pin wait in ordinary RAM


class _Home(Enum):
    DEVICE = auto()
    HOST = auto()
    DISK = auto()


class LayerOffloader(Generic[Built]):
    """A stack of layers that yields each in turn on the device.

    A layer that isn't resident is valid only until the next is asked for. An iteration may be abandoned at any point.
    """

    def __init__(
        self,
        specs: Sequence[LayerSpec[Built]],
        device: torch.device,
        placement: Placement,
        advance: Callable[[float], None] = lambda layers: None,
    ) -> None:
        self.specs = specs
        self.device = device
        self.resident: dict[int, Built] = {}
        self._device_buffers: dict[int, Tensor] = {}  # what the resident layers' tensors are views of
        self._host_buffers: dict[int, PinnedBuffer] = {}
        self._copier = WeightCopier(device, max((spec.stored_bytes for spec in specs), default=0))
        self.move_to(placement, advance)

    @property
    def placement(self) -> Placement:
        """Where the layers are now."""
        return Placement(len(self.resident), len(self._host_buffers))

    def __len__(self) -> int:
        return len(self.specs)

    def __iter__(self) -> Iterator[Built]:
        placement = self.placement
        streamed = [index for index in range(len(self)) if index not in self.resident]
        slot_bytes = max((self._arriving_bytes(index) for index in streamed), default=0)
        slots = [self._allocate(slot_bytes) for _ in streamed[:2]]
        slot_is_free = [self._copier.record_event() for _ in slots]
        for index, spec in enumerate(self.specs):
            if self.placement != placement:
                raise RuntimeError("the layers were moved during this pass over them")
            if index in self.resident:
                yield self.resident[index]
                continue
            # The host runs ahead of the device, so this read and copy overlap the previous layer's computing.
            turn = streamed.index(index) % 2
            slot = slots[turn]
            if index in self._host_buffers:
                self._copier.copy_async(self._host_buffers[index], slot[: spec.nbytes], slot_is_free[turn])
                yield spec.build(views_of(slot, spec.ready))
            else:
                yield spec.build(spec.convert(self._copier.read_to_device(spec.stored, slot, slot_is_free[turn])))
            slot_is_free[turn] = self._copier.record_event()

    def move_to(self, placement: Placement, advance: Callable[[float], None] = lambda layers: None) -> None:
        """Move the layers whose home changes, freeing memory before taking more. No byte of a layer changes.

        ``advance(1)`` is called for every layer of the stack, moved or not. If it or an allocation raises, each layer
        is whole in its old home or its new one, and ``self.placement`` counts them.
        """
        homes = _homes(len(self), placement)
        order = sorted(range(len(self)), key=lambda index: self._move_order(index, homes[index]))
        with ThreadPoolExecutor(1) as pinner:  # one layer is pinned while the next is read
            pins = []
            for index in order:
                if self._home_of(index) is not homes[index]:
                    self._move(index, homes[index])
                    if homes[index] is _Home.HOST:
                        pins.append(pinner.submit(self._host_buffers[index].pin, self.device))
                advance(1)
        for pin in pins:
            pin.result()
        if _Home.DISK not in homes:
            self._copier.release()

    def _home_of(self, index: int) -> _Home:
        if index in self.resident:
            return _Home.DEVICE
        if index in self._host_buffers:
            return _Home.HOST
        return _Home.DISK

    def _move_order(self, index: int, new_home: _Home) -> int:
        """Rank a move: those that only free memory, then those off the device, off the host, and off the disk."""
        if new_home is _Home.DISK:
            return 0
        return {_Home.DEVICE: 1, _Home.HOST: 2, _Home.DISK: 3}[self._home_of(index)]

    def _move(self, index: int, new_home: _Home) -> None:
        """Put a layer in its new home, and only then take it out of the old one."""
        spec = self.specs[index]
        if new_home is _Home.DEVICE:
            memory = self._copy_to_device(index)
            self.resident[index] = spec.build(views_of(memory, spec.ready))
            self._device_buffers[index] = memory
        elif new_home is _Home.HOST:
            self._host_buffers[index] = self._copy_to_host(index)

        if new_home is not _Home.HOST:
            self._host_buffers.pop(index, None)
        if new_home is not _Home.DEVICE and index in self.resident:
            del self.resident[index]
            del self._device_buffers[index]
            if spec.unload:
                spec.unload()

    def _copy_to_device(self, index: int) -> Tensor:
        """Return a new device buffer that holds the layer, ready to run."""
        spec = self.specs[index]
        if index in self._host_buffers:
            memory = self._allocate(spec.nbytes)
            self._copier.copy_async(self._host_buffers[index], memory, self._copier.record_event())
            return memory
        stored = self._allocate(spec.stored_bytes)
        tensors = spec.convert(self._copier.read_to_device(spec.stored, stored, self._copier.record_event()))
        if not spec.converts:
            return stored
        memory = self._allocate(spec.nbytes)  # unconverted tensors too, or a view would keep the stored form alive
        pack_into(memory, spec.ready, tensors)
        return memory

    def _copy_to_host(self, index: int) -> PinnedBuffer:
        """Return a new host buffer, not yet pinned, that holds the layer ready to run."""
        spec = self.specs[index]
        buffer = PinnedBuffer(spec.nbytes)
        memory = buffer.bytes[: spec.nbytes]
        if index in self.resident:
            memory.copy_(self._device_buffers[index])
        elif spec.converts:  # on the device, as for every other home, so that the bits are the same
            memory.copy_(self._copy_to_device(index))
        else:
            read_into(spec.stored, memory)
        return buffer

    def _arriving_bytes(self, index: int) -> int:
        spec = self.specs[index]
        return spec.nbytes if index in self._host_buffers else spec.stored_bytes

    def _allocate(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.device)


def _homes(count: int, placement: Placement) -> list[_Home]:
    """Return each layer's home. Each home's layers are spread evenly, so that slow copies hide behind computing."""
    spread = sorted(range(count), key=lambda index: index * _GOLDEN_RATIO % 1)
    homes = [_Home.DISK] * count
    for rank, index in enumerate(spread[: placement.resident + placement.pinned]):
        homes[index] = _Home.DEVICE if rank < placement.resident else _Home.HOST
    return homes
