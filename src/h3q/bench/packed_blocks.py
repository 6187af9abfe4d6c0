"""A block's weights in GGUF types, and any packed block marked to run in INT8."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from h3q.formats.int8_at_use import int8_at_use
from h3q.formats.layout import Format
from h3q.kernels.gguf_blocks import BLOCK_VALUES
from h3q.models.dit.block import BlockWeights
from h3q.models.linear import Linear

LINEARS = ("qkv_proj", "out_proj", "fc1", "fc2")
GGUF_TYPES = ("Q8_0", "Q4_0")  # the two that are simple to write


def run_as_int8(weights: BlockWeights) -> BlockWeights:
    """Return the same packed tensors as ``quantize="int8"`` loads them."""

    def mark(layer: Linear) -> Linear:
        assert layer.format is not None
        return Linear(layer.tensors, int8_at_use(layer.format, layer.shape[1]), layer.shape)

    return _map_linears(weights, mark)


def to_gguf(weights: BlockWeights, name: str) -> BlockWeights:
    """Quantize a float block to one of ``GGUF_TYPES``."""

    def encode(layer: Linear) -> Linear:
        return Linear({"weight": gguf_blocks(layer.tensors["weight"], name)}, Format(name), layer.shape)

    return _map_linears(weights, encode)


def gguf_blocks(weight: Tensor, name: str) -> Tensor:
    """Return a weight as ``[blocks, bytes]`` of Q8_0 or Q4_0: an FP16 scale, and then the codes."""
    values = weight.float().view(-1, BLOCK_VALUES[name])
    extreme = values.gather(1, values.abs().argmax(1, keepdim=True))
    scale = extreme.abs() / 127 if name == "Q8_0" else extreme / -8
    codes = (values / scale).nan_to_num_().round_()
    if name == "Q8_0":
        stored = codes.to(torch.int8).view(torch.uint8)
    else:
        low, high = (codes + 8).clamp_(max=15).to(torch.uint8).chunk(2, dim=1)
        stored = low | (high << 4)
    return torch.cat((scale.half().view(torch.uint8), stored), dim=1)


def _map_linears(weights: BlockWeights, change: Callable[[Linear], Linear]) -> BlockWeights:
    qkv_proj, out_proj, fc1, fc2 = (change(getattr(weights, name)) for name in LINEARS)
    return replace(weights, qkv_proj=qkv_proj, out_proj=out_proj, fc1=fc1, fc2=fc2)
