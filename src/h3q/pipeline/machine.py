"""The memory that a run may use, and whether a stage fits in it."""

from dataclasses import dataclass

import torch

from h3q.arithmetic import GIB
from h3q.errors import H3QError
from h3q.pipeline.plan import StagePlan
from h3q.runtime.memory import NO_MEMORY, MemorySize, limit_for

# On a GPU: cuBLAS's and cuDNN's workspaces; and the CUDA libraries, Triton and x264, which load when first used.
_LIBRARIES = MemorySize(2**26, 1.1 * GIB)


@dataclass(frozen=True)
class Machine:
    """The memory that a run may use."""

    device: torch.device
    available: MemorySize
    process_ram: float  # what the process holds without any model
    offload: bool  # keep no layer on the device

    @property
    def _libraries(self) -> MemorySize:
        return _LIBRARIES if self.device.type == "cuda" else NO_MEMORY

    @property
    def reads_ahead(self) -> bool:
        """Whether the host is free to read a stage's weights while the device runs the stage before it."""
        return self.device.type == "cuda"

    def has_room(self, own: MemorySize) -> bool:
        """Return whether a stage fits in both the device and RAM, given what the models take in it."""
        left = self.left_beside(own)
        return left.vram >= 0 and left.ram >= 0

    def left_beside(self, held: MemorySize = NO_MEMORY) -> MemorySize:
        """Return what a stage may use while other models hold some memory."""
        taken = self._libraries + held
        if self.available.ram == 0:  # unified memory: what the host takes comes out of the one pool
            taken = MemorySize(taken.vram + taken.ram, 0)
        return self.available - taken

    def stage(self, name: str, own: MemorySize, details: str) -> StagePlan:
        """Return a stage's plan, given what the models take in it."""
        return StagePlan(name, own + self._libraries + MemorySize(0, self.process_ram), details)

    def fits(self, stage: StagePlan) -> bool:
        """Return whether the device has room for a stage."""
        return stage.peak.vram <= self.available.vram

    def memory_error(self, stage: StagePlan, alternative: str = "") -> H3QError:
        """Return the refusal of a stage that doesn't fit."""
        needed = limit_for(stage.peak.vram)
        allowed = limit_for(self.available.vram, round_up=False)
        return H3QError(
            f"the {stage.name} stage needs {needed} on {self.device}, and may use {allowed}. "
            f"Allow {needed}{alternative}."
        )
