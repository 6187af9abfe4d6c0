"""What is kept on disk from run to run: encoded prompts, and an unpruned model's AdaLN results."""

import platform
from collections.abc import Hashable
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import h3q
from h3q.arithmetic import GIB
from h3q.digests import source_digest
from h3q.kernels.backend import backend_for
from h3q.pipeline.lru import LruCache
from h3q.runtime.disk_cache import DiskCache
from h3q.sampling.packing import TextEmbedding

PROMPTS = DiskCache("encoded-prompts", GIB)  # 10 KB a token
ADALN_RESULTS = DiskCache("adaln-results", 2 * GIB)  # 10 MB a timestep

_LIBRARIES = ("transformers", "torchvision", "triton", "triton-windows")


class PromptCache:
    """Encoded prompts: the latest in RAM, and more on disk. A key must name the prompt and the encoder's files."""

    def __init__(self, device: torch.device, in_ram: int) -> None:
        self.settings: Hashable = ()  # whatever else the results depend on, which may change between runs
        self._device = device
        self._latest: LruCache[TextEmbedding] = LruCache(in_ram)

    def get(self, key: Hashable) -> TextEmbedding | None:
        """Return a prompt's embedding, or None if it has to be encoded."""
        known = self._latest.get(key)
        if known:
            return known
        saved = self._on_disk().get(key)
        if saved is None:
            return None
        embedding = TextEmbedding(**saved)
        self._latest.put(key, embedding)
        return embedding

    def put(self, key: Hashable, embedding: TextEmbedding) -> None:
        """Keep a prompt's embedding."""
        self._latest.put(key, embedding)
        self._on_disk().put(key, embedding._asdict())

    def _on_disk(self) -> DiskCache:
        return PROMPTS.within(self.settings, arithmetic_key(self._device))


def arithmetic_key(device: torch.device) -> Hashable:
    """Return all that changes a result's bits beside its inputs: the code, the device, and PyTorch's switches."""
    backends: Any = torch.backends
    cuda = backends.cuda
    hardware: tuple[Hashable, ...] = (platform.machine(), torch.backends.cpu.get_cpu_capability())
    if device.type == "cuda":
        hardware += (torch.cuda.get_device_name(device), _cudnn_version())
    else:
        hardware += (platform.node(), torch.get_num_threads())  # nothing portable names the processor
    switches = (
        backends.cudnn.enabled,
        backends.cudnn.conv.fp32_precision,
        backends.mkldnn.enabled,
        backends.mkldnn.matmul.fp32_precision,
        cuda.matmul.fp32_precision,
        cuda.matmul.allow_bf16_reduced_precision_reduction,
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
    )
    return _code_key(), backend_for(device).description, hardware, switches


@cache
def _code_key() -> Hashable:
    """Return the libraries' versions, and a hash of h3q's source, since a checkout changes between releases."""
    source = source_digest(Path(h3q.__file__).parent)
    return h3q.__version__, source, str(torch.__version__), *map(_installed_version, _LIBRARIES)


def _cudnn_version() -> str:
    try:
        return str(torch.backends.cudnn.version())
    except RuntimeError as mismatch:  # with PyTorch's own build, which needn't stop a run. The message names both
        return str(mismatch)


def _installed_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
