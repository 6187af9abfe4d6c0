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
    """Rotate a weight and quantize each row, so that its largest magnitude becomes 127."""
    codes = torch.empty_like(weight, dtype=torch.int8)
    scale = weight.new_empty((len(weight), 1), dtype=torch.float32)
    for rows in row_batches(weight):
        rotated = rotate_weight(weight[rows], fmt.rotation).float()
        row_largest = torch.maximum(rotated.amax(1, keepdim=True), -rotated.amin(1, keepdim=True))
        scale[rows] = divided(row_largest, 127).clamp_(min=MIN_SCALE)
        codes[rows] = rotated.div_(scale[rows]).round_()
    return {"weight": codes, "weight_scale": scale}


def packed(tensors: Mapping[str, Tensor], fmt: Format, shape: Shape) -> Packed:
    """Return an INT8 weight's codes and scales. It has a scale for each row, or one for all."""
    rows, columns = shape
    codes = tensors["weight"].view(torch.uint8)
    scale = tensors["weight_scale"].float().reshape(-1, 1).expand(rows, 1)
    return Packed(codes, byte_levels(torch.int8, codes.device), scale, columns, columns)
