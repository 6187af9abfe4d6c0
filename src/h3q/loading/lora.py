"""A layer's LoRAs as the tensors that ``Linear`` runs beside its weight."""

from functools import cache

import torch
import torch.nn.functional as F

from h3q.arithmetic import round_up
from h3q.checkpoint.apply_loras import Adapter
from h3q.checkpoint.io.stored import Stored, bytes_of, dtype_name
from h3q.formats.layout import Shape
from h3q.kernels.activations import Encoding, quantize_activations_torch


def lora_tensors(adapter: Adapter, shape: Shape, encoding: Encoding | None, dtype: torch.dtype) -> dict[str, Stored]:
    """The first factor is rotated and quantized like the layer's input, with scales of its own.

    So its rounding is relative to the LoRA, where merging would round relative to the far larger weight.
    """
    rank = round_up(adapter.rank, 16)

    @cache
    def factors() -> dict[str, bytes]:
        down, up = adapter.factors()
        down, up = F.pad(down, (0, 0, 0, rank - len(down))), F.pad(up, (0, rank - len(down)))
        values, scale = quantize_activations_torch(down if encoding else down.to(dtype), encoding)
        tensors = {"lora_down": values, "lora_down_scale": scale, "lora_up": up.to(dtype)}
        return {name: bytes(bytes_of(tensor)) for name, tensor in tensors.items() if tensor is not None}

    def stored(name: str, kind: torch.dtype, *size: int) -> dict[str, Stored]:
        return {name: Stored.computed(dtype_name(kind), size, lambda: factors()[name])}

    down = stored("lora_down", encoding.dtype if encoding else dtype, rank, shape[1])
    scale = stored("lora_down_scale", torch.float32, rank) if encoding else {}
    return down | scale | stored("lora_up", dtype, shape[0], rank)
