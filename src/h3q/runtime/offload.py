"""Layers that wait on the device, in pinned memory or on disk, and arrive while the one before them computes.

The transformer's blocks, the text encoder's layers and the video decoder's all go through this. Where a layer waits
never changes its bytes, and so never changes a result.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch

from h3q.checkpoint.io.stored import Memory, Stored
from h3q.runtime.transfer import PinnedBuffer, Tensors, WeightCopier, filled, read_into, size_of, views_of

Built = TypeVar("Built")


@dataclass(frozen=True)
class LayerSpec(Generic[Built]):
    """One layer's tensors, and how they become something to run."""

    stored: Mapping[str, Stored]
    ready: Mapping[str, Stored]  # the dtypes and shapes that `convert` gives
    convert: Callable[[Tensors], Tensors]
    build: Callable[[Tensors], Built]

    @property
    def nbytes(self) -> int:
        return size_of(self.ready)

    @property
    def stored_bytes(self) -> int:
        return size_of(self.stored)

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


class LayerOffloader(Generic[Built]):
    """Iterating gives each unit on the device. A unit that isn't resident is valid until the next is asked for."""

    def __init__(
        self,
        units: Sequence[LayerSpec[Built]],
        device: torch.device,
        placement: Placement,
        advance: Callable[[float], None] = lambda units: None,
    ) -> None:
        self.units, self.device = units, device
        self.resident: dict[int, Built] = {}
        self._pinned: dict[int, PinnedBuffer] = {}
        self._copier = WeightCopier(device, max((unit.stored_bytes for unit in units), default=0))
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
            self._copier.release()

    def __len__(self) -> int:
        return len(self.units)

    def __iter__(self) -> Iterator[Built]:
        away = [i for i in range(len(self.units)) if i not in self.resident]
        size = max((self.units[i].nbytes if i in self._pinned else self.units[i].stored_bytes for i in away), default=0)
        slots = [torch.empty(size, dtype=torch.uint8, device=self.device) for _ in away[:2]]
        free = [self._copier.record_event() for _ in slots]
        for i, unit in enumerate(self.units):
            if i in self.resident:
                yield self.resident[i]
                continue
            # The host runs ahead of the device, so this read and copy overlap the last unit's computing.
            turn = away.index(i) % 2
            if i in self._pinned:
                self._copier.copy_async(self._pinned[i].bytes, slots[turn], free[turn])
                yield unit.build(views_of(slots[turn], unit.ready))
            else:
                yield unit.build(unit.convert(self._copier.read_to_device(unit.stored, slots[turn], free[turn])))
            free[turn] = self._copier.record_event()

    def _converted(self, unit: LayerSpec[Built]) -> Tensors:
        room = torch.empty(unit.stored_bytes, dtype=torch.uint8, device=self.device)
        tensors = unit.convert(self._copier.read_to_device(unit.stored, room, self._copier.record_event()))
        if not unit.converts:
            return tensors
        return filled(room.new_empty(unit.nbytes), unit.ready, tensors)  # or a view would keep the stored form alive

    def _in_host_memory(self, unit: LayerSpec[Built]) -> PinnedBuffer:
        home = PinnedBuffer(unit.nbytes)
        if unit.converts:
            filled(home.bytes, unit.ready, self._converted(unit))
        else:
            read_into(unit.stored, home.bytes)
        return home
