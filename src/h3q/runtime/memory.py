"""What a stack of layers costs in memory, and where its layers should wait."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from h3q.arithmetic import GIB
from h3q.errors import H3QError
from h3q.runtime.offload import LayerSpec, Placement

# PyTorch's allocator reserves more than it hands out, and the driver needs room for kernels that load later.
_ALLOCATOR_SLACK, _DRIVER_BYTES = 1.05, 2**28
_SPARE_RAM = 2 * GIB


@dataclass(frozen=True)
class MemorySize:
    """Bytes on the device and in host memory."""

    vram: float
    ram: float

    def __add__(self, other: "MemorySize") -> "MemorySize":
        return MemorySize(self.vram + other.vram, self.ram + other.ram)

    def __sub__(self, other: "MemorySize") -> "MemorySize":
        return MemorySize(self.vram - other.vram, self.ram - other.ram)


def available_memory(
    device: torch.device, max_vram: float | None = None, max_ram: float | None = None, processes: int = 1
) -> MemorySize:
    """What may be allocated: the limits, in GiB, or what is free if that is less. A CPU has only the first kind.

    ``processes`` share this machine's free RAM.
    """
    for name, limit in (("--max-vram", max_vram), ("--max-ram", max_ram)):
        if limit is not None and not 0 < limit < math.inf:
            raise H3QError(f"{name} is {limit}. Give a positive number of GiB.")
    available = psutil.virtual_memory().available
    ram = (available - min(_SPARE_RAM, available / 4)) / processes
    if max_ram:
        ram = min(ram, max_ram * GIB - psutil.Process().memory_info().rss)
    vram = ram
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        vram = torch.cuda.mem_get_info(device)[0] + cached - _DRIVER_BYTES
    vram = min(vram, max_vram * GIB) if max_vram else vram
    return MemorySize(vram / _ALLOCATOR_SLACK, ram if device.type == "cuda" else 0)


def limit_for(vram: float, *, round_up: bool = True) -> str:
    """The ``--max-vram`` that leaves this many bytes."""
    hundredths = 100 * vram * _ALLOCATOR_SLACK / GIB
    return f"{(math.ceil(hundredths) if round_up else round(hundredths)) / 100:g} GiB"


@dataclass(frozen=True)
class StackFootprint:
    """Layers of about one size."""

    count: int
    each: int  # bytes, ready to run
    stored: int  # bytes, as read
    computed: int  # bytes, of all the layers together
    converts: bool
    on_gpu: bool

    @staticmethod
    def of(units: Sequence[LayerSpec[Any]], device: torch.device) -> "StackFootprint":
        each, stored = (max(sizes, default=0) for sizes in ([u.nbytes for u in units], [u.stored_bytes for u in units]))
        computed, on_gpu = sum(unit.computed_bytes for unit in units), device.type == "cuda"
        return StackFootprint(len(units), each, stored, computed * on_gpu, any(unit.converts for unit in units), on_gpu)

    def on_disk(self, placement: Placement) -> int:
        return self.count - sum(placement)

    def held(self, placement: Placement) -> MemorySize:
        """Between uses."""
        buffers = 2 * self.stored * self.on_gpu if self.on_disk(placement) else 0
        return MemorySize(placement.resident * self.each, placement.pinned * self.each + buffers + self.computed)

    def in_flight(self, placement: Placement) -> int:
        """More device memory during a pass: two slots, and a layer from disk once more if it must be converted."""
        slots = min(2, self.count - placement.resident)
        if self.on_disk(placement):
            return slots * max(self.stored, self.each) + self.each * self.converts
        return slots * self.each

    def loading(self, placement: Placement) -> MemorySize:
        """The peak while it is first placed."""
        held, reads = self.held(placement), placement.resident or (placement.pinned and self.converts)
        passing = (self.stored + 2 * self.each) * self.converts if reads else 0
        buffers = 2 * self.stored * self.on_gpu if reads and not self.on_disk(placement) else 0
        return MemorySize(held.vram + passing, held.ram + buffers)

    def place(self, room: MemorySize, work: float, *, offload: bool = False) -> Placement:
        def peak(placement: Placement) -> MemorySize:
            return MemorySize(self.peak(placement, work), self.loading(placement).ram)

        return self.best_placement(room, peak, offload=offload)

    def best_placement(self, room: MemorySize, peak: Callable[[Placement], MemorySize], *, offload: bool) -> Placement:
        """As many as fit on the device, then as many as fit in host memory. If none fits, the leanest."""
        for resident in range(0 if offload else self.count, -1, -1):
            choices = (Placement(resident, pinned) for pinned in range(self.count - resident, 0, -1))
            placement = next((choice for choice in choices if peak(choice).ram <= room.ram), Placement(resident))
            if peak(placement).vram <= room.vram:
                break
        return placement

    def peak(self, placement: Placement, work: float) -> float:
        return max(self.loading(placement).vram, self.held(placement).vram + self.in_flight(placement) + work)

    def describe(self, placement: Placement) -> str:
        homes = {"resident": placement.resident, "pinned": placement.pinned, "from disk": self.on_disk(placement)}
        return ", ".join(f"{count} {home}" for home, count in homes.items() if count)
