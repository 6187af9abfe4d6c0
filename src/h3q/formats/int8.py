"""INT8 with one scale a row, usually after the ConvRot rotation."""

from collections.abc import Mapping

import torch
from torch import Tensor

from h3q.formats.layout import Format, Shape
from h3q.formats.tables import byte_levels
from h3q.kernels.activations import MIN_SCALE
from h3q.kernels.elementwise import divided, row_batches
from h3q.kernels.rotation import rotate_weight
from h3q.kernels.unpack import Packed


def encode(weight: Tensor, fmt: Format, largest: Tensor) -> dict[str, Tensor]:
    codes = torch.empty_like(weight, dtype=torch.int8)
    scale = weight.new_empty((len(weight), 1), dtype=torch.float32)
    for rows in row_batches(weight):
        v = rotate_weight(weight[rows], fmt.rotation).float()
        scale[rows] = divided(v.amax(1, keepdim=True).maximum(-v.amin(1, keepdim=True)), 127).clamp_(min=MIN_SCALE)
        codes[rows] = v.div_(scale[rows]).round_()
    return {"weight": codes, "weight_scale": scale}


def packed(tensors: Mapping[str, Tensor], fmt: Format, shape: Shape) -> Packed:
    codes, (n, k) = tensors["weight"].view(torch.uint8), shape
    scale = tensors["weight_scale"].float().reshape(-1, 1).expand(n, 1)
    return Packed(codes, byte_levels(torch.int8, codes.device), scale, k, k)
