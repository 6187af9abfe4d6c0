"""Encoding and decoding a weight in any format."""

from collections.abc import Mapping

import torch
from torch import Tensor

from h3q.formats import int8
from h3q.formats.layout import Format, Shape
from h3q.kernels.encode import Encoding, Operand
from h3q.kernels.rotation import rotate
from h3q.kernels.steps import row_batches


def encode(weight: Tensor, fmt: Format) -> dict[str, Tensor]:
    """The tensors of ``fmt.slots`` for a float weight."""
    return int8.encode(weight.float() if weight.dtype == torch.float64 else weight, fmt)


def activation_encoding(fmt: Format) -> Encoding | None:
    """How the layer's input is quantized; None where the weight is dequantized instead."""
    return None if fmt.full_precision else Encoding(torch.int8, fmt.rotation)


def operand(tensors: Mapping[str, Tensor], fmt: Format) -> Operand:
    """The 8-bit weight that multiplies an input in ``activation_encoding``."""
    return int8.operand(tensors, fmt)


def decode(tensors: Mapping[str, Tensor], fmt: Format, shape: Shape, dtype: torch.dtype = torch.float32) -> Tensor:
    """The float weight, rotated back."""
    codes, scale = operand(tensors, fmt)
    assert scale is not None
    weight = codes.new_empty(shape, dtype=dtype)
    for rows in row_batches(weight):
        weight[rows] = rotate(codes[rows].float() * scale[rows, None], fmt.rotation)
    return weight
