"""What a pipeline's calls share: the device and its memory, the ranks, and the cache of models."""

import platform
import sys
import weakref
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import partial

import torch

from h3q.arithmetic import GIB
from h3q.config import MemoryConfig, ModelConfig
from h3q.kernels.backend import backend_for, pick_device
from h3q.libraries import VAE_LIBRARY
from h3q.models.dit.execution import ExecutionConfig
from h3q.pipeline.machine import Machine
from h3q.pipeline.model_cache import ModelCache
from h3q.runtime.background import in_background
from h3q.runtime.distributed import ParallelGroup
from h3q.runtime.host_memory import resident_ram
from h3q.runtime.memory import MemorySize, available_memory

# After each time that memory runs out, the next plan may take this share of the VRAM that the first one did.
LEANER_SHARES = (0.75, 0.5, 0.0)

_MODEL_LIBRARIES_RAM = 0.25 * GIB  # diffusers and all that it imports
_TRITON_RAM = 0.1 * GIB  # for compiling and launching


class Engine:
    """The state of a pipeline."""

    def __init__(self, models: ModelConfig, memory: MemoryConfig, *, keep_loaded: bool, parallel: bool) -> None:
        self.device = pick_device(memory.device)
        self.exact = ExecutionConfig(memory.attn_chunk_budget, memory.fuse)
        self.keep_loaded = keep_loaded
        self.ranks = ParallelGroup.of_default_group() if parallel else ParallelGroup()
        self.cache = ModelCache(models, self.device)
        self._memory = memory
        self._ranks_on_this_machine = self.ranks.all_gather_object(platform.node()).count(platform.node())
        self._empty_machine: Machine | None = None
        self._checker: Engine | None = None
        self._checks_for: Callable[[], Engine | None] = lambda: None
        if self.device.type == "cuda":  # creates the CUDA context while the files are opened
            in_background(partial(torch.cuda.mem_get_info, self.device))

    def for_checks(self) -> "Engine":
        """Return an engine that plans on another thread while this one runs. It has no ranks, and loads nothing."""
        if self._checker is None:
            checker = copy(self)
            checker.ranks = ParallelGroup()
            checker.cache = ModelCache(self.cache.config, self.device)
            checker._checks_for = weakref.ref(self)  # a cycle would keep the weights after the pipeline has gone
            self._checker = checker
        return self._checker

    def machine(self, media_bytes: int = 0) -> Machine:
        """Return the memory that a call may use, if it has read so many bytes of media.

        It is measured only while no model is loaded, since a plan counts the loaded ones itself.
        """
        backend_for(self.device)  # whose first checks take RAM
        media = MemorySize(0, media_bytes)
        running = self._checks_for()
        if running and running._empty_machine:
            self._empty_machine = running._empty_machine
        elif self._empty_machine is None or self.cache.is_empty:
            process_ram = resident_ram() + self._unimported_ram() - media_bytes
            self._empty_machine = Machine(self.device, self._free() + media, process_ram, self._memory.offload_to_cpu)
        empty = self._empty_machine
        return replace(empty, available=empty.available - media, process_ram=empty.process_ram + media_bytes)

    def leaner(self, machine: Machine, vram: float) -> Machine:
        """Return a machine with at most ``vram`` bytes, or less if other programs have taken some since."""
        if self.device.type == "cuda":
            vram = min(vram, self._free().vram + torch.cuda.memory_allocated(self.device))
        return replace(machine, available=MemorySize(vram, machine.available.ram))

    def _free(self) -> MemorySize:
        limits = self._memory.max_vram, self._memory.max_ram
        return available_memory(self.device, *limits, self._ranks_on_this_machine, self._unimported_ram())

    def _unimported_ram(self) -> float:
        """Return the RAM of the libraries that a run imports only after it is planned."""
        ram = 0 if VAE_LIBRARY in sys.modules else _MODEL_LIBRARIES_RAM
        if backend_for(self.device).triton and "triton" not in sys.modules:
            ram += _TRITON_RAM
        return ram
