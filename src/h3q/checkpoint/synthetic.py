"""Checkpoints of seeded random weights, made tensor by tensor where they are wanted."""

import zlib
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from h3q.checkpoint.architecture import Architecture
from h3q.checkpoint.io.stored import Stored, torch_dtype
from h3q.checkpoint.layouts.dit import inverse_frequencies
from h3q.checkpoint.source import Checkpoint

_FP32_LAYERS = ("video_patch_proj", "audio_patch_proj", "time_embedder", "_out.", "adaln_t_table")


@dataclass(frozen=True)
class _Random(Stored):
    """A tensor of normal noise, drawn on the device that asks for it."""

    seed: int = 0
    mean: float = 0.0
    deviation: float = 1.0

    def load(self, device: torch.device | str = "cpu") -> Tensor:
        generator = torch.Generator(device).manual_seed(self.seed)
        tensor = torch.empty(self.shape, dtype=torch_dtype(self.dtype), device=device)
        return tensor.normal_(self.mean, self.deviation, generator=generator)


def random_checkpoint(architecture: Architecture, seed: int = 0) -> Checkpoint:
    """Return a checkpoint of random weights, scaled so that activations keep their size from block to block."""
    shapes = {f"{name}.weight": shape for name, shape in architecture.linears().items()} | architecture.other_tensors()
    tensors: dict[str, Stored] = {}
    for name, shape in shapes.items():
        dtype = "F32" if any(layer in name for layer in _FP32_LAYERS) else "BF16"
        deviation = shape[1] ** -0.5 if len(shape) == 2 else 0.1
        mean = 1.0 if "norm" in name else 0.0
        tensors[name] = _Random(dtype, shape, seed=zlib.crc32(name.encode(), seed), mean=mean, deviation=deviation)
    tensors["rope.inv_freq"] = inverse_frequencies(architecture.rope_inv_freq_len)
    return Checkpoint(Path("random weights"), architecture, tensors)
