"""How much memory there is, what a stack of layers costs in it, and where the layers should wait."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from h3q.arithmetic import GIB
from h3q.errors import H3QError
from h3q.runtime.host_memory import available_ram, has_unified_memory
from h3q.runtime.host_memory import resident_ram as resident_ram
from h3q.runtime.offload import LayerSpec, Placement

_ALLOCATOR_SLACK = 1.05  # PyTorch's allocator reserves more than it hands out
_DRIVER_BYTES = 2**28  # the driver needs room for kernels that load later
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


NO_MEMORY = MemorySize(0, 0)


def available_memory(
    device: torch.device,
    max_vram: float | None = None,
    max_ram: float | None = None,
    processes: int = 1,
    promised_ram: float = 0,
) -> MemorySize:
    """Return what may still be allocated: what is free, or the limits (in GiB) if they are lower.

    A device with unified memory, such as a CPU, has one pool. Both limits bound it, and it is returned as ``vram``,
    with no ``ram``. ``processes`` is the number that share this machine's free RAM, and ``promised_ram`` is what this
    one is yet to take for other things.
    """
    for option, limit in (("--max-vram", max_vram), ("--max-ram", max_ram)):
        if limit is not None and not 0 < limit < math.inf:
            raise H3QError(f"{option} is {limit}. Give a positive number of GiB.")
    free_ram = available_ram()
    spare_ram = min(_SPARE_RAM, free_ram / 4)
    ram = (free_ram - spare_ram) / processes
    if max_ram:
        ram = min(ram, max_ram * GIB - resident_ram())
    ram -= promised_ram
    vram = _free_device_memory(device, ram)
    if max_vram:
        vram = min(vram, max_vram * GIB)
    return MemorySize(vram / _ALLOCATOR_SLACK, 0 if has_unified_memory(device) else ram)


def _free_device_memory(device: torch.device, free_ram: float) -> float:
    """Return the bytes that PyTorch could still allocate on the device, counting its allocator's cache."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        # An integrated GPU's own figure leaves out the page cache, which the system gives up on demand.
        free = free_ram if has_unified_memory(device) else torch.cuda.mem_get_info(device)[0]
        return free + cached - _DRIVER_BYTES
    if device.type == "mps":
        allocated = torch.mps.current_allocated_memory()
        cached = torch.mps.driver_allocated_memory() - allocated
        return min(free_ram + cached, torch.mps.recommended_max_memory() - allocated)
    return free_ram


def limit_for(vram: float, *, round_up: bool = True) -> str:
    """Return the ``--max-vram`` that leaves this many bytes, as text."""
    hundredths = 100 * vram * _ALLOCATOR_SLACK / GIB
    rounded = math.ceil(hundredths) if round_up else round(hundredths)
    return f"{rounded / 100:g} GiB"


@dataclass(frozen=True)
class StackFootprint:
    """The memory that a stack of layers of about one size needs under each placement."""

    count: int
    each: int  # bytes of one layer, ready to run
    stored: int  # bytes of one layer, as read
    computed: int  # bytes that stay on the host because no file holds them, for all the layers together
    converts: bool
    on_gpu: bool
    unified: bool = False  # whether the host's buffers come out of the device's pool

    @staticmethod
    def of(specs: Sequence[LayerSpec[Any]], device: torch.device) -> "StackFootprint":
        """Measure a stack from its layers' headers."""
        on_gpu = device.type != "cpu"
        return StackFootprint(
            count=len(specs),
            each=max((spec.nbytes for spec in specs), default=0),
            stored=max((spec.stored_bytes for spec in specs), default=0),
            computed=sum(spec.computed_bytes for spec in specs) if on_gpu else 0,
            converts=any(spec.converts for spec in specs),
            on_gpu=on_gpu,
            # A plan for a GPU can be made on a machine that has none.
            unified=(device.type != "cuda" or torch.cuda.is_available()) and has_unified_memory(device),
        )

    def on_disk(self, placement: Placement) -> int:
        """Return the number of layers that are read from disk at each use."""
        return self.count - placement.resident - placement.pinned

    def held(self, placement: Placement) -> MemorySize:
        """Return the VRAM and RAM held between forward passes."""
        held = MemorySize(placement.resident * self.each, placement.pinned * self.each) + self._on_host(self.computed)
        if self.on_disk(placement):
            held += self._staging()
        return held

    def in_flight(self, placement: Placement) -> int:
        """Return the extra VRAM during a forward pass: two slots, and the converted copy of a layer from disk."""
        slots = min(2, self.count - placement.resident)
        if not self.on_disk(placement):
            return slots * self.each
        converted = self.each if self.converts else 0
        return slots * max(self.stored, self.each) + converted

    def loading(self, placement: Placement) -> MemorySize:
        """Return the peak VRAM and RAM while the layers are first placed."""
        peak = self.held(placement)
        reads_to_device = placement.resident > 0 or (placement.pinned > 0 and self.converts)
        if reads_to_device and self.converts:
            peak += MemorySize(self.stored + 2 * self.each, 0)
        if reads_to_device and not self.on_disk(placement):  # otherwise `held` has counted the staging buffers
            peak += self._staging()
        return peak

    def peak(self, placement: Placement, work: float) -> float:
        """Return the peak VRAM, while loading or during a forward pass whose activations take ``work`` bytes."""
        running = self.held(placement).vram + self.in_flight(placement) + work
        return max(self.loading(placement).vram, running)

    def place(self, room: MemorySize, work: float, *, offload: bool = False) -> Placement:
        """Return the fastest placement that leaves ``work`` bytes of VRAM for activations."""

        def peak(placement: Placement) -> MemorySize:
            return MemorySize(self.peak(placement, work), self.loading(placement).ram)

        return self.best_placement(room, peak, offload=offload)

    def best_placement(self, room: MemorySize, peak: Callable[[Placement], MemorySize], *, offload: bool) -> Placement:
        """Return as many layers as fit on the device, then as many as fit in RAM. If nothing fits, the leanest."""
        most_resident = 0 if offload else self.count
        for resident in range(most_resident, -1, -1):
            choices = (Placement(resident, pinned) for pinned in range(self.count - resident, 0, -1))
            fitting = (choice for choice in choices if peak(choice).ram <= room.ram)
            placement = next(fitting, Placement(resident))
            if peak(placement).vram <= room.vram:
                break
        return placement

    def describe(self, placement: Placement) -> str:
        """Return a placement in words, such as "10 resident, 40 pinned"."""
        homes = {"resident": placement.resident, "pinned": placement.pinned, "from disk": self.on_disk(placement)}
        return ", ".join(f"{count} {home}" for home, count in homes.items() if count)

    def _staging(self) -> MemorySize:
        """Return the size of the two host buffers through which files are read to a GPU."""
        return self._on_host(2 * self.stored if self.on_gpu else 0)

    def _on_host(self, size: int) -> MemorySize:
        return MemorySize(size, 0) if self.unified else MemorySize(0, size)
